"""What a prefill worker is told of the shared KV pool, and what it tells of its use."""

import msgspec


class PoolAccess(msgspec.Struct, frozen=True):
    size_bytes: int


class PoolCounters(msgspec.Struct):
    hit_tokens: int = 0
