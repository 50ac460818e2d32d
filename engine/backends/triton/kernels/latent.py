"""Latent attention: attention.py's scheme, with one latent as every head's key and value.

A tile is several whole tokens, or one token's share of the heads if they are too many. Under
sparse attention a tile has one token, whose context is the list of slots that was chosen for it.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import attend, product
from engine.backends.triton.kernels.fp8 import narrow, widen
from engine.backends.triton.kernels.segments import (
    count_own_parts,
    empty_result,
    fold,
    load_part,
    segment_bounds,
    store_part,
)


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


@triton.jit(do_not_specialize=["table_width"])
def latent_attention(
    out: tl.tensor,  # [tokens, HEADS, RANK]. It and the next five are as in `paged_attention`.
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    pool: tl.tensor,  # [slots, RANK + ROTARY]
    block_tables: tl.tensor,
    chosen: tl.tensor,  # [tokens, TOP_K]. Both may be None.
    table_width: tl.int32,
    log2_scale: tl.float32,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,  # It and the rest are as in `paged_attention`.
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    SHARES: tl.constexpr = triton.cdiv(HEADS, QUERIES)
    GROUP: tl.constexpr = min(HEADS, QUERIES)
    # Unless its loop asks for it, a load that is widened before two products is not pipelined.
    STAGES: tl.constexpr = (
        4 if pool.dtype.element_ty.primitive_bitwidth == 8 and not WIDEN else None
    )
    own_parts = count_own_parts(counts, SHARES)
    if own_parts == 0:
        return
    for index in tl.range(1 if SEGMENT is None else own_parts, disable_licm=True):
        part = load_part(counts, parts, index, SHARES)
        row, first_token, tokens, first_position, start, end, slot = part
        token = tl.arange(0, QUERIES) // GROUP
        head = tl.program_id(0) % SHARES * GROUP + tl.arange(0, QUERIES) % GROUP
        is_query = (token < tokens) & (head < HEADS)
        place = (first_token + token).to(tl.int64) * HEADS + head
        query = load_rows(queries + place * RANK, is_query, RANK)
        rotary_query = load_rows(rotary_queries + place * ROTARY, is_query, ROTARY)
        table = block_tables + row.to(tl.int64) * table_width

        all_top, all_mass, all_mixed = empty_result(QUERIES, RANK)
        for segment in range(1 if SEGMENT is None else tl.cdiv(end - start, SEGMENT)):
            low, high = segment_bounds(start, end, segment, SEGMENT)
            top, mass, mixed = empty_result(QUERIES, RANK)
            for turn in tl.range(tl.cdiv(high - low, KEYS), num_stages=STAGES):
                first_key = low + turn * KEYS
                seen = first_key + tl.arange(0, KEYS)
                is_cached = seen < high
                if TOP_K is None:
                    block = tl.load(table + seen // BLOCK_SIZE, is_cached, 0)
                    number = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
                else:
                    number = tl.load(chosen + first_token.to(tl.int64) * TOP_K + seen, is_cached, 0)
                cached = pool + number.to(tl.int64) * (RANK + ROTARY)
                latent = widen(load_rows(cached, is_cached, RANK), query.dtype)
                rotary_key = widen(load_rows(cached + RANK, is_cached, ROTARY), query.dtype)

                scores = tl.zeros([QUERIES, KEYS], tl.float32)
                scores = product(rotary_query, tl.trans(rotary_key), scores, WIDEN)
                scores = product(query, tl.trans(latent), scores, WIDEN) * log2_scale
                if first_key + KEYS - 1 > first_position:
                    is_seen = seen[None, :] <= (first_position + token)[:, None]
                    scores = tl.where(is_seen, scores, float("-inf"))
                top, mass, mixed = attend(top, mass, mixed, scores, latent, WIDEN)
            if SEGMENT is not None:
                top, mass, mixed = fold(all_top, all_mass, all_mixed, top, mass, mixed)
            all_top, all_mass, all_mixed = top, mass, mixed

        store_part(
            out, partials, statistics, sinks, first_token, slot, token * HEADS + head, is_query,
            all_top, all_mass, all_mixed, HEADS, RANK,
        )  # fmt: skip
