"""Sorts a step's (token, expert) pairs by expert, and cuts them into tiles of one expert each.

A small step takes one launch, `group_pairs`, whose work is the pairs times the experts. A large one
takes a counting sort, `count_pairs` and then `sort_pairs`, which reads each pair twice.
"""

import triton
import triton.language as tl

_NOBODY = tl.constexpr(1 << 30)
_AT_ONCE = tl.constexpr(16)  # `sort_pairs` takes so many blocks' counts, or tiles, at a time.


@triton.jit
def _tiles_before(expert: tl.tensor, pairs_before: tl.tensor, tile_pairs: tl.tensor) -> tl.tensor:
    """Skips the lower experts' full tiles and a partial one each, without a prefix sum."""
    return tl.minimum(expert, pairs_before) + pairs_before // tile_pairs


@triton.jit(do_not_specialize=["pairs", "tile_pairs"])
def group_pairs(
    order: tl.tensor,  # [pairs], by expert.
    tiles: tl.tensor,  # [tiles, 3]: an expert, where the tile starts in `order`, and where it ends.
    ids: tl.tensor,
    pairs: tl.int32,
    tile_pairs: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Each program serves one expert and reads all the ids, so none waits for another."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.int32)
    for first in range(0, pairs, BLOCK):
        is_lower = tl.load(ids + first + lanes, first + lanes < pairs, _NOBODY) < expert
        lower += is_lower.to(tl.int32)
    start = tl.sum(lower, 0)
    end = start
    for first in range(0, pairs, BLOCK):
        is_mine = tl.load(ids + first + lanes, first + lanes < pairs, _NOBODY) == expert
        tl.store(order + end + tl.cumsum(is_mine.to(tl.int32), 0) - 1, first + lanes, is_mine)
        end += tl.sum(is_mine.to(tl.int32), 0)
    for tile in range(
        _tiles_before(expert, start, tile_pairs), _tiles_before(expert + 1, end, tile_pairs)
    ):
        tl.store(tiles + 3 * tile, expert)
        tl.store(tiles + 3 * tile + 1, start)
        start = tl.minimum(start + tile_pairs, end)
        tl.store(tiles + 3 * tile + 2, start)


@triton.jit
def _block_of_ids(ids: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A pair without an expert has a negative id, and so has each lane past the last pair."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return tl.load(ids + pair, pair < pairs, -1)


@triton.jit(do_not_specialize=["pairs"])
def count_pairs(
    counts: tl.tensor,  # [blocks, BINS]: how many of a block's pairs each expert has.
    ids: tl.tensor,
    pairs: tl.int32,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = _block_of_ids(ids, pairs, BLOCK)
    found = tl.histogram(tl.maximum(expert, 0), BINS, expert >= 0)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@triton.jit(do_not_specialize=["pairs", "tile_pairs", "tile_count"])
def sort_pairs(
    order: tl.tensor,  # It and `tiles` are as in `group_pairs`.
    tiles: tl.tensor,
    ids: tl.tensor,
    pairs: tl.int32,
    tile_pairs: tl.int32,
    counts: tl.tensor,
    tile_count: tl.int32,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program puts one block's pairs in their places, and writes its share of the tiles."""
    block, blocks = tl.program_id(0), tl.num_programs(0)
    bins, lanes = tl.arange(0, BINS), tl.arange(0, BLOCK)
    totals, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, blocks, _AT_ONCE):
        other = (first + tl.arange(0, _AT_ONCE))[:, None]
        found = tl.load(counts + other * BINS + bins[None, :], other < blocks, 0)
        totals += tl.sum(found, 0)
        earlier += tl.sum(tl.where(other < block, found, 0), 0)
    own, ends = tl.load(counts + block * BINS + bins), tl.cumsum(totals, 0)

    expert = _block_of_ids(ids, pairs, BLOCK)
    keys = tl.sort(tl.where(expert >= 0, expert, BINS) * BLOCK + lanes)
    # An expert's pairs are neighbours in the sorted block, so one shift takes them all to `order`.
    shifts = (ends - totals + earlier) - (tl.cumsum(own, 0) - own)
    place = lanes + tl.gather(shifts, tl.minimum(keys // BLOCK, BINS - 1), 0)
    tl.store(order + place, block * BLOCK + keys % BLOCK, keys < BINS * BLOCK)

    own_tiles = tl.cdiv(totals, tile_pairs)
    first_tiles = tl.cumsum(own_tiles, 0) - own_tiles
    for first in range(block * _AT_ONCE, tile_count, blocks * _AT_ONCE):
        tile = first + tl.arange(0, _AT_ONCE)
        nth = tile[:, None] - first_tiles[None, :]
        is_owner = (nth >= 0) & (nth < own_tiles[None, :])  # A tile without an owner is empty.
        start = tl.sum(tl.where(is_owner, (ends - totals)[None, :] + nth * tile_pairs, 0), 1)
        end = tl.minimum(start + tile_pairs, tl.sum(tl.where(is_owner, ends[None, :], 0), 1))
        owner = tl.sum(tl.where(is_owner, bins[None, :], 0), 1)
        tl.store(tiles + 3 * tile, owner, tile < tile_count)
        tl.store(tiles + 3 * tile + 1, start, tile < tile_count)
        tl.store(tiles + 3 * tile + 2, end, tile < tile_count)
