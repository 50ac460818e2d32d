"""The indexer of sparse attention: it caches a key for each token, scores the keys, and chooses.

Scores are kept as integers that are ordered as the floats are, so the best are found a byte at a
time, without a sort. latent.py attends to the chosen tokens.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import product
from engine.backends.triton.kernels.fp8 import narrow, widen
from engine.backends.triton.kernels.latent import load_rows, rotate

_ROW_SCAN = tl.constexpr(128)
_SEGMENT = tl.constexpr(128)  # Programs divide a context only at the multiples of this position.


@triton.jit
def index_write(
    queries: tl.tensor,  # [tokens, HEADS, SIZE]
    keys: tl.tensor,
    pool: tl.tensor,  # [slots, SIZE]
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,  # A program takes so many heads. A token's first also takes its key.
) -> None:
    HALF: tl.constexpr = ROTARY // 2
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    heads = queries + (token * HEADS + head) * SIZE
    rotate(heads, heads, head < HEADS, angles, HALF, INTERLEAVED)
    if tl.program_id(1) == 0:
        column = tl.arange(0, triton.next_power_of_2(SIZE))
        inside = column < SIZE
        x = tl.load(keys + token * SIZE + column, inside, 0.0).to(tl.float32)
        x = tl.where(inside, x - tl.sum(x, 0) / SIZE, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 0) / SIZE + epsilon)
        x *= tl.load(norm_weight + column, inside, 0.0).to(tl.float32)
        x += tl.load(norm_bias + column, inside, 0.0).to(tl.float32)

        pair = column % HALF
        low = tl.gather(x, 2 * pair if INTERLEAVED else pair, 0)
        high = tl.gather(x, 2 * pair + 1 if INTERLEAVED else HALF + pair, 0)
        cos, sin = tl.load(angles + pair), tl.load(angles + HALF + pair)
        rotated = tl.where(column < HALF, low * cos - high * sin, high * cos + low * sin)
        key = narrow(tl.where(column < ROTARY, rotated, x), pool.dtype.element_ty)
        tl.store(pool + tl.load(slots + token).to(tl.int64) * SIZE + column, key, inside)


@triton.jit
def _row_of(token: tl.tensor, query_starts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    begun = tl.zeros([_ROW_SCAN], tl.int32)
    for first in range(0, rows, _ROW_SCAN):
        row = first + tl.arange(0, _ROW_SCAN)
        begun += ((row < rows) & (tl.load(query_starts + row, row < rows, 0) <= token)).to(tl.int32)
    return tl.sum(begun, 0) - 1


@triton.jit
def _slots(
    table: tl.tensor, seen: tl.tensor, is_wanted: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(table + seen // BLOCK_SIZE, is_wanted, 0) * BLOCK_SIZE + seen % BLOCK_SIZE


@triton.jit(do_not_specialize=["first_token", "rows", "table_width"])
def score_keys(
    scores: tl.tensor,  # [the grid's tokens, pitch]
    queries: tl.tensor,
    weights: tl.tensor,  # [tokens, HEADS]
    pool: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    first_token: tl.int32,
    rows: tl.int32,
    table_width: tl.int32,
    pitch: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,  # A turn of the loop takes so many positions.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    """A program takes one token, with all of its heads, over one split of its context."""
    LANES: tl.constexpr = max(16, triton.next_power_of_2(HEADS))
    token = first_token + tl.program_id(0)
    context = tl.load(positions + token) + 1
    span = tl.cdiv(context, tl.num_programs(1) * _SEGMENT) * _SEGMENT
    start = tl.program_id(1) * span
    end = tl.minimum(start + span, context)
    if (context <= TOP_K) | (start >= end):
        return
    table = block_tables + _row_of(token, query_starts, rows).to(tl.int64) * table_width
    own = scores + tl.program_id(0).to(tl.int64) * pitch

    head = tl.arange(0, LANES)
    place = token.to(tl.int64) * HEADS + head
    query = tl.trans(load_rows(queries + place * SIZE, head < HEADS, SIZE))
    weight = tl.load(weights + place, head < HEADS, 0.0)
    for turn in range(tl.cdiv(end - start, KEYS)):
        seen = start + turn * KEYS + tl.arange(0, KEYS)
        is_cached = seen < end
        slot = _slots(table, seen, is_cached, BLOCK_SIZE).to(tl.int64)
        key = widen(load_rows(pool + slot * SIZE, is_cached, SIZE), query.dtype)
        by_head = product(key, query, tl.zeros([KEYS, LANES], tl.float32), WIDEN)
        score = tl.sum(tl.maximum(by_head, 0.0) * weight[None, :], 1)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with 0.
        tl.store(own + seen, bits ^ (bits >> 31 & 0x7FFFFFFF), is_cached)


@triton.jit
def _least_kept(
    scores: tl.tensor, context: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the least score that is kept, and how many of the scores that equal it are."""
    least, wanted = tl.full([], 0, tl.int32), tl.full([], TOP_K, tl.int32)
    for byte in tl.static_range(4):
        # The first byte has the sign, so it counts from -128.
        base = least * 256 if byte else least - 128
        counts = tl.zeros([256], tl.int32)
        for turn in range(tl.cdiv(context, LANES)):
            seen = turn * LANES + tl.arange(0, LANES)
            leading = tl.load(scores + seen, seen < context, 0) >> (24 - 8 * byte)
            is_candidate = (seen < context) & (leading >= base) & (leading <= base + 255)
            counts += tl.histogram((leading - base) & 255, 256, is_candidate)
        is_enough = tl.cumsum(counts, 0, reverse=True) >= wanted
        digit = tl.sum(is_enough.to(tl.int32), 0) - 1
        wanted -= tl.sum(tl.where(tl.arange(0, 256) > digit, counts, 0), 0)
        least = base + digit
    return least, wanted


@triton.jit(do_not_specialize=["first_token", "rows", "table_width"])
def keep_best(
    scores: tl.tensor,
    chosen: tl.tensor,  # [tokens, TOP_K]
    query_starts: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    first_token: tl.int32,
    rows: tl.int32,
    table_width: tl.int32,
    pitch: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program lists one token's chosen slots."""
    token = first_token + tl.program_id(0)
    context = tl.load(positions + token) + 1
    table = block_tables + _row_of(token, query_starts, rows).to(tl.int64) * table_width
    own = scores + tl.program_id(0).to(tl.int64) * pitch
    listed = chosen + token.to(tl.int64) * TOP_K

    # A short context has no scores. All of its tokens then tie at 0, and all are kept.
    scored = tl.where(context > TOP_K, context, 0)
    least, wanted_ties = tl.full([], 0, tl.int32), tl.full([], TOP_K, tl.int32)
    if context > TOP_K:
        least, wanted_ties = _least_kept(own, context, TOP_K, LANES)
    above, ties = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for turn in range(tl.cdiv(context, LANES)):
        seen = turn * LANES + tl.arange(0, LANES)
        score = tl.load(own + seen, seen < scored, 0)
        is_above = ((seen < context) & (score > least)).to(tl.int32)
        is_tie = ((seen < context) & (score == least)).to(tl.int32)
        ties_so_far = ties + tl.cumsum(is_tie, 0)
        is_kept = (is_above == 1) | ((is_tie == 1) & (ties_so_far <= wanted_ties))
        place = above + tl.cumsum(is_above, 0) + tl.minimum(ties_so_far, wanted_ties) - 1
        tl.store(listed + place, _slots(table, seen, is_kept, BLOCK_SIZE), is_kept)
        above += tl.sum(is_above, 0)
        ties += tl.sum(is_tie, 0)
