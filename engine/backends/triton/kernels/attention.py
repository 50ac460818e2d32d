"""Causal attention over a paged cache, for decode and for prefill over a cached prefix.

A program takes the parts that segments.py has listed on the device, with every query head of one
KV head. So the grid depends only on shapes. The phases differ in their tiling alone.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.elementwise import tanh
from engine.backends.triton.kernels.fp8 import widen
from engine.backends.triton.kernels.segments import (
    LOG2_E,
    count_own_parts,
    empty_result,
    fold,
    load_part,
    segment_bounds,
    store_part,
)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, onto: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), onto, input_precision="ieee")
    else:
        result = tl.dot(a, b, onto)
    return result


@triton.jit
def attend(
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one turn's keys to a result. A query whose scores are all -inf keeps its very bits."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = product(weights.to(values.dtype), values, mixed * fade[:, None], WIDEN)
    return new_top, mass * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["table_width"])
def paged_attention(
    out: tl.tensor,  # It and the next three are as in `store_part`.
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    counts: tl.tensor,  # It and the next are from `plan_parts`.
    parts: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    values: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.int32,
    log2_scale: tl.float32,
    WINDOW: tl.constexpr,  # It may be None, and so may the next.
    SOFT_CAP: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # So many query heads share a KV head.
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,  # A tile has so many (token, head) pairs.
    KEYS: tl.constexpr,  # A turn of the loop takes so many positions.
    SEGMENT: tl.constexpr,  # Unless it is None, each segment gets its own result, which is folded.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    HEADS: tl.constexpr = GROUP * KV_HEADS
    kv_head, own_parts = tl.program_id(0) % KV_HEADS, count_own_parts(counts, KV_HEADS)
    if own_parts == 0:
        return
    for index in tl.range(1 if SEGMENT is None else own_parts, disable_licm=True):
        part = load_part(counts, parts, index, KV_HEADS)
        row, first_token, tokens, first_position, start, end, slot = part
        token = tl.arange(0, QUERIES) // GROUP
        head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
        is_query = token < tokens
        depth = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))[None, :]
        query_at = ((first_token + token).to(tl.int64) * QKV_HEADS + head)[:, None] * HEAD_SIZE
        query = tl.load(qkv + query_at + depth, is_query[:, None] & (depth < HEAD_SIZE), 0.0)
        table = block_tables + row.to(tl.int64) * table_width

        all_top, all_mass, all_mixed = empty_result(QUERIES, HEAD_SIZE)
        for segment in range(1 if SEGMENT is None else tl.cdiv(end - start, SEGMENT)):
            low, high = segment_bounds(start, end, segment, SEGMENT)
            if WINDOW is not None:
                low = tl.maximum(low, tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS)
            top, mass, mixed = empty_result(QUERIES, HEAD_SIZE)
            # The loop counts from 0. From `low`, Triton 3.9 loads the cache two bytes at a time.
            for turn in range(tl.cdiv(high - low, KEYS)):
                first_key = low + turn * KEYS
                seen = first_key + tl.arange(0, KEYS)
                is_cached = seen < high  # Other slots may hold NaN, which a weight of 0 would keep.
                has_hidden = first_key + KEYS - 1 > first_position
                if WINDOW is not None:
                    is_cached &= seen > first_position - WINDOW
                    has_hidden |= first_key < first_position + tokens - WINDOW
                block = tl.load(table + seen // BLOCK_SIZE, is_cached, 0)
                number = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
                at = (number * KV_HEADS + kv_head)[:, None] * HEAD_SIZE
                inside = is_cached[:, None] & (depth < HEAD_SIZE)
                key = widen(tl.load(keys + at + depth, inside, 0.0), query.dtype)
                value = widen(tl.load(values + at + depth, inside, 0.0), query.dtype)

                scores = product(query, tl.trans(key), tl.zeros([QUERIES, KEYS], tl.float32), WIDEN)
                scores *= log2_scale
                if SOFT_CAP is not None:
                    scores = SOFT_CAP * LOG2_E * tanh(scores / (SOFT_CAP * LOG2_E))
                if has_hidden:  # Only a turn on the diagonal or at the window's edge needs a mask.
                    behind = (first_position + token)[:, None] - seen[None, :]
                    is_seen = behind >= 0
                    if WINDOW is not None:
                        is_seen &= behind < WINDOW
                    scores = tl.where(is_seen, scores, float("-inf"))
                top, mass, mixed = attend(top, mass, mixed, scores, value, WIDEN)
            if SEGMENT is not None:
                top, mass, mixed = fold(all_top, all_mass, all_mixed, top, mass, mixed)
            all_top, all_mass, all_mixed = top, mass, mixed

        store_part(
            out, partials, statistics, sinks, first_token, slot, token * HEADS + head, is_query,
            all_top, all_mass, all_mixed, HEADS, HEAD_SIZE,
        )  # fmt: skip
