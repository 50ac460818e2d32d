"""How `cluster check` and `cluster up` print a plan."""

from collections import Counter

from msgspec.structs import replace

from cluster.cli.display import format_cpus, format_gpu, format_ranks, say, table, warn
from cluster.config.schema import ClusterConfig
from cluster.config.values import PortRange, format_bytes
from cluster.planning import kv_store
from cluster.planning.autoscale import scaling_limits
from cluster.planning.deployment import DeploymentPlan, ResourcePlan
from cluster.planning.model.vision import encodes_images, max_images
from cluster.planning.node import host_memory
from cluster.planning.node.gpu_memory import GpuMemory
from cluster.planning.node.ports import PartPorts, plan_ports
from cluster.planning.node.slots import ROLES, Slots
from cluster.planning.placement import Placement
from cluster.planning.replicas import PartPlan
from cluster.planning.role_summary import summarize, unplaced_spec
from cluster.planning.roles import RoleSpec, switch_obstacle
from cluster.planning.traces import find_collector
from engine.backends.registry import attention_info, backend_info
from engine.config import Slo
from engine.lora.targets import lora_bytes
from engine.models.spec import ModelSpec
from engine.models.spec.cache import CacheSizes
from engine.models.spec.pooling import PoolingSpec
from engine.runner.kv_sizing import cache_bytes
from kvtransfer.transports.registry import transport_info

_LARGEST_GPU_BYTES = 288 << 30


def show_resources(resources: ResourcePlan) -> None:
    backend_note = resources.layout.facts.backend.note if resources.layout else ""
    # Single ranks may share a GPU. Of the GPUs of several, the plan names only the smallest.
    gpus = {each.gpu.gpu: len(each.ranks) for each in resources.assignments if each.gpu}
    kinds = [str(gpu) for gpu, ranks in gpus.items() for _ in range(ranks)]
    used = "; ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    say(f"model      {resources.config.model}")
    for label, name, note in (
        ("backend", resources.backend or "auto", "; ".join(filter(None, (backend_note, used)))),
        *_attention_rows(resources),
        ("transport", resources.transport, resources.transport_note),
    ):
        say(f"{label:<10} {name}" + (f" ({note})" if note else ""))
    warn(resources.warnings)


def _attention_rows(resources: ResourcePlan) -> list[tuple[str, str, str]]:
    if not (name := resources.config.attention_backend):
        return []
    backend = resources.backend
    note = attention_info(name).note(backend_info(backend).device) if backend else ""
    return [("attention", name, note)]


def show_images(plan: DeploymentPlan) -> None:
    config, model = plan.resources.config, plan.checkpoint.model
    if model.vision:
        holder = "decode" if encodes_images(config, model, "decode") else "prefill"
        tower = f"a vision tower of about {format_bytes(model.vision.weight_bytes)}"
        say(f"images     up to {max_images(config, model)} a request, with {tower} on {holder}")


