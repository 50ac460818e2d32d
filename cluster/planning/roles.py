"""A role's section of the cluster file, with each `auto` worked out for a model and a backend."""

from collections.abc import Mapping
from types import MappingProxyType

import msgspec

from cluster.config.schema import ClusterConfig, RoleConfig, TransferConfig
from cluster.config.values import PortRange, format_bytes
from cluster.planning.model import graphs
from cluster.planning.model.lora import lora_key
from cluster.planning.model.parallelism import require_backend, role_model
from cluster.planning.model.vision import encodes_images
from cluster.planning.node.slots import ROLES
from cluster.planning.transport import transport_within_host
from engine.backends.registry import backend_info
from engine.config import (
    CHECKPOINTS_PER_ROW,
    EngineSettings,
    EplbConfig,
    KVCacheBudget,
    Replica,
    Shard,
    Slo,
    TransferSettings,
    TransportSettings,
    WorkerSettings,
)
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.protocol.address import Address
from engine.protocol.messages import Capacity, Role
from engine.runner.kv_sizing import block_bytes, blocks_in
from kvtransfer.handoff.links import FrameMemory, frame_memory
from kvtransfer.transports.registry import transport_info

# The keys are the role and whether it is on a GPU.
# The values are max_num_seqs and max_num_batched_tokens.
_DEFAULT_BATCHES = MappingProxyType(
    {
        ("prefill", False): (16, 128),
        ("decode", False): (64, 256),
        ("prefill", True): (64, 4096),
        ("decode", True): (256, 2048),
    }
)
# A pooling model has these instead. On a CPU, a larger step falls out of the processor's caches.
_POOLING_BATCHES = MappingProxyType({False: (64, 1024), True: (256, 8192)})
# The default max_num_seqs keeps a rank's recurrent states within these sizes, and the default
# max_state_checkpoints keeps its saved states within them too.
_CPU_STATE_BYTES, _GPU_STATE_BYTES = 1 << 30, 8 << 30
_LEAST_STATES = 4
_TOWER_IMPORTS = (
    "engine.vision.tower",
    "transformers.modeling_utils",
    "transformers.processing_utils",
)
_DEFAULT_CACHE_BYTES = MappingProxyType({"prefill": 192 << 20, "decode": 512 << 20})


class Meeting(msgspec.Struct, frozen=True):
    """How the ranks of one start of a replica find each other."""

    addresses: tuple[Address, ...] = ()  # Each of the replica's ranks listens on one of these.
    start_id: str = ""
    rendezvous_file: str = ""
    rendezvous: Address | None = None  # It takes the file's place if the ranks span hosts.


NO_MEETING = Meeting()


class RoleSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What all of a role's workers on one node have in common."""

    role: Role
    model: ModelSpec
    backend: str
    attention_backend: str | None = None
    batch_invariant: bool = False
    ranks: int  # Each attention group has this many.
    groups: int = 1
    divides_experts: bool = False
    eplb: EplbConfig | None = None
    capacity: Capacity  # A GPU's memory decides `blocks` instead, unless the file gives a size.
    max_model_len: int
    max_num_batched_tokens: int
    capture_sizes: tuple[int, ...]
    speculative_tokens: int
    speculative_method: str
    enable_prefix_caching: bool
    async_scheduling: bool
    poison_free_blocks: bool
    transport: str
    transport_within_host: str = ""
    transfer: TransferConfig
    slots_bytes: int = 0  # See TransferSettings.
    peers: int
    peer_ranks: int
    uses_store: bool
    slo: Slo
    state_checkpoints: int = 0
    encodes_images: bool = False
    # A node's workers with the same key share one copy of the weights. With none, each has its own.
    weights_key: str | None = None

    @property
    def replica_ranks(self) -> int:
        return self.groups * self.ranks

    @property
    def reads_other_gpus(self) -> bool:
        """NCCL and IPC reach only the GPUs that a process sees."""
        is_ipc = self.transport_within_host or transport_info(self.transport).is_read_in_place
        return self.replica_ranks > 1 or bool(is_ipc)

    @property
    def late_imports(self) -> tuple[str, ...]:
        """Returns the slow imports that only some models' workers make, as they load."""
        modules = ("transformers.configuration_utils",) if self.model.uses_transformers else ()
        return modules + (_TOWER_IMPORTS if self.encodes_images else ())

    def rank_model(self, rank: int) -> ModelSpec:
        """Returns the sizes of what one of a replica's ranks holds."""
        return self.model.shard(rank % self.ranks, self.ranks)

    def weights_name(self, rank: int) -> str | None:
        """A node's ranks for which this is the same share one copy of their weights."""
        return f"weights-{self.weights_key}-{rank % self.ranks}" if self.weights_key else None

    def engine_settings(
        self,
        rank: int = 0,
        meeting: Meeting = NO_MEETING,
        threads: int = 1,
        capacity: Capacity | None = None,
        kv_budget: KVCacheBudget | None = None,
        weights_file: str | None = None,
    ) -> EngineSettings:
        """`rank` counts all of a replica's ranks.

        The memory plans call this with the defaults, to learn the sizes of a rank's buffers.
        """
        group, group_rank = divmod(rank, self.ranks)
        addresses = meeting.addresses[group * self.ranks :][: self.ranks]
        replica = Replica(
            group=group,
            groups=self.groups,
            leaders=meeting.addresses[:: self.ranks],
            start_id=meeting.start_id,
            rendezvous=meeting.rendezvous,
            host=meeting.addresses[rank].host if meeting.rendezvous else "127.0.0.1",
            divides_experts=self.divides_experts,
            eplb=self.eplb,
        )
        return EngineSettings(
            model=self.model,
            backend=self.backend,
            capacity=capacity or self.capacity,
            max_model_len=self.max_model_len,
            max_num_batched_tokens=self.max_num_batched_tokens,
            threads=threads,
            capture_sizes=self.capture_sizes,
            enable_prefix_caching=self.enable_prefix_caching,
            async_scheduling=self.async_scheduling,
            poison_free_blocks=self.poison_free_blocks,
            kv_budget=kv_budget,
            shard=Shard(group_rank, self.ranks, meeting.rendezvous_file, addresses),
            speculative_tokens=self.speculative_tokens,
            speculative_method=self.speculative_method,
            slo=self.slo,
            weights_file=weights_file,
            max_state_checkpoints=self.state_checkpoints,
            uses_store=self.uses_store,
            replica=replica,
            attention_backend=self.attention_backend,
            batch_invariant=self.batch_invariant,
            encodes_images=self.encodes_images,
        )

    def transfer_settings(self, ports: PortRange | None = None) -> TransferSettings:
        keys, (first, last) = self.transfer, (ports.first, ports.last) if ports else (0, 0)
        transport = TransportSettings(self.transport, first, last)
        if transport_info(self.transport).takes_protocol:
            transport = TransportSettings(self.transport, first, last, keys.protocol, keys.device)
        return TransferSettings(
            self.peers,
            keys.timeout_s,
            transport,
            self.peer_ranks,
            self.transport_within_host,
            self.slots_bytes,
        )

    def frame_memory(self) -> FrameMemory:
        """Returns what a rank's frames take, wherever it is placed."""
        if self.model.pooling:
            return FrameMemory(0, 0)
        engine, transfer = self.engine_settings(), self.transfer_settings()
        return frame_memory(WorkerSettings(self.role, self.role, Address("", 0), engine, transfer))


def resolve_role(
    config: ClusterConfig,
    role: Role,
    model: ModelSpec,
    max_model_len: int,
    backend: str,
    on_gpu: bool,
    transport: str,
    replicas: Mapping[Role, int],
) -> RoleSpec:
    """`replicas` counts those of the whole cluster."""
    section, info = config.section(role), backend_info(backend)
    if "fp8_cache" in model.features - info.features:
        raise ConfigError(f"kv_cache_dtype: the backend {backend} has no FP8 cache. Remove the key")
    if "lora" in model.features - info.features:
        raise ConfigError(
            f"{lora_key(config)}: the backend {backend} cannot apply adapters. Choose another"
            " backend, or merge the adapter into the model"
        )
    if lacking := sorted(model.features - info.features):
        raise ConfigError(
            f"backend: {backend} cannot run {model.architecture}, which needs"
            f" {' and '.join(lacking)} layers. Choose another backend"
        )
    model = msgspec.structs.replace(model, held_formats=tuple(sorted(info.formats)))
    require_backend(config, role, backend)
    model = role_model(config, role, model)
    peer_role: Role = "decode" if role == "prefill" else "prefill"
    peer = config.section(peer_role)
    shard = model.shard(0, section.tensor_parallel_size)
    max_num_seqs, max_num_batched_tokens = _DEFAULT_BATCHES[role, on_gpu]
    if model.pooling:
        max_num_seqs, max_num_batched_tokens = _POOLING_BATCHES[on_gpu]
    states = (_GPU_STATE_BYTES if on_gpu else _CPU_STATE_BYTES) // max(shard.state_bytes, 1)
    states = max(_LEAST_STATES, states)
    max_num_seqs = section.max_num_seqs or min(max_num_seqs, states)
    usual_checkpoints = min(CHECKPOINTS_PER_ROW * max_num_seqs, states)
    decodes, overlaps = role == "decode", section.async_scheduling
    spec = RoleSpec(
        role=role,
        model=model,
        backend=backend,
        attention_backend=config.attention_backend,
        batch_invariant=config.batch_invariant,
        ranks=section.tensor_parallel_size,
        groups=section.data_parallel_size,
        divides_experts=section.divides_experts,
        eplb=section.eplb_config if section.enable_eplb else None,
        capacity=Capacity(0, section.block_size, max_num_seqs),
        max_model_len=max_model_len,
        max_num_batched_tokens=section.max_num_batched_tokens or max_num_batched_tokens,
        capture_sizes=graphs.capture_sizes(config.decode, model, max_num_seqs) if decodes else (),
        speculative_tokens=graphs.speculative_tokens(config.decode, model) if decodes else 0,
        speculative_method=config.decode.speculative_config.method or "suffix",
        enable_prefix_caching=config.enable_prefix_caching and not model.pooling,
        async_scheduling=info.is_async if overlaps is None else overlaps,
        poison_free_blocks=config.poison_free_blocks and not model.pooling,
        transport=transport,
        transport_within_host=transport_within_host(config),
        transfer=config.kv_transfer,
        # `cluster scale` may add the first replica of the other role later.
        peers=max(1, replicas[peer_role]) * peer.data_parallel_size,
        peer_ranks=peer.tensor_parallel_size,
        uses_store=not decodes and config.kv_pool.size is not None,
        slo=config.slo,
        state_checkpoints=_checkpoints(role, section, model, backend, usual_checkpoints),
        encodes_images=encodes_images(config, model, role),
    )
    _require_checkpoints(spec)
    return msgspec.structs.replace(spec, capacity=_capacity(role, section, spec.engine_settings()))


