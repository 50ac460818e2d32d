"""A mixture of experts: choosing them, and running each on the tokens that chose it.

A pair is a token and one of its choices, numbered token * chosen + choice. grouping.py sorts the
pairs by expert and cuts them into tiles of one expert each. The number of tiles is a bound that
holds for any choice, so some are empty, and an expert that nobody chose is never read.

Widths are arguments rather than constants, so that models share these kernels' machine code.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import product
from engine.backends.triton.kernels.rowwise import silu

# A NaN, and an expert whose group is out, rank below any real score. Chosen experts get -inf.
_WORST = tl.constexpr(-1e38)
_EXCLUDED = tl.constexpr(-2e38)
_NOBODY = tl.constexpr(1 << 30)


@triton.jit
def _first_best(ranks: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(ranks == tl.max(ranks), ids, _NOBODY))


@triton.jit
def _in_best_groups(ranks: tl.tensor, expert: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    best = tl.max(ranks, 1)[:, None]
    leader = tl.min(tl.where(ranks == best, expert, _NOBODY), 1)[:, None]
    sums = best + tl.max(tl.where(expert == leader, float("-inf"), ranks), 1)[:, None]
    for _ in range(KEPT):
        sums = tl.where(leader == _first_best(sums, leader), float("-inf"), sums)
    return sums == float("-inf")


@triton.jit
def route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,  # It may be None.
    scale: tl.float32,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NORMALISES: tl.constexpr,
) -> None:
    """Each program chooses one token's experts."""
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    member = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    inside = (group < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(inside, group * GROUP_SIZE + member, _NOBODY)
    at = group * GROUP_SIZE + member
    logit = tl.load(logits + token * (GROUPS * GROUP_SIZE) + at, inside, float("-inf"))
    if bias is None:
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
        ranks = scores
    else:
        scores = tl.sigmoid(logit)
        ranks = scores + tl.load(bias + at, inside, 0.0)
    ranks = tl.where(inside, tl.where(ranks > _WORST, ranks, _WORST), float("-inf"))
    if KEPT_GROUPS < GROUPS:
        ranks = tl.where(_in_best_groups(ranks, expert, KEPT_GROUPS) | ~inside, ranks, _EXCLUDED)

    places = tl.full(ranks.shape, -1, tl.int32)
    for place in range(CHOSEN):
        wins = expert == _first_best(ranks, expert)
        places = tl.where(wins, place, places)
        ranks = tl.where(wins, float("-inf"), ranks)
    if NORMALISES:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + 1e-20
    tl.store(ids + token * CHOSEN + places, expert, places >= 0)
    tl.store(weights + token * CHOSEN + places, scores * scale, places >= 0)


@triton.jit(do_not_specialize=["chosen"])
def expert_linear(
    out: tl.tensor,  # [pairs, width]
    x: tl.tensor,  # [pairs / chosen, depth]
    stack: tl.tensor,  # [experts, width, depth], or twice as wide if GATED.
    order: tl.tensor,
    tiles: tl.tensor,
    chosen: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    GATED: tl.constexpr,  # If so, out = silu(first half) * second half.
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # A turn of the loop takes this much of the depth.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    """A tile's programs are neighbours, as are an expert's tiles: they share what L2 holds."""
    tile = tiles + 3 * (tl.program_id(0) // tl.cdiv(width, COLUMNS))
    start, end = tl.load(tile + 1), tl.load(tile + 2)
    if start == end:
        return
    is_pair = start + tl.arange(0, PAIRS) < end
    pair = tl.load(order + start + tl.arange(0, PAIRS), is_pair, 0)
    column = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = (column < width)[None, :]
    lanes = tl.arange(0, DEPTH)
    inputs = x + (pair // chosen).to(tl.int64)[:, None] * depth + lanes[None, :]
    matrix = stack + tl.load(tile).to(tl.int64) * (2 if GATED else 1) * width * depth
    at = column[None, :] * depth + lanes[:, None]

    result = tl.zeros([PAIRS, COLUMNS], tl.float32)
    up = tl.zeros([PAIRS, COLUMNS], tl.float32)
    for first in range(0, depth, DEPTH):
        is_deep = first + lanes < depth
        part = tl.load(inputs + first, is_pair[:, None] & is_deep[None, :], 0.0)
        is_weight = is_deep[:, None] & is_column
        result = product(part, tl.load(matrix + first + at, is_weight, 0.0), result, WIDEN)
        if GATED:
            weight = tl.load(matrix + width * depth + first + at, is_weight, 0.0)
            up = product(part, weight, up, WIDEN)
    if GATED:
        result = silu(result) * up
    outputs = out + pair.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(outputs, result.to(out.dtype.element_ty), is_pair[:, None] & is_column)


@triton.jit(do_not_specialize=["chosen", "adds"])
def sum_experts(
    out: tl.tensor,
    outputs: tl.tensor,  # [tokens, chosen, width]
    weights: tl.tensor,
    ids: tl.tensor,  # It may be None if the next two are.
    bias: tl.tensor,  # [experts, width]. It may be None, and so may the next.
    scales: tl.tensor,  # [experts]
    chosen: tl.int32,
    width: tl.int32,
    adds: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = tl.zeros([BLOCK], tl.float32)
    if adds != 0:
        total += tl.load(out + token * width + column, inside, 0.0).to(tl.float32)
    for choice in range(chosen):
        pair = token * chosen + choice
        output = tl.load(outputs + pair * width + column, inside, 0.0).to(tl.float32)
        weight = tl.load(weights + pair)
        if bias is not None:
            output += tl.load(bias + tl.load(ids + pair) * width + column, inside, 0.0)
        if scales is not None:
            weight *= tl.load(scales + tl.load(ids + pair))
        total += weight * output
    tl.debug_barrier()
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), inside)
