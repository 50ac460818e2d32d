"""Seeded sampling without a sort, a program for each row. Sampler.sample states the rule.

A token's gap is how far its log-probability lies below the likeliest token's. Top-k and top-p each
come down to a limit on the gap, which a bisection finds. Bisecting a whole vocabulary would read it
31 times. But each lane's best token gives a rough limit, within which few tokens are left.
"""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(3.4028234663852886e38)
_LARGEST_BITS = tl.constexpr(0x7F7FFFFF)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(ids: tl.tensor, key: tl.tensor) -> tl.tensor:
    first = tl.load(key).to(tl.uint32, bitcast=True)
    second = tl.load(key + 1).to(tl.uint32, bitcast=True)
    random = _scramble(_scramble(ids.to(tl.uint32, bitcast=True) ^ first) + second)
    return -tl.log(-tl.log(((random >> 9).to(tl.float32) + 0.5) * 2**-23))


@triton.jit
def _first_best(best: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best, 0), ids, 0x7FFFFFFF), 0)


@triton.jit
def _gaps(
    logits: tl.tensor, ids: tl.tensor, top: tl.tensor, coldness: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    return (top - tl.load(logits + ids, ids < VOCAB, float("-inf"))) * coldness


@triton.jit
def _weigh(
    gaps: tl.tensor, count: tl.tensor, limit: tl.tensor, by_mass: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Returns the number of the listed tokens that are within the limit, or their mass."""
    total = tl.zeros([LANES], tl.float32)
    for first in range(0, count, LANES):
        at = first + tl.arange(0, LANES)
        gap = tl.load(gaps + at, at < count, float("inf"))
        total += tl.where(gap <= limit, tl.where(by_mass, tl.exp(-gap), 1.0), 0.0)
    return tl.sum(total, 0)


@triton.jit
def _limit(
    gaps: tl.tensor, count: tl.tensor, wanted: tl.tensor, by_mass: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Returns the least limit within which the tokens weigh `wanted`, or the largest float."""
    low = tl.full([], 0, tl.int32)  # Floats that are not negative are ordered as their bits are.
    high = tl.full([], _LARGEST_BITS, tl.int32)
    for _ in range(31):
        middle = low + (high - low) // 2
        enough = _weigh(gaps, count, middle.to(tl.float32, bitcast=True), by_mass, LANES) >= wanted
        high = tl.where(enough, middle, high)
        low = tl.where(enough, low, tl.minimum(middle + 1, high))
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _likeliest_limit(
    logits: tl.tensor,
    listed: tl.tensor,
    lane_best: tl.tensor,
    coldness: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Threads share `listed` through memory, so a barrier parts its writers from its readers."""
    lanes = tl.arange(0, LANES)
    top = tl.max(lane_best, 0)
    tl.store(listed + lanes, (top - lane_best) * coldness)
    by_mass = top_k == 0
    wanted = top_k.to(tl.float32)
    if by_mass:
        masses = tl.zeros([LANES], tl.float32)
        for first in range(0, VOCAB, LANES):
            masses += tl.exp(-_gaps(logits, first + lanes, top, coldness, VOCAB))
        wanted = top_p * tl.sum(masses, 0)
    tl.debug_barrier()
    rough = _limit(listed, tl.full([], LANES, tl.int32), wanted, by_mass, LANES)
    tl.debug_barrier()

    count = tl.full([], 0, tl.int32)
    for first in range(0, VOCAB, LANES):
        gap = _gaps(logits, first + lanes, top, coldness, VOCAB)
        kept = (gap <= rough).to(tl.int32)
        tl.store(listed + count + tl.cumsum(kept, 0) - 1, gap, gap <= rough)
        count += tl.sum(kept, 0)
    tl.debug_barrier()
    limit = tl.minimum(rough, _limit(listed, count, wanted, by_mass, LANES))
    if (top_k > 0) & (top_p < 1):
        wanted = top_p * _weigh(listed, count, limit, top_k > 0, LANES)
        limit = tl.minimum(limit, _limit(listed, count, wanted, top_k > 0, LANES))
    return limit


@triton.jit
def sample(
    out: tl.tensor,
    all_logits: tl.tensor,  # [rows, VOCAB]
    scratch: tl.tensor,  # [rows, VOCAB + LANES]
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,
    skips: tl.tensor,  # It may be None.
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if skips is not None:  # noqa: SIM102 (Triton settles this test as it compiles.)
        if tl.load(skips + row) != 0:
            return
    logits = all_logits + row * VOCAB
    lanes = tl.arange(0, LANES)
    best = tl.full([LANES], float("-inf"), tl.float32)
    best_ids = lanes
    for first in range(0, VOCAB, LANES):
        score = tl.load(logits + first + lanes, first + lanes < VOCAB, float("-inf"))
        score = tl.where(score == score, score, float("inf"))  # NaN and infinity fail alike.
        best_ids = tl.where(score > best, first + lanes, best_ids)
        best = tl.maximum(best, score)
    top = tl.max(best, 0)
    winner = tl.where(tl.abs(top) <= _LARGEST, _first_best(best, best_ids), -1)

    temperature = tl.load(temperatures + row)
    if (winner >= 0) & (temperature > 0):
        coldness = 1 / tl.minimum(tl.maximum(temperature, 1e-30), 1e30)
        top_k = tl.load(top_ks + row)
        top_k = tl.where((top_k > 0) & (top_k < VOCAB), top_k, 0)
        top_p = tl.load(top_ps + row)
        limit = tl.full([], _LARGEST, tl.float32)
        if (top_k > 0) | (top_p < 1):
            listed = scratch + row * (VOCAB + LANES)
            limit = _likeliest_limit(logits, listed, best, coldness, top_k, top_p, VOCAB, LANES)
        drawn = tl.full([LANES], float("-inf"), tl.float32)
        drawn_ids = lanes
        for first in range(0, VOCAB, LANES):
            gap = _gaps(logits, first + lanes, top, coldness, VOCAB)
            noisy = _gumbel_noise(first + lanes, noise_keys + 2 * row) - gap
            noisy = tl.where(gap <= limit, noisy, float("-inf"))
            drawn_ids = tl.where(noisy > drawn, first + lanes, drawn_ids)
            drawn = tl.maximum(drawn, noisy)
        winner = _first_best(drawn, drawn_ids)
    tl.store(out + row, winner)
