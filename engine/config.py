"""The settings of one rank of a worker. cluster/planning/settings.py builds them."""

from typing import Annotated, Literal

import msgspec

from engine.backends.registry import backend_info
from engine.models.spec import ModelSpec
from engine.models.spec.cache import CacheSizes
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from engine.protocol.messages import Capacity, Role

# A `format` names a spelling that cluster/config/values.py reads.
_Duration = Annotated[float, msgspec.Meta(extra={"format": "duration"})]
# Unless the plan says otherwise, a worker has this many saved states for each request row.
CHECKPOINTS_PER_ROW = 4
MOST_SLOTS_BYTES = 1 << 30
IMAGE_CACHE_BYTES = 512 << 20  # A worker keeps so much of images' features, in the host's memory.


class Slo(msgspec.Struct, frozen=True):
    """The keys under `slo:` in the cluster file, in seconds."""

    ttft: _Duration | None = None
    itl: _Duration | None = None


class KVCacheBudget(msgspec.Struct, frozen=True):
    """With a budget, a worker sizes its own block pool, once it has seen what the rest takes."""

    gpu_share: float  # All of the worker's needs must fit in this share of the GPU's memory.
    reserved_bytes: int  # It covers what the worker cannot measure: the driver, graphs and frames.


class Shard(msgspec.Struct, frozen=True):
    """Which of a worker's ranks this is. The first leads."""

    rank: int = 0
    ranks: int = 1
    # A replica's ranks on one host find each other through this file. It must not exist yet.
    rendezvous_file: str = ""
    addresses: tuple[Address, ...] = ()  # By default, the others have the ports after the first's.


class EplbConfig(msgspec.Struct, frozen=True):
    """The keys under `eplb_config:` in the cluster file. The first two count steps."""

    window_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1000
    step_interval: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] = 3000
    num_redundant_experts: Annotated[int, msgspec.Meta(ge=0, le=1 << 12)] = 0


class Replica(msgspec.Struct, frozen=True):
    """The workers that start and stop together. Each is one data-parallel attention group."""

    group: int = 0
    groups: int = 1
    leaders: tuple[Address, ...] = ()  # Each group's first rank listens there.
    start_id: str = ""  # It differs at each start, so an earlier start's messages are ignored.
    # If the ranks span hosts, they find each other here, where the replica's first rank listens.
    rendezvous: Address | None = None
    host: str = "127.0.0.1"  # This rank's collectives use this address.
    divides_experts: bool = False  # Each of the replica's ranks then holds some whole experts.
    eplb: EplbConfig | None = None

    @property
    def is_in_lockstep(self) -> bool:
        """Groups that share their experts must take every step together."""
        return self.divides_experts and self.groups > 1


