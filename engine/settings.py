"""Everything that one worker is told at its start."""

from typing import Literal

import msgspec

from engine.address import Address
from engine.messages import Capacity, Role
from engine.models.spec import ModelSpec


class PoolBudget(msgspec.Struct, frozen=True):
    """For a worker that sizes its own pool, once it has seen what the rest takes."""

    card_share: float  # Of the card's memory, for all of this worker's needs.
    reserved_bytes: int  # For what that measurement misses: the driver, graphs and frames.


class EngineSettings(msgspec.Struct, frozen=True):
    model: ModelSpec
    backend: str
    capacity: Capacity
    max_model_len: int
    max_num_batched_tokens: int
    threads: int = 1
    capture_sizes: tuple[int, ...] = ()  # Empty: every step runs eagerly.
    enable_prefix_caching: bool = True
    async_scheduling: bool = False
    poison_free_blocks: bool = False
    pool_budget: PoolBudget | None = None  # With one, `capacity.blocks` is only an estimate.

    @property
    def max_step_tokens(self) -> int:
        return max(self.max_num_batched_tokens, self.capacity.max_num_seqs)


class TokenizerSource(msgspec.Struct, frozen=True):
    """What grammars are compiled for. A worker's host need not have the tokenizer's files."""

    definition: bytes  # As in tokenizer.json.
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class MooncakeSettings(msgspec.Struct, frozen=True):
    first_port: int
    last_port: int
    protocol: Literal["tcp", "rdma"] = "tcp"
    device: str = ""


class TransferSettings(msgspec.Struct, frozen=True):
    peers: int  # Workers of the other role.
    timeout_s: float = 15.0
    mooncake: MooncakeSettings | None = None  # None: the zmq transport.

    @property
    def uses_rdma(self) -> bool:
        return self.mooncake is not None and self.mooncake.protocol == "rdma"


class WorkerSettings(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    address: Address
    engine: EngineSettings
    transfer: TransferSettings
    secret: str = ""  # The cluster's. It signs every message.
    router_timeout_s: float | None = None  # After this long a silence, it drops its requests.
    step_timeout_s: float | None = None  # After this long in one step, it ends itself.
    log_steps: bool = False
    tokenizer: TokenizerSource = TokenizerSource(b"", 0, ())
