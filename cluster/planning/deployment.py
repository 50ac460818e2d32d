"""From a cluster file to every process's settings, refusing what cannot work.

It comes in two parts. The outline needs no model and takes milliseconds, so Ray can start while
the model is looked up for the plan. No weights load before both are done.
"""

import ipaddress
from pathlib import Path
from types import MappingProxyType

import msgspec
from msgspec.structs import replace

from cluster.config import values
from cluster.config.schema import ClusterConfig, DecodeConfig
from cluster.host.gpu_probe import VISIBLE_VARIABLE
from cluster.host.machine import Machine
from cluster.planning import gpu_memory, graphs, host_memory, kv_store
from cluster.planning.backend import BackendChoice, choose_backend
from cluster.planning.cpu_affinity import CorePlan, CpuAffinity, plan_cores
from cluster.planning.gpu_assignment import GpuPlan
from cluster.planning.ports import (
    PoolPorts,
    WorkerPorts,
    check_free,
    check_pool_free,
    check_ray_free,
    ephemeral_warnings,
    plan_ports,
    pool_ports,
    worker_host,
)
from engine.backends.registry import find_backend
from engine.config import (
    EngineSettings,
    Shard,
    TransferSettings,
    TransportSettings,
    WorkerSettings,
)
from engine.errors import ConfigError
from engine.models.hf_config import describe_model, generation_defaults
from engine.models.hub import find_model, find_tokenizer
from engine.models.limits import sharding_problem
from engine.models.spec import ModelSpec
from engine.protocol.address import Address
from kvtransfer.transports import mooncake_setup
from router.config import RouterSettings, RoutingSettings

_DEFAULT_MAX_MODEL_LEN = 8192
_ROUTER_TIMEOUT_S = 10.0
_DEFAULT_STATE_BYTES = (1 << 30, 8 << 30)  # For a rank's recurrent states: on a CPU, and on a GPU.
# max_num_seqs and max_num_batched_tokens, by role and by whether it is on a GPU.
_DEFAULT_BATCHES = MappingProxyType(
    {
        ("prefill", False): (16, 128),
        ("decode", False): (64, 256),
        ("prefill", True): (64, 4096),
        ("decode", True): (256, 2048),
    }
)


class ResourcePlan(msgspec.Struct, frozen=True):
    config: ClusterConfig
    host: str
    backend: str
    backend_note: str
    transport: str
    transport_note: str
    ports: list[WorkerPorts]
    cores: CorePlan
    gpus: GpuPlan | None
    warnings: list[str]
    pool: PoolPorts | None = None  # Only in the outline of a whole cluster.

    @property
    def router_address(self) -> Address:
        return Address(self.config.router.host, self.config.router.port)

    @property
    def url(self) -> str:
        """Where a client on this machine finds the router."""
        host, port = self.config.router.host, self.config.router.port
        return f"http://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(host, host), port)}"

    @property
    def seats(self) -> list[CpuAffinity]:
        """In the order of `ports`."""
        return self.cores.prefill + self.cores.decode

    def check_ports_free(self) -> None:
        check_free(self.router_address, self.host, self.ports)
        if self.config.ray.host:
            check_ray_free(Address(self.config.ray.host, self.config.ray.port))
        if self.pool:
            check_pool_free(self.config.ray.host or "127.0.0.1", self.pool)


class DeploymentPlan(msgspec.Struct, frozen=True):
    workers: list[WorkerSettings]  # In the order of the outline's `ports`.
    router: RouterSettings  # The supervisor tells it of the workers.
    model: ModelSpec
    model_folder: str
    memory_bytes: int
    warnings: list[str]


