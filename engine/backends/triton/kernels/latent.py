"""Latent attention: attention.py's scheme, with one latent as every head's key and value.

A tile is several whole tokens, or one token's share of the heads if they are too many. Under
sparse attention a tile has one token, whose context is the list of slots that was chosen for it.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import FLOOR, first_tile, product, row_of
from engine.backends.triton.kernels.fp8 import narrow, widen


@triton.jit
def rotate(
    to: tl.tensor,
    source: tl.tensor,
    inside: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """`to` and `source` point at the start of each head, and may be the same."""
    LANES: tl.constexpr = triton.next_power_of_2(HALF)
    pair = tl.arange(0, LANES)[None, :]
    cos = tl.load(angles + pair, pair < HALF, 0.0)
    sin = tl.load(angles + HALF + pair, pair < HALF, 0.0)
    if INTERLEAVED:  # One wide load is split, because loads with a stride would be narrow.
        element = tl.arange(0, 2 * LANES)[None, :]
        both = tl.load(source + element, inside & (element < 2 * HALF), 0.0).to(tl.float32)
        low, high = tl.split(tl.reshape(both, [both.shape[0], LANES, 2]))
    else:
        low = tl.load(source + pair, inside & (pair < HALF), 0.0).to(tl.float32)
        high = tl.load(source + HALF + pair, inside & (pair < HALF), 0.0).to(tl.float32)
    inside &= pair < HALF
    tl.debug_barrier()
    tl.store(to + pair, narrow(low * cos - high * sin, to.dtype.element_ty), inside)
    tl.store(to + HALF + pair, narrow(high * cos + low * sin, to.dtype.element_ty), inside)


@triton.jit
def latent_write(
    rotary_queries: tl.tensor,
    latents: tl.tensor,
    pool: tl.tensor,  # [slots, RANK + ROTARY]
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,  # A program takes so many heads. A token's first also takes its latent.
) -> None:
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    heads = rotary_queries + (token * HEADS + head) * ROTARY
    rotate(heads, heads, head < HEADS, angles, ROTARY // 2, INTERLEAVED)
    if tl.program_id(1) == 0:
        latent = latents + token * (RANK + ROTARY)
        slot = pool + tl.load(slots + token).to(tl.int64) * (RANK + ROTARY)
        column = tl.arange(0, triton.next_power_of_2(RANK))
        x = tl.load(latent + column, column < RANK, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 0) / RANK + epsilon)
        x *= tl.load(norm_weight + column, column < RANK, 0.0).to(tl.float32)
        tl.store(slot + column, narrow(x, pool.dtype.element_ty), column < RANK)
        rotate(
            slot + RANK,
            latent + RANK,
            tl.full([1, 1], 1, tl.int1),
            angles,
            ROTARY // 2,
            INTERLEAVED,
        )


@triton.jit
def load_rows(starts: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(starts[:, None] + column, is_row[:, None] & (column < WIDTH), 0.0)


@triton.jit(do_not_specialize=["rows", "table_width"])
def latent_attention(
    out: tl.tensor,  # [tokens, HEADS, RANK]. It and the next two are as in `paged_attention`.
    partials: tl.tensor,
    statistics: tl.tensor,
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    pool: tl.tensor,  # [slots, RANK + ROTARY]
    query_starts: tl.tensor,
    lengths: tl.tensor,
    block_tables: tl.tensor,
    chosen: tl.tensor,  # [tokens, TOP_K]. Both may be None.
    rows: tl.int32,
    table_width: tl.int32,
    log2_scale: tl.float32,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,  # A tile has so many (token, head) pairs.
    KEYS: tl.constexpr,  # A turn of the loop takes so many positions.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    SHARES: tl.constexpr = triton.cdiv(HEADS, QUERIES)
    GROUP: tl.constexpr = min(HEADS, QUERIES)
    TILE_TOKENS: tl.constexpr = QUERIES // GROUP if TOP_K is None else 1
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // SHARES
    split, splits = tl.program_id(1), tl.num_programs(1)

    row = row_of(tile, query_starts, rows, TILE_TOKENS)
    row_start = tl.load(query_starts + row)
    row_end = tl.load(query_starts + row + 1)
    length = tl.load(lengths + row)
    first_token = row_start + (tile - first_tile(row_start, row, TILE_TOKENS)) * TILE_TOKENS
    if first_token >= row_end:
        return
    end_token = tl.minimum(first_token + TILE_TOKENS, row_end)

    token = first_token + tl.arange(0, QUERIES) // GROUP
    head = tl.program_id(0) % SHARES * GROUP + tl.arange(0, QUERIES) % GROUP
    is_query = (token < end_token) & (head < HEADS)
    position = length - row_end + token
    place = token.to(tl.int64) * HEADS + head
    query = load_rows(queries + place * RANK, is_query, RANK)
    rotary_query = load_rows(rotary_queries + place * ROTARY, is_query, ROTARY)

    context = length - row_end + end_token
    if TOP_K is not None:
        context, position = tl.minimum(context, TOP_K), tl.minimum(position, TOP_K - 1)
    span = tl.cdiv(context, splits * KEYS) * KEYS
    start = split * span
    end = tl.minimum(start + span, context)
    table = block_tables + row.to(tl.int64) * table_width

    top = tl.full([QUERIES], FLOOR, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros(query.shape, tl.float32)
    # Unless its loop asks for it, a load that is widened before two products is not pipelined.
    STAGES: tl.constexpr = (
        4 if pool.dtype.element_ty.primitive_bitwidth == 8 and not WIDEN else None
    )
    for turn in tl.range(tl.cdiv(tl.maximum(end - start, 0), KEYS), num_stages=STAGES):
        seen = start + turn * KEYS + tl.arange(0, KEYS)
        is_cached = seen < end
        if TOP_K is None:
            block = tl.load(table + seen // BLOCK_SIZE, is_cached, 0)
            number = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
        else:
            number = tl.load(chosen + first_token.to(tl.int64) * TOP_K + seen, is_cached, 0)
        slot = pool + number.to(tl.int64) * (RANK + ROTARY)
        latent = widen(load_rows(slot, is_cached, RANK), query.dtype)
        rotary_key = widen(load_rows(slot + RANK, is_cached, ROTARY), query.dtype)

        scores = tl.zeros([QUERIES, KEYS], tl.float32)
        scores = product(rotary_query, tl.trans(rotary_key), scores, WIDEN)
        scores = product(query, tl.trans(latent), scores, WIDEN)
        scores = tl.where(seen[None, :] <= position[:, None], scores * log2_scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        fade = tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = product(weights.to(latent.dtype), latent, mixed * fade[:, None], WIDEN)
        top = new_top

    column = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    inside = is_query[:, None] & (column < RANK)
    if splits == 1:
        result = (mixed / mass[:, None]).to(out.dtype.element_ty)
        tl.store(out + place[:, None] * RANK + column, result, inside)
    else:
        part = place * splits + split
        tl.store(partials + part[:, None] * RANK + column, mixed, inside)
        tl.store(statistics + 2 * part, top, is_query)
        tl.store(statistics + 2 * part + 1, mass, is_query)