def show_plan(plan: DeploymentPlan, placement: Placement) -> None:
    resources, config, model = plan.resources, plan.resources.config, plan.checkpoint.model
    length = plan.checkpoint.max_model_len
    impl = " on transformers (eager)" if model.transformers else ""
    say(f"engine     {model.architecture}{impl}, {model.dtype}, max_model_len {length}")
    parts = [part for replica in placement.replicas.values() for part in replica.parts.values()]
    placed = {part.role: part.spec for part in parts}
    roles = [role for role in ROLES if resources.replicas[role]]
    specs = [placed.get(role) or unplaced_spec(plan, role) for role in roles]
    # A role's own model may count only the experts of one rank.
    say(f"weights    {_weights(replace(model, held_formats=specs[-1].model.held_formats))}")
    if model.pooling:
        say(f"pooling    {_pooling(model.pooling)}")
    else:
        say(f"cache      {_caches(specs[-1].model, [spec.state_checkpoints for spec in specs])}")
    show_images(plan)
    if lora := model.lora:
        held = format_bytes(max(lora_bytes(spec.rank_model(0)) for spec in specs))
        say(f"adapters   {', '.join(config.lora_modules) or 'none yet'}")
        say(f"{'':<10} {lora.slots} slots of rank {lora.max_rank}, {held} on each rank")
    for spec in specs:
        if spec.groups > 1 or spec.divides_experts:
            say(f"{spec.role:<10} {_parallelism(spec)}")
    if ports := resources.store_ports:
        size, tokens = config.kv_pool.size or 0, kv_store.capacity_tokens(config, model)
        where = "this host's address" if config.ray.spans_hosts else "loopback"
        say(f"kv_pool    {format_bytes(size)}, about {tokens} tokens, on {where}")
        say(
            f"{'':<10} master {ports.master}, its HTTP {ports.admin}, holder {ports.segment_server}"
        )
    say(f"elastic    {_elasticity(config)}")
    if limits := scaling_limits(config, None, start_s=0):
        aim = "`slo`" if config.slo != Slo() else "the default limits, since there is no `slo`"
        say(f"autoscale  {limits.min_workers} to {limits.max_workers} workers, to hold {aim}")
    if collector := find_collector(config.otlp_traces_endpoint):
        say(f"traces     {collector.url}, over {collector.protocol}")
    if tenants := config.router.tenants:
        say(f"tenants    {', '.join(f'{n} (weight {t.weight:g})' for n, t in tenants.items())}")
    if not parts:
        first_ports = plan_ports(
            config, Slots.one_of_each(config), transport_info(resources.transport)
        )
        table([_role_row(plan, *each) for each in zip(specs, first_ports, strict=True)])
        say("Hosts, cores and KV caches are chosen at the start, from the hosts that are there.")
        return
    sizes = specs[-1].capture_sizes
    say(f"graphs     {', '.join(map(str, sizes)) or 'none'}")
    replicas = config.router.replicas
    say(f"router     {resources.url}" + (f", {replicas} replicas" if replicas > 1 else ""))
    if not plan.workers:
        parts.sort(key=lambda part: ROLES.index(part.role))
        table([_host_row(resources, part) for part in parts])
        table([_summary_row(plan, placement, spec) for spec in specs])
        return
    table([_worker_row(resources, worker) for worker in plan.workers])
    needed, available = format_bytes(plan.memory_bytes), format_bytes(resources.memory_bytes)
    say(f"memory     up to {needed} of the {available} available")


def _caches(model: ModelSpec, saved_states: list[int]) -> str:
    """`saved_states` has the number that each role keeps."""
    sizes, form = CacheSizes.of(model.cache_specs), " in fp8" if model.has_fp8_cache else ""
    caches = []
    if sizes.token_bytes:
        latents = ", as latents" if "mla" in model.features else ""
        caches.append(f"{format_bytes(sizes.token_bytes)} a token{form}{latents}")
    if sizes.window:
        size = format_bytes(sizes.window_token_bytes)
        caches.append(f"{size}{form} for each of a sequence's last {sizes.window} tokens")
    if sizes.state_bytes:
        counts = " or ".join(map(str, dict.fromkeys(saved_states)))
        saved = f"{counts} saved states a worker for" if any(saved_states) else "none saved, so no"
        caches.append(
            f"{format_bytes(sizes.state_bytes)} of state a sequence, with {saved} prefix caching"
        )
    return ", and ".join(caches)


def _pooling(spec: PoolingSpec) -> str:
    heads = {"classifier": "its classifier", "answers": "its answer's logits"}
    steps = [heads.get(spec.head) or " and ".join(spec.modes), *(m.kind for m in spec.modules)]
    if spec.task == "score":
        return f"scores, by {', '.join([*steps, spec.activation])}"
    steps += ["Normalize"] if spec.normalizes else []
    return f"embeddings of {spec.dimensions} numbers, by {', '.join(steps)}"


def _parallelism(spec: RoleSpec) -> str:
    shown = f"each replica is {format_ranks(spec.groups, spec.replica_ranks)}"
    if spec.divides_experts:
        shown += f", and its {spec.replica_ranks} ranks divide the experts"
    if spec.eplb:
        shown += f", with EPLB and {spec.eplb.num_redundant_experts} redundant ones"
    return shown


def _elasticity(config: ClusterConfig) -> str:
    if not (config.elastic and config.prefill.replicas and config.decode.replicas):
        return "no"
    if obstacle := switch_obstacle(config):
        return f"prompts can move, but no worker changes its role, because {obstacle}"
    return "prompts can move, and workers can change their role"


def _weights(model: ModelSpec) -> str:
    sizes: Counter[str] = Counter()
    for scheme, size_bytes in model.weight_bytes_by_scheme().items():
        sizes[scheme.label if scheme else model.dtype] += size_bytes
    total = format_bytes(sizes.total())
    if model.quantization and list(sizes) == [model.dtype]:
        return f"{total}, dequantised from {model.quantization.method} to {model.dtype}"
    if len(sizes) == 1:
        return f"{total}, in {next(iter(sizes))}"
    parts = (f"{format_bytes(size_bytes)} in {label}" for label, size_bytes in sizes.most_common())
    return f"{total}: {', '.join(parts)}"


