"""From a cluster file to every process's settings, refusing what cannot work.

It comes in two parts. The outline needs no model and takes milliseconds, so Ray can start while
the model is looked up for the plan. No weights load before both are done.
"""

import ipaddress
from pathlib import Path
from types import MappingProxyType

import msgspec

from cluster import gpu_memory, memory
from cluster.backend_choice import choose_backend
from cluster.cards import VISIBLE_VARIABLE
from cluster.config import ClusterConfig, DecodeConfig, RoleConfig
from cluster.cores import CorePlan, Seat, plan_cores
from cluster.gpus import GpuPlan
from cluster.machine import Machine
from cluster.ports import WorkerPorts, check_free, ephemeral_warnings, plan_ports, worker_host
from engine.address import Address
from engine.errors import ConfigError
from engine.models.describe import describe_model, generation_defaults
from engine.models.files import find_model, find_tokenizer
from engine.models.spec import ModelSpec
from engine.settings import EngineSettings, MooncakeSettings, TransferSettings, WorkerSettings
from kvtransfer.transports import mooncake_setup
from router.settings import RouterSettings, WorkerEntry

_DEFAULT_MAX_MODEL_LEN = 8192
# max_num_seqs and max_num_batched_tokens, by role and by whether it is on a GPU.
_DEFAULT_BATCHES = MappingProxyType(
    {
        ("prefill", False): (16, 128),
        ("decode", False): (64, 256),
        ("prefill", True): (64, 4096),
        ("decode", True): (256, 2048),
    }
)


class Outline(msgspec.Struct, frozen=True):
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

    @property
    def router_address(self) -> Address:
        return Address(self.config.router.host, self.config.router.port)

    @property
    def url(self) -> str:
        """Where a client on this machine finds the router."""
        host, port = self.config.router.host, self.config.router.port
        return f"http://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(host, host), port)}"

    @property
    def seats(self) -> list[Seat]:
        """In the order of `ports`."""
        return self.cores.prefill + self.cores.decode

    def section(self, worker: WorkerPorts) -> RoleConfig:
        return self.config.prefill if worker.role == "prefill" else self.config.decode

    def check_ports_free(self) -> None:
        check_free(self.router_address, self.host, self.ports)


class Plan(msgspec.Struct, frozen=True):
    workers: list[WorkerSettings]  # In the order of the outline's `ports`.
    router: RouterSettings
    model_folder: str
    memory_bytes: int
    warnings: list[str]


def make_outline(config: ClusterConfig, machine: Machine) -> Outline:
    host = worker_host(config)
    warnings: list[str] = []
    backend = choose_backend(config, machine, warnings)
    transport, transport_note = _choose_transport(config, on_gpu=backend.gpus is not None)
    ports = plan_ports(config, mooncake=transport == "mooncake")
    for role, section in (("prefill", config.prefill), ("decode", config.decode)):
        if section.tensor_parallel_size > 1:
            raise ConfigError(
                f"{role}.tensor_parallel_size: only 1 is supported in this release."
                " A worker has one card at most, or as many cores as its `threads`"
            )
        if bad := [name for name in section.env if not name or "=" in name]:
            raise ConfigError(f"{role}.env: {bad[0]!r} cannot name a variable. Write `NAME: value`")
        if backend.gpus and VISIBLE_VARIABLE in section.env:
            raise ConfigError(
                f"{role}.env: Ray sets each worker's {VISIBLE_VARIABLE}. To choose among the cards,"
                " set it for `cluster up`"
            )
    cores = plan_cores(config, machine.cores)
    warnings += ephemeral_warnings(ports) + ([cores.warning] if cores.warning else [])
    if not ipaddress.ip_address(config.router.host).is_loopback and not config.router.api_key:
        warnings.append(
            f"router.host: anyone who reaches {config.router.host} can use the model."
            " Set router.api_key"
        )
    if not ipaddress.ip_address(host).is_loopback:
        warnings.append(f"kv_transfer.host: workers accept anyone who reaches {host}")
    return Outline(
        config=config,
        host=host,
        backend=backend.name,
        backend_note=backend.note,
        transport=transport,
        transport_note=transport_note,
        ports=ports,
        cores=cores,
        gpus=backend.gpus,
        warnings=warnings,
    )


def make_plan(outline: Outline, machine: Machine) -> Plan:
    config = outline.config
    folder = find_model(config.model, config.revision)
    model = describe_model(folder, config.dtype, config.hf_overrides, config.load_format == "dummy")
    max_model_len = config.max_model_len or min(model.max_positions, _DEFAULT_MAX_MODEL_LEN)
    if max_model_len > model.max_positions:
        raise ConfigError(
            f"max_model_len: {max_model_len} is more than the model's {model.max_positions}"
            f" positions. Write `max_model_len: {model.max_positions}`"
        )
    workers = [
        _worker_settings(outline, ports, seat, model, max_model_len)
        for ports, seat in zip(outline.ports, outline.seats, strict=True)
    ]
    if outline.gpus:
        workers = _fit_to_cards(outline, outline.gpus, workers)
        memory_bytes = memory.require_host_fit(workers, machine.memory_bytes)
    else:
        memory_bytes = memory.require_fit(workers, machine.memory_bytes)
    router = _router_settings(outline, workers, folder)
    return Plan(workers, router, str(folder), memory_bytes, memory.small_pool_warnings(workers))


