"""What the router is told, at its start and later by the supervisor, and what it answers."""

from typing import Literal

import msgspec

from engine.models.hf_config import GenerationDefaults
from engine.protocol.address import Address
from engine.protocol.messages import Role


class WorkerEntry(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    address: Address
    state: Literal["starting", "serving", "draining", "failed"] = "serving"
    starts: int = 0  # So that a restart shows, however quick.
    restarts: int = 0  # Those that succeeded.

    @property
    def is_leaving(self) -> bool:
        return self.state == "draining"


class FleetView(msgspec.Struct, frozen=True):
    is_open: bool
    alive: list[str]
    tried: list[str]  # Each of their links has passed or failed a trial.
    silent: list[str]
    failures: list[str]  # Of the links that are broken now.


class LinkTime(msgspec.Struct, frozen=True):
    prefill: str
    decode: str
    tokens: int = 0
    elapsed_s: float = 0.0
    failure: str = ""


class RoutingSettings(msgspec.Struct, frozen=True):
    policy: str = "cache_aware"
    model_identity: str = ""  # Block hashes start from it.
    # A decode worker may finish a prefill that costs it this many of its steps.
    local_prefill_steps: float = 1.0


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
    failover_timeout_s: float = 0.0  # How long a request waits for a decode worker's restart.
    silence_timeout_s: float = 8.0  # A worker that answers no probe for this long counts as dead.
    secret: str = ""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    allowed_origins: tuple[str, ...] = ()
    cluster_name: str = ""
    restarts: int = 0  # Of the router.
    routing: RoutingSettings = RoutingSettings()