def plan_resources(
    config: ClusterConfig, machine: Machine, transport: str | None = None
) -> ResourcePlan:
    """With a `transport`, it plans one host of a cluster whose outline has chosen that one."""
    warnings, pool = [], None
    if not transport:
        kv_store.require_usable(config, machine.memory_bytes)
        warnings, pool = _check_whole(config), pool_ports(config)
    host = worker_host(config)
    transport, transport_note = (transport, "") if transport else _choose_transport(config)
    mooncake = transport == "mooncake"
    if config.ray.spans_hosts and not config.kv_transfer.host:  # Each host is planned later.
        plan_ports(_one_of_each(config), mooncake)
        name = find_backend(config.backend).name if config.backend else "auto"
        backend, ports, cores = BackendChoice(name), [], CorePlan([], [], (), None)
    else:
        backend = choose_backend(config, machine, warnings)
        if mooncake:
            _require_mooncake(config, on_gpu=backend.gpus is not None)
        ports, cores = plan_ports(config, mooncake), plan_cores(config, machine.cores)
    for role, section in (("prefill", config.prefill), ("decode", config.decode)):
        seats = [] if backend.gpus else getattr(cores, role)
        if seats and section.tensor_parallel_size > seats[0].threads:
            warnings.append(
                f"{role}.tensor_parallel_size: its ranks outnumber a worker's threads, so they take"
                " turns. On a CPU, one rank with several `threads` is faster"
            )
        if backend.gpus and VISIBLE_VARIABLE in section.env:
            raise ConfigError(
                f"{role}.env: Ray sets each worker's {VISIBLE_VARIABLE}. To choose among the GPUs,"
                " set it for `cluster up`"
            )
    return ResourcePlan(
        config=config,
        host=host,
        backend=backend.name,
        backend_note=backend.note,
        transport=transport,
        transport_note=transport_note,
        ports=ports,
        cores=cores,
        gpus=backend.gpus,
        warnings=warnings + ephemeral_warnings(ports) + ([cores.warning] if cores.warning else []),
        pool=pool,
    )


def _check_whole(config: ClusterConfig) -> list[str]:
    """Refuses what no host could run. Returns the warnings about what the cluster exposes."""
    ray, transfer = config.ray, config.kv_transfer
    for role, section in (("prefill", config.prefill), ("decode", config.decode)):
        if section.tensor_parallel_size > 1 and section.gpus not in (None, 1):
            raise ConfigError(
                f"{role}.gpus: with tensor_parallel_size, each rank takes a whole GPU. Remove it"
            )
        if bad := [name for name in section.env if not name or "=" in name]:
            raise ConfigError(f"{role}.env: {bad[0]!r} cannot name a variable. Write `NAME: value`")
    for key in ("prefill", "decode", "ray"):
        for name in getattr(config, key).resources:
            try:
                values.resource_name(name)
            except values.BadValue as error:
                raise ConfigError(f"{key}.resources: expected {error}, not {name!r}") from None
    if ray.address and (ray.host or ray.resources):
        raise ConfigError(
            "ray: `host` and `resources` start a Ray, and `address` uses one. Pick one"
        )
    if ray.min_hosts > 1 and not ray.spans_hosts:
        raise ConfigError("ray.min_hosts: for others to join, set `ray.host` to this one's address")
    if ray.spans_hosts and (transfer.host or transfer.advertise_host):
        raise ConfigError(
            "kv_transfer: on several hosts, each worker has its Ray node's address."
            " Remove `host` and `advertise_host`"
        )
    warnings = []
    if not ipaddress.ip_address(config.router.host).is_loopback and not config.router.api_key:
        warnings.append(
            f"router.host: anyone who reaches {config.router.host} can use the model."
            " Set router.api_key, or KVBATON_API_KEY"
        )
    if ray.spans_hosts or not ipaddress.ip_address(worker_host(config)).is_loopback:
        warnings.append(
            f"{'ray' if ray.spans_hosts else 'kv_transfer.host'}: prompts and KV cross the network"
            " unencrypted. Keep it a trusted one"
        )
    if ray.spans_hosts and config.kv_pool.size:
        warnings.append(
            "kv_pool: on several hosts, whoever reaches kv_pool.port can read and change the"
            " cached KV: Mooncake has no authentication"
        )
    return warnings


def make_plan(
    resources: ResourcePlan, machine: Machine, needs_tokenizer: bool = True
) -> DeploymentPlan:
    config = resources.config
    folder = find_model(config.model, config.revision)
    model = describe_model(folder, config.dtype, config.hf_overrides, config.load_format == "dummy")
    max_model_len = config.max_model_len or min(model.max_positions, _DEFAULT_MAX_MODEL_LEN)
    if max_model_len > model.max_positions:
        raise ConfigError(
            f"max_model_len: {max_model_len} is more than the model's {model.max_positions}"
            f" positions. Write `max_model_len: {model.max_positions}`"
        )
    _require_sharding(config, model)
    warnings = kv_store.check_model(config, model, max_model_len)
    workers, memory_bytes = plan_workers(resources, machine, model, max_model_len)
    router = _router_settings(resources, model, max_model_len, folder, needs_tokenizer)
    warnings += host_memory.small_pool_warnings(workers)
    return DeploymentPlan(workers, router, model, str(folder), memory_bytes, warnings)


