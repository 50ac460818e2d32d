"""Works out how many KV blocks fit in some memory, such as a worker's share of a GPU."""

import bisect

from engine.config import EngineSettings, KVCacheBudget

# The block pool lists its free blocks, and a tiny model could have millions.
_MOST_TOKENS = 1 << 24


def state_bytes(engine: EngineSettings) -> int:
    return (
        engine.capacity.max_num_seqs + engine.state_checkpoints
    ) * engine.cache_sizes.state_bytes


def block_bytes(engine: EngineSettings, blocks: int) -> int:
    """Returns what a pool of so many blocks takes, with the windowed layers' pool beside it."""
    sizes = engine.cache_sizes
    total = blocks * sizes.token_bytes + engine.window_blocks(blocks) * sizes.window_token_bytes
    return total * engine.capacity.block_size


def cache_bytes(engine: EngineSettings, blocks: int) -> int:
    return block_bytes(engine, blocks) + state_bytes(engine)


def blocks_in(engine: EngineSettings, size_bytes: int, most: int) -> int:
    """Returns the most blocks whose `block_bytes` fit, up to `most`."""
    if not engine.cache_sizes.window:
        return max(0, min(most, size_bytes // max(block_bytes(engine, 1), 1)))
    return bisect.bisect(range(1, most + 1), size_bytes, key=lambda n: block_bytes(engine, n))


def blocks_within(
    budget: KVCacheBudget, engine: EngineSettings, gpu_bytes: int, held_bytes: int
) -> int:
    """`held_bytes` are the weights, buffers and workspaces. The scratch block is not counted."""
    left_bytes = int(budget.gpu_share * gpu_bytes) - held_bytes - budget.reserved_bytes
    most = _MOST_TOKENS // engine.capacity.block_size
    return max(0, blocks_in(engine, left_bytes - state_bytes(engine), most) - 1)
