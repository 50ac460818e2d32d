"""How blocks become the store's values: one for each block and each part that ranks hold of it."""

import math

from engine.config import WorkerSettings
from engine.models.spec import divisions, part_of

CHECKSUM_BYTES = 8
# One call moves this much. More is no faster, and a lookup may have to wait for one such call.
_PIECE_BYTES = 4 << 20
# Eviction starts at nine tenths, and frees room only after a call has returned.
_PIECES_IN_STORE = 16
_USABLE_SHARE = 0.8  # The store's allocator also rounds each value up, by an eighth at most.


class StoreLayout:
    def __init__(self, settings: WorkerSettings) -> None:
        assert settings.kv_pool is not None
        engine, size_bytes = settings.engine, settings.kv_pool.size_bytes
        rank, ranks, block_size = engine.shard.rank, engine.shard.ranks, engine.capacity.block_size
        parts = [part_of(divisions(engine.model.cache_specs[0]), r, ranks) for r in range(ranks)]
        self.heads = parts[rank]
        # Ranks that hold the same heads, or latents, share one value.
        self.publishes = parts.index(self.heads) == rank
        self.part_bytes = block_size * engine.own_model.kv_token_bytes
        self.value_bytes = self.part_bytes + CHECKSUM_BYTES
        self.block_bytes = (
            block_size * engine.model.kv_token_bytes
        )  # This counts every rank's part.
        self.pool_blocks = pool_blocks(size_bytes, self.block_bytes)
        piece_blocks = min(_PIECE_BYTES // self.part_bytes, self.pool_blocks // _PIECES_IN_STORE)
        self.piece_blocks = max(1, piece_blocks)
        self.buffer_bytes = self.piece_blocks * self.value_bytes
        # The namespace has all that changes a value's bytes and that a block's hash leaves out.
        self.namespace = f"{engine.backend} {engine.model.dtype} {block_size} {ranks} {self.heads}"


def pool_blocks(size_bytes: int, block_bytes: int) -> int:
    """Returns how many blocks a store can be counted on to hold."""
    return int(_USABLE_SHARE * size_bytes) // block_bytes


def least_pool_bytes(block_bytes: int) -> int:
    """With less, a call of one block could find the store full."""
    return math.ceil(_PIECES_IN_STORE * block_bytes / _USABLE_SHARE)