def sketch_workers(resources: ResourcePlan, plan: DeploymentPlan) -> list[WorkerSettings]:
    """One of each role, for a cluster whose hosts are not known yet."""
    ports = plan_ports(_one_of_each(resources.config), resources.transport == "mooncake")
    resources, on_gpu = replace(resources, ports=ports), resources.backend == "triton"
    sizes = plan.model, plan.router.max_model_len
    return [_worker_settings(resources, own, CpuAffinity(1, ()), on_gpu, *sizes) for own in ports]


def _one_of_each(config: ClusterConfig) -> ClusterConfig:
    prefill = replace(config.prefill, replicas=min(config.prefill.replicas, 1))
    return replace(config, prefill=prefill, decode=replace(config.decode, replicas=1))


def _require_sharding(config: ClusterConfig, model: ModelSpec) -> None:
    for role, section in (("prefill", config.prefill), ("decode", config.decode)):
        if problem := sharding_problem(model, section.tensor_parallel_size):
            tp_sizes = [str(n) for n in range(1, 65) if not sharding_problem(model, n)]
            raise ConfigError(
                f"{role}.tensor_parallel_size: {section.tensor_parallel_size} ranks cannot divide"
                f" the model's {problem}. Use one of: {', '.join(tp_sizes)}"
            )


def plan_workers(
    resources: ResourcePlan, machine: Machine, model: ModelSpec, max_model_len: int
) -> tuple[list[WorkerSettings], int]:
    """With the host's memory that they need."""
    workers = [
        _worker_settings(resources, ports, seat, resources.gpus is not None, model, max_model_len)
        for ports, seat in zip(resources.ports, resources.seats, strict=True)
    ]
    if resources.gpus:
        workers = _fit_to_gpus(resources, resources.gpus, workers)
    fit = host_memory.require_host_fit if resources.gpus or not workers else host_memory.require_fit
    needed = fit(workers, machine.memory_bytes)
    pool_bytes = kv_store.pool_memory_bytes(resources.config) if resources.pool else 0
    if needed + pool_bytes > machine.memory_bytes:
        raise ConfigError(
            f"kv_pool.size: the pool needs {values.format_bytes(pool_bytes)} of memory and the rest"
            f" of the cluster {values.format_bytes(needed)}, but"
            f" {values.format_bytes(machine.memory_bytes)} is available. Lower it"
        )
    return workers, needed + pool_bytes


def _fit_to_gpus(
    resources: ResourcePlan, gpus: GpuPlan, workers: list[WorkerSettings]
) -> list[WorkerSettings]:
    fitted = [
        (gpu_memory.fit_to_gpu(worker, resources.config.section(worker.role), seat), seat)
        for worker, seat in zip(workers, gpus.seats, strict=True)
    ]
    gpu_memory.require_length([(w, gpu_memory.longest_estimate(w, seat)) for w, seat in fitted])
    return [worker for worker, _ in fitted]


def _choose_transport(config: ClusterConfig) -> tuple[str, str]:
    transfer = config.kv_transfer
    exposure = "it listens on every interface, without authentication"
    if transfer.transport != "mooncake" and (transfer.protocol != "tcp" or transfer.device):
        raise ConfigError(
            "kv_transfer: `protocol` and `device` are Mooncake's. Add `transport: mooncake`"
        )
    if not config.prefill.replicas:
        return "zmq", "unused: decode workers prefill for themselves"
    if transfer.transport == "mooncake":
        return "mooncake", f"over {transfer.protocol}; {exposure}"
    if transfer.transport == "zmq":
        return "zmq", ""
    if not config.ray.spans_hosts:
        return "zmq", "the cluster is on one host, and Mooncake would listen on every interface"
    if reason := mooncake_setup.missing_reason():
        return "zmq", reason
    return "mooncake", f"over tcp, because the cluster spans hosts; {exposure}"


