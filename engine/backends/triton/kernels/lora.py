"""The two products of LoRA, for tokens of many adapters. `LoraWeights` gives the layout.

A tile is some neighbouring tokens, whatever their adapters. It is multiplied once for each adapter
that it has, and keeps that adapter's rows. So nothing is sorted, a launch depends only on the
step's shape, and a token's sums have one order in any batch.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import product

_NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def _next_slot(slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(slots > after, slots, _NO_SLOT))


@triton.jit(do_not_specialize=["tokens", "parts"])
def lora_shrink(
    low: tl.tensor,  # [tokens, parts, splits, rank tiles * RANKS], in float32
    x: tl.tensor,
    token_slots: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.int32,
    parts: tl.int32,
    max_rank: tl.int32,
    depth: tl.int32,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,  # A turn of the loop takes this much of the depth.
    SPLIT: tl.constexpr,  # A program takes this much.
    WIDEN: tl.constexpr,
) -> None:
    """The grid is the tiles, the adapters within a tile, and the parts' splits and rank tiles."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    slots = tl.load(token_slots + token, token < tokens, -1)
    slot = _next_slot(slots, -1)
    for _ in range(tl.program_id(1)):
        slot = _next_slot(slots, slot)
    if slot == _NO_SLOT:
        return
    splits, rank_tiles = tl.cdiv(depth, SPLIT), tl.cdiv(max_rank, RANKS)
    piece, first_rank = tl.program_id(2) // rank_tiles, tl.program_id(2) % rank_tiles * RANKS
    matrix, start = slot * parts + piece // splits, piece % splits * SPLIT
    own_rank = tl.load(ranks + matrix)
    if first_rank >= own_rank:
        return
    rank, lanes = first_rank + tl.arange(0, RANKS), tl.arange(0, DEPTH)
    is_own, is_rank = (slots == slot)[:, None], (rank < own_rank)[None, :]
    inputs = x + token.to(tl.int64)[:, None] * depth + lanes[None, :]
    weights = a + (matrix.to(tl.int64) * max_rank + rank)[None, :] * depth + lanes[:, None]

    result = tl.zeros([TOKENS, RANKS], tl.float32)
    for first in range(start, tl.minimum(start + SPLIT, depth), DEPTH):
        is_deep = first + lanes < depth
        part = tl.load(inputs + first, is_own & is_deep[None, :], 0.0)
        weight = tl.load(weights + first, is_deep[:, None] & is_rank, 0.0)
        result = product(part, weight, result, WIDEN)
    place = (token.to(tl.int64) * parts * splits + piece) * rank_tiles * RANKS
    tl.store(low + place[:, None] + rank[None, :], result, is_own)


@triton.jit(do_not_specialize=["tokens", "splits"])
def lora_expand(
    out: tl.tensor,
    low: tl.tensor,  # It is what `lora_shrink` wrote.
    token_slots: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    max_rank: tl.int32,
    first_end: tl.int32,  # These three end the parts. A part that is not there ends at `width`.
    second_end: tl.int32,
    width: tl.int32,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """The grid is the tiles, the columns of the widest part, and the parts."""
    part, parts = tl.program_id(2), tl.num_programs(2)
    start = tl.where(part == 0, 0, tl.where(part == 1, first_end, second_end))
    end = tl.where(part == 0, first_end, tl.where(part == 1, second_end, width))
    start += tl.program_id(1) * COLUMNS
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    slots = tl.load(token_slots + token, token < tokens, -1)
    slot = _next_slot(slots, -1)
    if slot == _NO_SLOT or start >= end:
        return
    column, padded_rank = start + tl.arange(0, COLUMNS), tl.cdiv(max_rank, RANKS) * RANKS
    is_column = (column < end)[None, :]
    lows = low + ((token.to(tl.int64) * parts + part) * splits * padded_rank)[:, None]

    result = tl.zeros([TOKENS, COLUMNS], tl.float32)
    while slot != _NO_SLOT:
        own_rank, is_own = tl.load(ranks + slot * parts + part), (slots == slot)[:, None]
        for first_rank in range(0, own_rank, RANKS):
            rank = first_rank + tl.arange(0, RANKS)
            shrunk = tl.zeros([TOKENS, RANKS], tl.float32)
            for split in range(splits):
                shrunk += tl.load(lows + split * padded_rank + rank[None, :], is_own, 0.0)
            weights = b + (slot.to(tl.int64) * max_rank + rank)[:, None] * width + column[None, :]
            weight = tl.load(weights, (rank < own_rank)[:, None] & is_column, 0.0)
            # One adapter's infinity must not reach the rows of another.
            result = tl.where(
                is_own, product(shrunk.to(weight.dtype), weight, result, WIDEN), result
            )
        slot = _next_slot(slots, slot)
    outputs = out + token.to(tl.int64)[:, None] * width + column[None, :]
    is_changed = (slots >= 0)[:, None] & is_column
    total = tl.load(outputs, is_changed, 0.0).to(tl.float32) + result
    tl.store(outputs, total.to(out.dtype.element_ty), is_changed)