def _port_cells(resources: ResourcePlan, ports: PartPorts) -> dict[str, object]:
    row: dict[str, object] = {"ports": ports.share, "kv_port": _kv_ports(ports)}
    if ports.transport:
        row[transport_info(resources.transport).title] = ports.transport
    if resources.store_ports:
        row["for kv_pool"] = ports.store or ""
    return row


def _host_row(resources: ResourcePlan, part: PartPlan) -> dict[str, object]:
    """Describes what a replica has on one of several hosts."""
    ports = part.assignment.ports
    row = {"worker": part.engine_id, "host": part.host, "ranks": format_cpus(part.ranks)}
    return row | _port_cells(resources, ports) | {"rendezvous": ports.rendezvous or ""}


def _summary_row(plan: DeploymentPlan, placement: Placement, spec: RoleSpec) -> dict[str, object]:
    summary = summarize(plan, placement, spec.role)
    row: dict[str, object] = {
        "role": spec.role,
        "ranks": summary.ranks,
        "hosts": summary.hosts,
        "weights of a rank": format_bytes(summary.weight_bytes_per_rank),
    }
    in_all = f"about {format_bytes(summary.device_bytes_per_rank)}"
    if spec.model.pooling:
        return row | {"with its buffers": in_all}
    tokens = summary.cache_tokens_per_replica
    return row | {"with its KV cache": in_all, "tokens of a replica": tokens}


def _worker_row(resources: ResourcePlan, worker: PartPlan) -> dict[str, object]:
    spec, ranks = worker.spec, worker.spec.replica_ranks
    cpu, gpu = worker.assignment.cpu, worker.assignment.gpu
    row = {"worker": worker.engine_id} | _port_cells(resources, worker.assignment.ports)
    spare = f" (+{format_cpus(cpu.spare_cpus)} if idle)" if cpu.spare_cpus and not gpu else ""
    cache = format_bytes(cache_bytes(worker.engine_settings(), worker.capacity.blocks))
    cache = cache if ranks == 1 else f"{ranks} x {cache}"
    row |= {
        "CPUs": format_cpus(cpu.cpus) + spare,
        "threads": cpu.threads,
        "weights": _rank_weights(spec),
    }
    if not spec.model.pooling:
        row["KV cache"] = f"about {cache}" if worker.kv_budget else cache  # The worker measures it.
        row["tokens"] = spec.groups * worker.capacity.tokens
    if gpu:
        row["GPU"] = f"{ranks} GPUs" if ranks > 1 else format_gpu(gpu.gpu.id, gpu.share)
    return row


def _role_row(plan: DeploymentPlan, spec: RoleSpec, ports: PartPorts) -> dict[str, object]:
    """Describes a role's workers before their nodes are known."""
    resources, section = plan.resources, plan.resources.config.section(ports.role)
    ranks = spec.replica_ranks
    if resources.on_gpu:
        size_bytes = GpuMemory(spec, section).least_gpu_bytes()
        needs = f"{ranks} GPU{'s' if ranks > 1 else ''} of {format_bytes(size_bytes)} or more"
        if size_bytes > _LARGEST_GPU_BYTES:
            fix = f"Raise {spec.role}.tensor_parallel_size"
            warn([f"{spec.role} needs {needs}, and no GPU that we know is that large. {fix}"])
    else:
        size_bytes = spec.groups * sum(
            host_memory.process_bytes(spec, rank, on_gpu=False) + spec.rank_model(rank).weight_bytes
            for rank in range(spec.ranks)
        )
        needs = f"{format_bytes(size_bytes)} of memory"
    return {
        "role": spec.role,
        "workers": section.replicas,
        "first kv_port": _kv_ports(ports),
        "weights": _rank_weights(spec),
        "sequences": spec.capacity.max_num_seqs,
        "each needs": needs,
    }


def _kv_ports(ports: PartPorts) -> PortRange:
    return PortRange(ports.ranks[0], ports.ranks[-1])


def _rank_weights(spec: RoleSpec) -> str:
    ranks = spec.ranks
    first, other = (format_bytes(spec.rank_model(r).weight_bytes) for r in (0, ranks - 1))
    if first == other and spec.replica_ranks > 1:
        return f"{spec.replica_ranks} x {first}"
    of_group = first if ranks == 1 else f"{first} + {ranks - 1} x {other}"
    return of_group if spec.groups == 1 else f"{spec.groups} x ({of_group})"