def _fit_to_cards(
    outline: Outline, gpus: GpuPlan, workers: list[WorkerSettings]
) -> list[WorkerSettings]:
    fitted = [
        (gpu_memory.fit_to_card(worker, outline.section(ports), seat), seat)
        for worker, ports, seat in zip(workers, outline.ports, gpus.seats, strict=True)
    ]
    gpu_memory.require_length([(w, gpu_memory.longest_estimate(w, seat)) for w, seat in fitted])
    return [worker for worker, _ in fitted]


def _choose_transport(config: ClusterConfig, on_gpu: bool) -> tuple[str, str]:
    transfer = config.kv_transfer
    if transfer.transport != "mooncake" and (transfer.protocol != "tcp" or transfer.device):
        raise ConfigError(
            "kv_transfer: `protocol` and `device` are Mooncake's. Add `transport: mooncake`"
        )
    if not config.prefill.replicas:
        return "zmq", "unused: decode workers prefill for themselves"
    if transfer.transport == "auto":
        return "zmq", "the cluster is on one host, and Mooncake would listen on every interface"
    if transfer.transport == "zmq":
        return "zmq", ""
    if reason := mooncake_setup.missing_reason():
        raise ConfigError(f"kv_transfer.transport: {reason}. Or write `transport: zmq`")
    if transfer.protocol == "rdma":
        devices = mooncake_setup.rdma_devices()
        if not devices:
            raise ConfigError(
                "kv_transfer.protocol: this machine has no RDMA device. Write `protocol: tcp`"
            )
        if unknown := [name for name in transfer.device.split(",") if name and name not in devices]:
            raise ConfigError(
                f"kv_transfer.device: there is no {unknown[0]}. Use: {', '.join(devices)}"
            )
        if on_gpu and (reason := mooncake_setup.gpu_missing_reason()):
            raise ConfigError(f"kv_transfer.protocol: {reason}. Or write `protocol: tcp`")
    return (
        "mooncake",
        f"over {transfer.protocol}; it listens on every interface, without authentication",
    )


def _worker_settings(
    outline: Outline, ports: WorkerPorts, seat: Seat, model: ModelSpec, max_model_len: int
) -> WorkerSettings:
    config, section = outline.config, outline.section(ports)
    transfer = config.kv_transfer
    rows, tokens = _DEFAULT_BATCHES[ports.role, outline.gpus is not None]
    rows, overlaps = section.max_num_seqs or rows, section.async_scheduling
    engine = EngineSettings(
        model=model,
        backend=outline.backend,
        capacity=memory.pool_capacity(ports.role, section, model, max_model_len, rows),
        max_model_len=max_model_len,
        max_num_batched_tokens=section.max_num_batched_tokens or tokens,
        threads=seat.threads,
        capture_sizes=_capture_sizes(section, rows) if isinstance(section, DecodeConfig) else (),
        enable_prefix_caching=config.enable_prefix_caching,
        async_scheduling=outline.backend == "triton" if overlaps is None else overlaps,
        poison_free_blocks=config.poison_free_blocks,
    )
    mooncake = None
    if own := ports.mooncake:
        mooncake = MooncakeSettings(own.first, own.last, transfer.protocol, transfer.device)
    peers = sum(other.role != ports.role for other in outline.ports)
    address = Address(outline.host, ports.ranks[0])
    handoff = TransferSettings(peers, transfer.timeout_s, mooncake)
    return WorkerSettings(ports.engine_id, ports.role, address, engine, handoff)


def _capture_sizes(decode: DecodeConfig, max_num_seqs: int) -> tuple[int, ...]:
    if decode.cudagraph_mode == "NONE":
        return ()
    sizes = decode.cudagraph_capture_sizes
    if sizes == ():
        raise ConfigError(
            "decode.cudagraph_capture_sizes: the list is empty. For no graphs, write"
            " `cudagraph_mode: NONE`"
        )
    if sizes is None:
        sizes = (1, 2, 4, *range(8, max_num_seqs + 8, 8))
    return tuple(sorted({min(size, max_num_seqs) for size in sizes}))


def _router_settings(
    outline: Outline, workers: list[WorkerSettings], folder: Path
) -> RouterSettings:
    config, engine = outline.config, workers[0].engine
    tokenizer = find_tokenizer(
        config.tokenizer or config.model, None if config.tokenizer else config.revision
    )
    return RouterSettings(
        address=outline.router_address,
        workers=tuple(WorkerEntry(w.engine_id, w.role, w.address) for w in workers),
        transport=outline.transport,
        model_names=config.served_model_name,
        vocab_size=engine.model.vocab_size,
        max_model_len=engine.max_model_len,
        defaults=generation_defaults(folder, config.hf_overrides),
        tokenizer_folder=str(tokenizer),
        chat_template=config.chat_template,
        api_key=config.router.api_key,
        max_queued_requests=config.router.max_queued_requests,
        keep_alive_s=config.router.keep_alive_s,
        drain_timeout_s=config.router.drain_timeout_s,
    )
