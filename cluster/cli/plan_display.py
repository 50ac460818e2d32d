"""How `cluster check` and `cluster up` print a plan."""

from collections import Counter

from cluster.cli.display import format_cpus, format_gpu, say, table, warn
from cluster.config.schema import ClusterConfig
from cluster.config.values import PortRange, format_bytes
from cluster.planning import host_memory, kv_store
from cluster.planning.backend import auto_backend
from cluster.planning.deployment import DeploymentPlan, ResourcePlan
from cluster.planning.gpu_memory import GpuMemory
from cluster.planning.ports import WorkerPorts, plan_ports
from cluster.planning.roles import RoleSpec, resolve_role, switch_obstacle
from cluster.planning.slots import Slots
from cluster.planning.workers import WorkerPlan
from engine.models.spec import ModelSpec
from engine.protocol.messages import Role
from engine.runner.kv_sizing import cache_bytes
from kvtransfer.transports.registry import transport_info

_LARGEST_GPU_BYTES = 288 << 30


def show_resources(resources: ResourcePlan) -> None:
    backend_note = resources.layout.facts.backend.note if resources.layout else ""
    gpus = dict.fromkeys(each.gpu.gpu for each in resources.assignments if each.gpu)
    kinds = [str(gpu) for gpu in gpus]
    used = "; ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    say(f"model      {resources.config.model}")
    for label, name, note in (
        ("backend", resources.backend or "auto", "; ".join(filter(None, (backend_note, used)))),
        ("transport", resources.transport, resources.transport_note),
    ):
        say(f"{label:<10} {name}" + (f" ({note})" if note else ""))
    warn(resources.warnings)


def show_plan(plan: DeploymentPlan) -> None:
    resources, config, model = plan.resources, plan.resources.config, plan.checkpoint.model
    length = plan.checkpoint.max_model_len
    say(f"engine     {model.architecture}, {model.dtype}, max_model_len {length}")
    if model.transformers:
        needs = "; ".join(model.transformers.native_needs)
        why = f"our own layers lack {needs}" if needs else "model_impl says so"
        say(f"{'':<10} runs eagerly on transformers, because {why}")
    held = plan.workers[-1].spec.model if plan.workers else _role(plan, "decode").model
    say(f"weights    {_weights(held)}")
    token = (
        f"{format_bytes(model.kv_token_bytes)} a token{' in fp8' if model.has_fp8_cache else ''}"
    )
    caches = [token] if model.kv_token_bytes else []
    if model.state_bytes:
        state = format_bytes(model.state_bytes)
        caches.append(f"{state} of state a sequence, so no prefix caching")
    say(f"cache      {', and '.join(caches)}" + (", as latents" if "mla" in model.features else ""))
    if ports := resources.store_ports:
        size, tokens = config.kv_pool.size or 0, kv_store.capacity_tokens(config, model)
        where = "this host's address" if config.ray.spans_hosts else "loopback"
        say(f"kv_pool    {format_bytes(size)}, about {tokens} tokens, on {where}")
        say(
            f"{'':<10} master {ports.master}, its HTTP {ports.admin}, holder {ports.segment_server}"
        )
    say(f"elastic    {_elasticity(config)}")
    if not plan.workers:
        first_ports = plan_ports(
            config, Slots.one_of_each(config), transport_info(resources.transport)
        )
        table([_role_row(plan, ports) for ports in first_ports])
        say("Hosts, cores and KV caches are chosen at the start, from the hosts that are there.")
        return
    sizes = () if model.transformers else plan.workers[-1].spec.capture_sizes
    say(f"graphs     {', '.join(map(str, sizes)) or 'none'}")
    say(f"router     {resources.url}")
    table([_worker_row(resources, worker) for worker in plan.workers])
    needed, available = format_bytes(plan.memory_bytes), format_bytes(resources.memory_bytes)
    say(f"memory     up to {needed} of the {available} available")


def _elasticity(config: ClusterConfig) -> str:
    if not (config.elastic and config.prefill.replicas):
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


def _worker_row(resources: ResourcePlan, worker: WorkerPlan) -> dict[str, object]:
    spec, ports = worker.spec, worker.assignment.ports
    cpu, gpu = worker.assignment.cpu, worker.assignment.gpu
    row: dict[str, object] = {
        "worker": worker.engine_id,
        "ports": ports.share,
        "kv_port": _kv_ports(ports),
    }
    if ports.transport:
        row[transport_info(resources.transport).title] = ports.transport
    if resources.store_ports:
        row["for kv_pool"] = ports.store or ""
    spare = f" (+{format_cpus(cpu.spare_cpus)} if idle)" if cpu.spare_cpus and not gpu else ""
    cache = format_bytes(cache_bytes(spec.model.shard(0, spec.ranks), worker.capacity))
    cache = cache if spec.ranks == 1 else f"{spec.ranks} x {cache}"
    row |= {
        "CPUs": format_cpus(cpu.cpus) + spare,
        "threads": cpu.threads,
        "weights": _rank_weights(spec),
        "KV cache": f"about {cache}" if worker.kv_budget else cache,  # The worker measures it.
        "tokens": worker.capacity.tokens,
    }
    if gpu:
        row["GPU"] = f"{spec.ranks} GPUs" if spec.ranks > 1 else format_gpu(gpu.gpu.id, gpu.share)
    return row


def _role(plan: DeploymentPlan, role: Role) -> RoleSpec:
    """Before the workers' nodes are known, the backend `auto` is shown as on a CPU."""
    resources = plan.resources
    return resolve_role(
        resources.config,
        role,
        plan.checkpoint.model,
        plan.checkpoint.max_model_len,
        resources.backend or auto_backend(on_gpu=False),
        resources.on_gpu,
        resources.transport,
        resources.replicas,
    )


def _role_row(plan: DeploymentPlan, ports: WorkerPorts) -> dict[str, object]:
    """Describes a role's workers before their nodes are known."""
    resources, section = plan.resources, plan.resources.config.section(ports.role)
    spec = _role(plan, ports.role)
    if resources.on_gpu:
        size_bytes = GpuMemory(spec, section).least_gpu_bytes()
        needs = (
            f"{spec.ranks} GPU{'s' if spec.ranks > 1 else ''} of {format_bytes(size_bytes)} or more"
        )
        if size_bytes > _LARGEST_GPU_BYTES:
            fix = f"Raise {spec.role}.tensor_parallel_size"
            warn([f"{spec.role} needs {needs}, and no GPU that we know is that large. {fix}"])
    else:
        size_bytes = host_memory.worker_bytes(spec, on_gpu=False) + host_memory.weight_bytes(spec)
        needs = f"{format_bytes(size_bytes)} of memory"
    return {
        "role": spec.role,
        "workers": section.replicas,
        "first kv_port": _kv_ports(ports),
        "weights": _rank_weights(spec),
        "sequences": spec.capacity.max_num_seqs,
        "each needs, on one host": needs,
    }


def _kv_ports(ports: WorkerPorts) -> PortRange:
    return PortRange(ports.ranks[0], ports.ranks[-1])


def _rank_weights(spec: RoleSpec) -> str:
    ranks = spec.ranks
    first, other = (format_bytes(spec.model.shard(r, ranks).weight_bytes) for r in (0, ranks - 1))
    return first if ranks == 1 else f"{first} + {ranks - 1} x {other}"
