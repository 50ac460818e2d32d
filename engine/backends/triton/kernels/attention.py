"""Causal attention over a paged cache, for decode and for prefill over a cached prefix.

A program takes one tile of one row's new tokens, with every query head of one KV head, over one
split of that row's context. It finds all three in the device's metadata, so the grid depends only
on the counts of rows and tokens. The phases differ in their tiling alone: see `tiling.py`.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.elementwise import tanh
from engine.backends.triton.kernels.fp8 import widen

# The running maximum starts here rather than at -inf, which would give NaN when a split is empty.
FLOOR = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
_ROW_SCAN = tl.constexpr(128)


@triton.jit
def first_tile(query_start: tl.tensor, row: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """Each row has one tile for its first token, and more for the rest, without a prefix sum."""
    return row + (query_start - row) // TILE_TOKENS


@triton.jit
def row_of(
    tile: tl.tensor, query_starts: tl.tensor, rows: tl.tensor, TILE_TOKENS: tl.constexpr
) -> tl.tensor:
    begun = tl.zeros([_ROW_SCAN], tl.int32)
    for first in range(0, rows, _ROW_SCAN):
        row = first + tl.arange(0, _ROW_SCAN)
        start = tl.load(query_starts + row, row < rows, 0)
        begun += ((row < rows) & (first_tile(start, row, TILE_TOKENS) <= tile)).to(tl.int32)
    return tl.sum(begun, 0) - 1


@triton.jit
def product(a: tl.tensor, b: tl.tensor, onto: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), onto, input_precision="ieee")
    else:
        result = tl.dot(a, b, onto)
    return result


@triton.jit(do_not_specialize=["rows", "table_width"])
def paged_attention(
    out: tl.tensor,  # [tokens, heads, HEAD_SIZE]. Written if there is one split.
    partials: tl.tensor,  # [tokens, heads, splits, HEAD_SIZE], not normalised. Written otherwise...
    statistics: tl.tensor,  # ...with [tokens, heads, splits, 2]: the largest score and the mass.
    qkv: tl.tensor,
    keys: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    values: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,  # [heads]. It may be None.
    rows: tl.int32,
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
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    TILE_TOKENS: tl.constexpr = QUERIES // GROUP
    # The last tile goes first: a prompt's later tiles take longest, and should not run alone.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    row = row_of(tile, query_starts, rows, TILE_TOKENS)
    row_start = tl.load(query_starts + row)
    row_end = tl.load(query_starts + row + 1)
    length = tl.load(lengths + row)
    first_token = row_start + (tile - first_tile(row_start, row, TILE_TOKENS)) * TILE_TOKENS
    if first_token >= row_end:
        return
    end_token = tl.minimum(first_token + TILE_TOKENS, row_end)

    token = first_token + tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    is_query = token < end_token
    position = length - row_end + token
    depth = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))
    is_deep = (depth < HEAD_SIZE)[None, :]
    query_at = (token.to(tl.int64) * QKV_HEADS + head) * HEAD_SIZE
    query = tl.load(qkv + query_at[:, None] + depth[None, :], is_query[:, None] & is_deep, 0.0)

    context = length - row_end + end_token
    hidden = 0  # Earlier slots may hold NaN, as later ones may.
    if WINDOW is not None:
        hidden = tl.maximum(length - row_end + first_token + 1 - WINDOW, 0)
    span = tl.cdiv(context - hidden, splits * KEYS) * KEYS
    start = hidden + split * span
    end = tl.minimum(start + span, context)
    table = block_tables + row.to(tl.int64) * table_width

    top = tl.full([QUERIES], FLOOR, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        has_sink = is_query & (tl.full([QUERIES], 0, tl.int32) == split)
        top = tl.where(has_sink, tl.load(sinks + head, is_query, 0.0) * _LOG2_E, top)
        mass = tl.where(has_sink, 1.0, mass)
    mixed = tl.zeros(query.shape, tl.float32)
    # The loop counts from 0. From `start`, Triton 3.9 loads the cache two bytes at a time.
    for turn in range(tl.cdiv(tl.maximum(end - start, 0), KEYS)):
        seen = start + turn * KEYS + tl.arange(0, KEYS)
        is_cached = seen < end  # Later slots may hold NaN, which no weight of 0 would cancel.
        block = tl.load(table + seen // BLOCK_SIZE, is_cached, 0)
        slot = block.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
        at = (slot * KV_HEADS + kv_head)[:, None] * HEAD_SIZE
        inside = is_cached[:, None] & is_deep
        key = widen(tl.load(keys + at + depth[None, :], inside, 0.0), query.dtype)
        value = widen(tl.load(values + at + depth[None, :], inside, 0.0), query.dtype)

        scores = product(query, tl.trans(key), tl.zeros([QUERIES, KEYS], tl.float32), WIDEN)
        scores *= log2_scale
        if SOFT_CAP is not None:
            scores = SOFT_CAP * _LOG2_E * tanh(scores / (SOFT_CAP * _LOG2_E))
        is_seen = seen[None, :] <= position[:, None]
        if WINDOW is not None:
            is_seen &= seen[None, :] > position[:, None] - WINDOW
        scores = tl.where(is_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        fade = tl.exp2(top - new_top)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = product(weights.to(value.dtype), value, mixed * fade[:, None], WIDEN)
        top = new_top

    place = token.to(tl.int64) * (GROUP * KV_HEADS) + head
    is_result = is_query[:, None] & is_deep
    if splits == 1:
        result = (mixed / mass[:, None]).to(out.dtype.element_ty)
        tl.store(out + place[:, None] * HEAD_SIZE + depth[None, :], result, is_result)
    else:
        part = place * splits + split
        tl.store(partials + part[:, None] * HEAD_SIZE + depth[None, :], mixed, is_result)
        tl.store(statistics + 2 * part, top, is_query)
        tl.store(statistics + 2 * part + 1, mass, is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    splits: tl.int32,
    HEAD_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Each program merges the splits of one token and head."""
    place = tl.program_id(0).to(tl.int64)
    depth = tl.arange(0, triton.next_power_of_2(HEAD_SIZE))
    is_split = tl.arange(0, MAX_SPLITS) < splits
    part = place * splits + tl.arange(0, MAX_SPLITS)
    top = tl.load(statistics + 2 * part, is_split, FLOOR)
    mass = tl.load(statistics + 2 * part + 1, is_split, 0.0)
    inside = is_split[:, None] & (depth < HEAD_SIZE)[None, :]
    mixed = tl.load(partials + part[:, None] * HEAD_SIZE + depth[None, :], inside, 0.0)
    weight = tl.exp2(top - tl.max(top, 0))
    result = tl.sum(mixed * weight[:, None], 0) / tl.sum(mass * weight, 0)
    tl.store(out + place * HEAD_SIZE + depth, result.to(out.dtype.element_ty), depth < HEAD_SIZE)
