"""Works out how many KV blocks fit in a worker's share of a GPU."""

from engine.config import KVCacheBudget
from engine.models.spec import ModelSpec
from engine.protocol.messages import Capacity

# The block pool lists its free blocks, and a tiny model could have millions.
_MOST_TOKENS = 1 << 24


def cache_bytes(model: ModelSpec, capacity: Capacity) -> int:
    return capacity.tokens * model.kv_token_bytes + capacity.max_num_seqs * model.state_bytes


def blocks_within(
    budget: KVCacheBudget, model: ModelSpec, capacity: Capacity, gpu_bytes: int, held_bytes: int
) -> int:
    """`held_bytes` are the weights, buffers and workspaces. The scratch block is not counted."""
    left_bytes = int(budget.gpu_share * gpu_bytes) - held_bytes - budget.reserved_bytes
    left_bytes -= capacity.max_num_seqs * model.state_bytes
    tokens = min(left_bytes // max(model.kv_token_bytes, 1), _MOST_TOKENS)
    return max(0, tokens // capacity.block_size - 1)