def switch_obstacle(config: ClusterConfig) -> str | None:
    """Says why no worker can change its role, or returns None if one can."""
    if not config.elastic:
        return "`elastic` is false"
    for role in ROLES:
        if config.section(role).data_parallel_size > 1:
            return f"{role}'s attention groups start and stop together (`data_parallel_size`)"
        if config.section(role).divides_experts:
            return f"{role}'s ranks divide the experts (`enable_expert_parallel`)"
    # A process keeps these for as long as it lives.
    for key in ("tensor_parallel_size", "gpus", "env", "resources"):
        if getattr(config.prefill, key) != getattr(config.decode, key):
            return f"the roles differ in `{key}`"
    return None


def _checkpoints(
    role: Role, section: RoleConfig, model: ModelSpec, backend: str, usual: int
) -> int:
    given = section.max_state_checkpoints
    if not model.state_bytes:
        return 0
    if "state_checkpoints" in backend_info(backend).features:
        return usual if given is None else given
    if given:
        raise ConfigError(
            f"{role}.max_state_checkpoints: the backend {backend} saves no states. Remove the key"
        )
    return 0


def _require_checkpoints(spec: RoleSpec) -> None:
    if spec.engine_settings().can_cache_prefixes or not (
        spec.uses_store or spec.speculative_tokens
    ):
        return
    key = "kv_pool" if spec.uses_store else "decode.speculative_config"
    fix = f"Raise {spec.role}.max_state_checkpoints from 0"
    if "state_checkpoints" not in backend_info(spec.backend).features:
        fix = f"Use another backend than {spec.backend}, which cannot save them"
    raise ConfigError(
        f"{key}: this model has recurrent layers, and needs saved states. {fix}, or remove the key"
    )


def _capacity(role: Role, section: RoleConfig, engine: EngineSettings) -> Capacity:
    longest, given = engine.capacity.blocks_for(engine.max_model_len), section.kv_cache_memory_bytes
    for_every_row, least_bytes = longest * engine.capacity.max_num_seqs, block_bytes(engine, 1)
    if not least_bytes:  # No layer attends, so blocks only count tokens.
        blocks = for_every_row
    elif given is None:
        blocks = max(longest, blocks_in(engine, _DEFAULT_CACHE_BYTES[role], for_every_row))
    else:  # If every layer has a window, further blocks cost nothing once their pool is whole.
        blocks = blocks_in(
            engine, given, given if engine.cache_sizes.token_bytes else for_every_row
        )
    capacity = msgspec.structs.replace(engine.capacity, blocks=blocks)
    if capacity.tokens < 3:  # The request that checks a link at the start has that many.
        raise ConfigError(
            f"{role}.kv_cache_memory_bytes: {format_bytes(given or 0)} is too little: a block takes"
            f" {format_bytes(least_bytes)}. Give a unit, as in 512MiB"
        )
    return capacity
