"""How a rank's caches become the store's values, which all have one size.

A block of the layers that keep every token is one value. A checkpoint's blocks, of windowed layers
or of states, are cut into as many values as they need.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from engine.config import WorkerSettings
from engine.models.spec import ModelSpec, divisions, part_of
from engine.models.spec.cache import CacheSizes, Group
from engine.scheduling.kv.checkpoints import window_lookback

CHECKSUM_BYTES = 8
# One call moves this much. More is no faster, and a lookup may have to wait for one such call.
_PIECE_BYTES = 4 << 20
# Eviction starts at nine tenths, and frees room only after a call has returned.
_PIECES_IN_STORE = 16
_USABLE_SHARE = 0.8  # The store's allocator also rounds each value up, by an eighth at most.
_HASH_BYTES = 32
_WITHOUT_KV_BYTES = 256 << 10  # A value has at most this much if no layer keeps every token.


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """One value's worth of a block of windowed layers, or of a saved state."""

    group: Group
    block: int
    index: int


# A value's place in the cache. A plain number is a block of the layers that keep every token.
Place = int | Slice


def slice_name(block_hash: bytes, group: Group, index: int) -> bytes:
    return block_hash + f"{group} {index}".encode()


def parse_name(name: bytes) -> tuple[bytes, str, int]:
    """Returns a value's block hash, its group and its index within that block."""
    group, _, index = name[_HASH_BYTES:].decode().partition(" ")
    return name[:_HASH_BYTES], group or "kv", int(index or 0)


class ValueSizes(NamedTuple):
    block_bytes: int  # Each value has this much.
    has_kv: bool
    slices: dict[Group, int]  # A block of each of these groups takes so many values.
    checkpoint_bytes: int

    @classmethod
    def of(cls, model: ModelSpec, block_size: int, max_model_len: int) -> "ValueSizes":
        sizes = CacheSizes.of(model.cache_specs)
        groups: dict[Group, int] = {
            "window": block_size * sizes.window_token_bytes,
            "state": sizes.state_bytes,
        }
        size = block_size * sizes.token_bytes or min(max(groups.values()), _WITHOUT_KV_BYTES)
        slices = {group: -(-each // size) for group, each in groups.items() if each}
        lookback = window_lookback(min(sizes.window, max_model_len), block_size)
        values = lookback * slices.get("window", 0) + slices.get("state", 0)
        return cls(size, bool(sizes.token_bytes), slices, values * size)

    @property
    def least_pool_bytes(self) -> int:
        """With less, a call could find the store full, or a checkpoint could evict itself."""
        least = _PIECES_IN_STORE * self.block_bytes + 2 * self.checkpoint_bytes
        return math.ceil(least / _USABLE_SHARE)


class StoreLayout:
    def __init__(self, settings: WorkerSettings) -> None:
        assert settings.kv_pool is not None
        engine, size_bytes = settings.engine, settings.kv_pool.size_bytes
        rank, ranks, block_size = engine.shard.rank, engine.shard.ranks, engine.capacity.block_size
        totals = sorted({divisions(spec) for spec in engine.model.cache_specs})
        parts = [[part_of(total, each, ranks) for total in totals] for each in range(ranks)]
        # Ranks that hold the same heads, or latents, share one value.
        self.publishes = parts.index(parts[rank]) == rank
        own = ValueSizes.of(engine.own_model, block_size, engine.max_model_len)
        self.has_kv, self._slices, self.part_bytes = own.has_kv, own.slices, own.block_bytes
        self.value_bytes = self.part_bytes + CHECKSUM_BYTES
        # This counts every rank's part.
        self.block_bytes = self.part_bytes * len({tuple(part) for part in parts})
        self.pool_blocks = pool_blocks(size_bytes, self.block_bytes)
        piece_blocks = min(_PIECE_BYTES // self.part_bytes, self.pool_blocks // _PIECES_IN_STORE)
        self.piece_blocks = max(1, piece_blocks)
        self.buffer_bytes = self.piece_blocks * self.value_bytes
        # The namespace has all that changes a value's bytes and that a block's hash leaves out.
        kernels = "+".join(filter(None, (engine.backend, engine.attention_backend)))
        shape = f"{engine.model.dtype} {block_size} {ranks} {parts[rank]}"
        self.namespace = f"{settings.generation} {kernels} {shape}"

    def slices(self, group: Group) -> range:
        return range(self._slices[group])

    def names(self, group: Group, hashes: Sequence[bytes]) -> list[bytes]:
        return [slice_name(each, group, index) for each in hashes for index in self.slices(group)]


def pool_blocks(size_bytes: int, block_bytes: int) -> int:
    """Returns how many blocks a store can be counted on to hold."""
    return int(_USABLE_SHARE * size_bytes) // block_bytes
