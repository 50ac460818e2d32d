"""Everything that the router is told at its start."""

import msgspec

from engine.address import Address
from engine.messages import Role
from engine.models.describe import GenerationDefaults


class WorkerEntry(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    address: Address


class RouterSettings(msgspec.Struct, frozen=True):
    address: Address
    workers: tuple[WorkerEntry, ...]
    transport: str
    model_names: tuple[str, ...]  # Replies and metrics carry the first.
    vocab_size: int
    max_model_len: int
    defaults: GenerationDefaults
    tokenizer_folder: str
    chat_template: str | None = None
    api_key: str | None = None
    max_queued_requests: int = 1024
    keep_alive_s: int = 120
    drain_timeout_s: float = 30.0