def _require_mooncake(config: ClusterConfig, on_gpu: bool) -> None:
    transfer = config.kv_transfer
    if reason := mooncake_setup.missing_reason():
        raise ConfigError(f"kv_transfer.transport: {reason}. Or write `transport: zmq`")
    if transfer.protocol != "rdma":
        return
    if not (devices := mooncake_setup.rdma_devices()):
        raise ConfigError(
            "kv_transfer.protocol: this machine has no RDMA device. Write `protocol: tcp`"
        )
    if unknown := [name for name in transfer.device.split(",") if name and name not in devices]:
        raise ConfigError(
            f"kv_transfer.device: there is no {unknown[0]}. Use: {', '.join(devices)}"
        )
    if on_gpu and (reason := mooncake_setup.gpu_missing_reason()):
        raise ConfigError(f"kv_transfer.protocol: {reason}. Or write `protocol: tcp`")


def _worker_settings(
    resources: ResourcePlan,
    ports: WorkerPorts,
    seat: CpuAffinity,
    on_gpu: bool,
    model: ModelSpec,
    max_model_len: int,
) -> WorkerSettings:
    config, section = resources.config, resources.config.section(ports.role)
    transfer = config.kv_transfer
    shard = Shard(0, section.tensor_parallel_size)
    own, (rows, tokens) = model.shard(0, shard.ranks), _DEFAULT_BATCHES[ports.role, on_gpu]
    if own.state_bytes:
        rows = min(rows, max(4, _DEFAULT_STATE_BYTES[on_gpu] // own.state_bytes))
    rows, overlaps = section.max_num_seqs or rows, section.async_scheduling
    engine = EngineSettings(
        model=model,
        backend=resources.backend,
        capacity=host_memory.pool_capacity(ports.role, section, own, max_model_len, rows),
        max_model_len=max_model_len,
        max_num_batched_tokens=section.max_num_batched_tokens or tokens,
        threads=seat.threads,
        enable_prefix_caching=config.enable_prefix_caching,
        async_scheduling=resources.backend == "triton" if overlaps is None else overlaps,
        poison_free_blocks=config.poison_free_blocks,
        shard=shard,
    )
    if isinstance(section, DecodeConfig):
        engine = replace(
            engine,
            capture_sizes=graphs.capture_sizes(section, rows),
            speculative_tokens=graphs.speculative_tokens(section, model),
        )
    mooncake = TransportSettings()
    if given := ports.mooncake:
        mooncake = TransportSettings(
            "mooncake", given.first, given.last, transfer.protocol, transfer.device
        )
    peers = sum(other.role != ports.role for other in resources.ports)
    address = Address(resources.host, ports.ranks[0])
    other = config.decode if ports.role == "prefill" else config.prefill
    handoff = TransferSettings(peers, transfer.timeout_s, mooncake, other.tensor_parallel_size)
    return WorkerSettings(
        *(ports.engine_id, ports.role, address, engine, handoff),
        router_timeout_s=_ROUTER_TIMEOUT_S,
        step_timeout_s=section.step_timeout_s,
        silence_timeout_s=config.silence_timeout_s,
        log_steps=section.log_steps,
        kv_pool=kv_store.pool_access(config, ports),
    )


def routing_settings(config: ClusterConfig, model: ModelSpec) -> RoutingSettings:
    return RoutingSettings(config.router.policy, model.identity, config.router.local_prefill_steps)


def _router_settings(
    resources: ResourcePlan,
    model: ModelSpec,
    max_model_len: int,
    folder: Path,
    needs_tokenizer: bool,
) -> RouterSettings:
    config = resources.config
    name, revision = (
        (config.tokenizer, None) if config.tokenizer else (config.model, config.revision)
    )
    tokenizer = find_tokenizer(name, revision) if needs_tokenizer else folder
    return RouterSettings(
        config=config.router,
        workers=(),
        transport=resources.transport,
        model_names=config.served_model_name,
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
        defaults=generation_defaults(folder, config.hf_overrides, tokenizer),
        tokenizer_folder=str(tokenizer),
        chat_template=config.chat_template,
        tool_call_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        cluster_name=config.name,
        model_identity=model.identity,
        silence_timeout_s=config.silence_timeout_s,
    )
