"""What a prefill worker is told of the shared KV pool, and what it tells of its use."""

import msgspec

from engine.protocol.address import Address


class StoreAccess(msgspec.Struct, frozen=True):
    size_bytes: int
    master: Address
    first_port: int  # This and the next bound the ports of all its ranks' couriers.
    last_port: int
    timeout_s: float = 1.0  # For one call to the store.
    always_fetch: bool = False  # Even when computing is predicted to be faster.


class StoreCounters(msgspec.Struct):
    is_up: bool = False
    pending_blocks: int = 0  # Computed, and not yet published, found in the pool or dropped.
    hit_tokens: int = 0
    fetched_bytes: int = 0
    published_bytes: int = 0
    dropped_blocks: int = 0
    failures: dict[str, int] = {}  # By kvtransfer.store.orders.Trouble.
    skipped_as_down: int = 0  # Prompts, as is the next.
    skipped_as_slower: int = 0
