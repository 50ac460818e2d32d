"""How many KV blocks fit in a worker's share of a card."""

from engine.models.spec import ModelSpec
from engine.settings import PoolBudget

# The block pool lists its free blocks, and a tiny model could have millions.
_MOST_TOKENS = 1 << 24


def blocks_within(
    budget: PoolBudget, model: ModelSpec, block_size: int, card_bytes: int, held_bytes: int
) -> int:
    """`held_bytes` are the weights, buffers and workspaces. The scratch block is not counted."""
    left_bytes = int(budget.card_share * card_bytes) - held_bytes - budget.reserved_bytes
    tokens = min(left_bytes // model.kv_token_bytes, _MOST_TOKENS)
    return max(0, tokens // block_size - 1)
