"""The kernels that treat each token alone.

Those that write in place have a barrier before the write: several warps may hold one element, and
one could otherwise load what another has already stored.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.fp8 import narrow


@triton.jit(do_not_specialize=["tokens"])
def feed_tokens(
    token_ids: tl.tensor,
    feed_rows: tl.tensor,
    sampled: tl.tensor,
    tokens: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(feed_rows + token, token < tokens, -1)
    tl.store(token_ids + token, tl.maximum(tl.load(sampled + row, row >= 0, 0), 0), row >= 0)


@triton.jit
def add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,  # It may be None.
    weight: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,  # The block is at least WIDTH.
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    stored = tl.load(residual + at, inside, 0.0)
    if delta is not None:
        added = stored.to(tl.float32) + tl.load(delta + at, inside, 0.0).to(tl.float32)
        stored = added.to(residual.dtype.element_ty)
        tl.debug_barrier()
        tl.store(residual + at, stored, inside)
    x = stored.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * scale
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def gated_activation(
    out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + 2 * token * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, inside, 0.0).to(tl.float32)
    gated = silu(gate) * up
    tl.store(out + token * WIDTH + column, gated.to(out.dtype.element_ty), inside)


@triton.jit
def sigmoid_gate(
    x: tl.tensor, gate: tl.tensor, width: tl.int32, IS_WIDE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = token * width + column, column < width
    logit = tl.load(gate + at, inside, 0.0) if IS_WIDE else tl.load(gate + token)
    gated = tl.load(x + at, inside, 0.0).to(tl.float32) * tl.sigmoid(logit.to(tl.float32))
    tl.debug_barrier()
    tl.store(x + at, gated.to(x.dtype.element_ty), inside)


@triton.jit
def gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    width: tl.int32,
    epsilon: tl.float32,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,  # A program takes so many of one token's runs of SIZE columns.
    GATES_FIRST: tl.constexpr,
) -> None:
    lanes = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    first = (tl.program_id(1) * PARTS + tl.arange(0, PARTS))[:, None] * SIZE
    inside = (first < width) & (lanes < SIZE)
    at = tl.program_id(0).to(tl.int64) * width + first + lanes
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gated = values * silu(tl.load(gate + at, inside, 0.0).to(tl.float32))
    normed = gated if GATES_FIRST else values
    gated *= tl.rsqrt(tl.sum(normed * normed, 1) / SIZE + epsilon)[:, None]
    gated *= tl.load(weight + first + lanes, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(x + at, gated.to(x.dtype.element_ty), inside)


@triton.jit
def rotary_write(
    qkv: tl.tensor,
    keys: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    values: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,  # Both or neither may be None.
    key_norm: tl.tensor,
    query_scales: tl.tensor,  # It may be None.
    epsilon: tl.float32,
    NORMS_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # It is 0 if another layer writes the cache.
    HEAD_SIZE: tl.constexpr,
    ROTARY: tl.constexpr,  # So many of a head's elements are rotated.
    BLOCK: tl.constexpr,  # A program takes so many of one token's query, key and value heads.
) -> None:
    """A rotated head is stored with its pairs at the starts of its two halves."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    PAIRS: tl.constexpr = ROTARY // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    rotates = inside & (head < HEADS + KV_HEADS)
    at = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + pair
    plain_low = tl.load(at, inside, 0.0)
    plain_high = tl.load(at + HALF, inside, 0.0)

    low, high = _spread_pairs(plain_low, plain_high, at, inside, pair, PAIRS, HALF)
    if query_norm is not None or NORMS_VALUES:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_SIZE + epsilon)[:, None]
    if NORMS_VALUES:
        plain_low = (plain_low * shrink).to(qkv.dtype.element_ty)
        plain_high = (plain_high * shrink).to(qkv.dtype.element_ty)
    if query_norm is not None:
        query_low, query_high = _norm_weights(query_norm + pair, rotates, pair, PAIRS, HALF)
        key_low, key_high = _norm_weights(key_norm + pair, rotates, pair, PAIRS, HALF)
        low *= shrink * tl.where(head < HEADS, query_low, key_low)
        high *= shrink * tl.where(head < HEADS, query_high, key_high)
    position = tl.load(positions + token).to(tl.int64)
    if query_scales is not None:
        factor = tl.where(head < HEADS, tl.load(query_scales + position), 1.0)
        low, high = low * factor, high * factor
    if PAIRS > 0:
        cos = tl.load(cos_sin + position * ROTARY + pair, pair < PAIRS, 1.0)
        sin = tl.load(cos_sin + position * ROTARY + PAIRS + pair, pair < PAIRS, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    turned_low, turned_high = low.to(qkv.dtype.element_ty), high.to(qkv.dtype.element_ty)
    tl.debug_barrier()
    tl.store(at, turned_low, rotates)
    tl.store(at + HALF, turned_high, rotates)

    slot = tl.load(slots + token).to(tl.int64)
    CACHED: tl.constexpr = keys.dtype.element_ty
    key_at = keys + (slot * KV_HEADS + head - HEADS) * HEAD_SIZE + pair
    is_key = rotates & (head >= HEADS)
    tl.store(key_at, narrow(turned_low, CACHED), is_key)
    tl.store(key_at + HALF, narrow(turned_high, CACHED), is_key)
    value_at = values + (slot * KV_HEADS + head - HEADS - KV_HEADS) * HEAD_SIZE + pair
    is_value = inside & (head >= HEADS + KV_HEADS)
    tl.store(value_at, narrow(plain_low, CACHED), is_value)
    tl.store(value_at + HALF, narrow(plain_high, CACHED), is_value)


@triton.jit
def _spread_pairs(
    first: tl.tensor,
    second: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    pair: tl.tensor,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Turns the two halves of a head at `at` into halves that start with its rotary pairs.

    It loads a shifted half and selects, because a gather would load two bytes at a time.
    """
    low = first.to(tl.float32)
    high = second.to(tl.float32)
    if PAIRS < HALF:
        shifted = tl.load(at + PAIRS, inside, 0.0).to(tl.float32)
        low = tl.where(pair < PAIRS, low, shifted)
        high = tl.where(pair < PAIRS, shifted, high)
    return low, high


@triton.jit
def _norm_weights(
    at: tl.tensor, inside: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Each head loads the weights for itself. A single row would load two bytes a thread."""
    first = tl.load(at, inside, 0.0)
    return _spread_pairs(first, tl.load(at + HALF, inside, 0.0), at, inside, pair, PAIRS, HALF)