class EngineSettings(msgspec.Struct, frozen=True):
    model: ModelSpec
    backend: str
    capacity: Capacity
    max_model_len: int
    max_num_batched_tokens: int
    threads: int = 1
    capture_sizes: tuple[int, ...] = ()  # With no sizes, every step runs eagerly.
    enable_prefix_caching: bool = True
    async_scheduling: bool = False
    poison_free_blocks: bool = False
    kv_budget: KVCacheBudget | None = None  # If set, `capacity.blocks` is only an estimate.
    shard: Shard = Shard()
    speculative_tokens: int = 0  # A decode row may carry at most this many draft tokens.
    speculative_method: str = "suffix"  # It names a row of decode.speculation.drafter.DRAFTERS.
    slo: Slo = Slo()
    weights_file: str | None = None  # See BackendOptions.
    max_state_checkpoints: int | None = None
    uses_store: bool = False
    replica: Replica = Replica()
    attention_backend: str | None = None  # It takes the place of the backend's own attention.
    batch_invariant: bool = False  # See BackendOptions.
    encodes_images: bool = False  # Then the first rank loads the tower of `model.vision`.

    @property
    def own_model(self) -> ModelSpec:
        """Returns the spec of the shard that this rank holds."""
        return self.model.shard(self.shard.rank, self.shard.ranks)

    @property
    def cache_sizes(self) -> CacheSizes:
        """Returns the sizes of this rank's caches."""
        return CacheSizes.of(self.own_model.cache_specs)

    @property
    def state_checkpoints(self) -> int:
        """Returns how many recurrent states can be saved, beside those in the request rows."""
        if not self.model.state_bytes:
            return 0
        given = self.max_state_checkpoints
        return CHECKPOINTS_PER_ROW * self.capacity.max_num_seqs if given is None else given

    @property
    def can_cache_prefixes(self) -> bool:
        return bool(self.state_checkpoints or not self.model.state_bytes)

    def window_blocks(self, blocks: int) -> int:
        """Returns the size of the windowed layers' pool, beside so many blocks for the others.

        It can never run out, because of either of two bounds. A sequence holds its window and the
        tokens of two steps in flight. It also holds at most one for each of its other blocks, and
        one that a handoff has filled in part. A fetch from the KV store may hold one more window.
        """
        if not (window := self.cache_sizes.window):
            return 0
        capacity, rows = self.capacity, self.capacity.max_num_seqs
        each = capacity.blocks_for(min(window, self.max_model_len))
        drafts = capacity.blocks_for(2 * self.speculative_tokens)
        by_rows = rows * (each + drafts + 2) + capacity.blocks_for(2 * self.max_step_tokens)
        return min(by_rows, blocks + rows) + (each if self.uses_store else 0)

    @property
    def max_step_tokens(self) -> int:
        if self.model.pooling:  # An input is never cut into chunks.
            return max(self.max_num_batched_tokens, self.max_model_len)
        planned = max(self.max_num_batched_tokens, self.capacity.max_num_seqs)
        return planned + self.bidirectional_tokens

    @property
    def bidirectional_tokens(self) -> int:
        """Returns how far a step's last chunk may grow, so that it does not end inside an image."""
        vision = self.model.vision
        return vision.bidirectional_tokens if vision and self.encodes_images else 0

    @property
    def max_verified_tokens(self) -> int:
        """Returns the most tokens in a step that verifies draft tokens."""
        if not self.speculative_tokens:
            return 0
        wanted = self.capacity.max_num_seqs * (1 + self.speculative_tokens)
        worthwhile = backend_info(self.backend).step_costs.max_verified_tokens
        return min(wanted, self.max_step_tokens, worthwhile)

    @property
    def max_samples(self) -> int:
        """Returns the most rows that one step's logits can have."""
        return max(self.capacity.max_num_seqs, self.max_verified_tokens)


class TokenizerSource(msgspec.Struct, frozen=True):
    """The tokenizer that grammars are compiled for. A worker's node need not have its files."""

    definition: bytes  # It has tokenizer.json's format.
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class TransportSettings(msgspec.Struct, frozen=True):
    """The transport of a rank's frames. kvtransfer/transports/registry.py lists the names."""

    name: str = "zmq"
    # These bound the ports that the transport may listen on. Both are 0 if it needs none.
    first_port: int = 0
    last_port: int = 0
    protocol: Literal["tcp", "rdma"] = "tcp"
    device: str = ""


class TransferSettings(msgspec.Struct, frozen=True):
    peers: int  # The other role had this many workers when this one was placed.
    timeout_s: float = 15.0
    transport: TransportSettings = TransportSettings()
    peer_ranks: int = 1
    within_host: str = ""  # If it is named, this transport serves the peers on the same host.
    # On a GPU, frames grow only as far as one transport's slots then stay within this size.
    slots_bytes: int = MOST_SLOTS_BYTES

    @property
    def uses_rdma(self) -> bool:
        return self.transport.protocol == "rdma"


class WorkerSettings(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    address: Address
    engine: EngineSettings
    transfer: TransferSettings
    secret: str = ""  # The cluster's secret signs every message.
    dispatcher_timeout_s: float | None = None  # It drops its requests after so long without a poll.
    step_timeout_s: float | None = None  # It ends itself after so long in one step.
    silence_timeout_s: float = 8.0  # A rank that answers no probe for this long counts as dead.
    log_steps: bool = False
    tokenizer: TokenizerSource = TokenizerSource(b"", 0, ())
    kv_pool: StoreAccess | None = None
    generation: int = 0  # KV passes only between the workers of one generation.

    def rank_address(self, rank: int) -> Address:
        """Returns where one of this worker's ranks listens."""
        shard = self.engine.shard
        return shard.addresses[rank] if shard.addresses else self.address.shifted(rank - shard.rank)

    @property
    def tp_sizes(self) -> tuple[int, int]:
        """Returns the TP size of a prefill worker, and that of a decode worker."""
        own, other = self.engine.shard.ranks, self.transfer.peer_ranks
        return (own, other) if self.role == "prefill" else (other, own)
