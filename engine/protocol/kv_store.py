"""What a prefill worker is told of the KV store, and what it tells of its use."""

import msgspec

from engine.protocol.address import Address


class StoreAccess(msgspec.Struct, frozen=True):
    size_bytes: int
    master: Address
    first_port: int  # Its ranks' store clients have the ports from this one to `last_port`.
    last_port: int
    timeout_s: float = 1.0  # One call to the store may take this long.
    always_fetch: bool = False  # Then it fetches even when computing looks faster.


class StoreCounters(msgspec.Struct):
    is_up: bool = False
    pending_blocks: int = 0  # These are computed, and wait to be published or dropped.
    hit_tokens: int = 0
    fetched_bytes: int = 0
    published_bytes: int = 0
    dropped_blocks: int = 0
    failures: dict[str, int] = {}  # The keys are kvtransfer.store.ops.ErrorKind.
    # These count the prompts that did without the store.
    skipped_as_down: int = 0
    skipped_as_slower: int = 0
