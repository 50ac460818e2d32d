"""Divides attention's contexts among programs, and puts the programs' results together.

A tile is some new tokens of one row. Its context is cut into segments of a fixed size, at absolute
positions. A part is one or more of a tile's segments, and one program attends to it. A tile with a
single part writes its output. The others write partial results, which `merge_parts` folds.

A result in the making is three float32 tensors: each query's largest score (`top`), the sum of its
weights (`mass`), and its weighted sum of values (`mixed`). Scores are in units of log2.
"""

import triton
import triton.language as tl

# The running maximum starts here rather than at -inf, which would give NaN when no key is seen.
FLOOR = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
# An entry of the list of parts has this many words, and one of the list of merges that many.
PART_WORDS, MERGE_WORDS = tl.constexpr(8), tl.constexpr(4)
_LEVELS = tl.constexpr(16)
_ALL_SEGMENTS = tl.constexpr(1 << 24)


@triton.jit
def _first_tile(query_start: tl.tensor, row: tl.tensor, tile_tokens: tl.tensor) -> tl.tensor:
    """Each row has one tile for its first token, and more for the rest, without a prefix sum."""
    return row + (query_start - row) // tile_tokens


@triton.jit
def _find_tiles(
    tile: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    tile_tokens: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each tile's row, first token, count of tokens and first position. Some have none."""
    row, left = tl.zeros(tile.shape, tl.int32) + first_row, rows
    while left > 1:
        middle = row + left // 2
        begins = _first_tile(tl.load(query_starts + middle), middle, tile_tokens)
        row = tl.where(begins <= tile, middle, row)
        left -= left // 2
    row_start, row_end = tl.load(query_starts + row), tl.load(query_starts + row + 1)
    token = row_start + (tile - _first_tile(row_start, row, tile_tokens)) * tile_tokens
    tokens = tl.maximum(tl.minimum(row_end - token, tile_tokens), 0)
    return row, token, tokens, tl.load(lengths + row) - row_end + token


@triton.jit
def _find_segments(
    position: tl.tensor, tokens: tl.tensor, window: tl.tensor, segment: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first segment that a tile attends to, and how many it attends to."""
    first = tl.maximum(position + 1 - window, 0) // segment
    return first, tl.where(tokens > 0, tl.cdiv(position + tokens, segment) - first, 0)


@triton.jit
def _later_parts(segments: tl.tensor, run: tl.tensor, FOLDS: tl.constexpr) -> tl.tensor:
    rest = tl.maximum(segments - run, 0)
    return rest if FOLDS else tl.cdiv(rest, run)


@triton.jit(
    do_not_specialize=[
        "first_row",
        "rows",
        "tiles",
        "tile_tokens",
        "window",
        "most_keys",
        "segment",
        "most_runs",
        "most_later_parts",
        "slots",
    ]
)
def plan_parts(
    counts: tl.tensor,  # [2]: the lengths of the next two lists.
    parts: tl.tensor,  # `load_part` reads an entry.
    merges: tl.tensor,  # An entry is a tile's first token, its tokens, first slot and parts.
    query_starts: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.int32,  # Each row before this one must have one token.
    rows: tl.int32,
    tiles: tl.int32,
    tile_tokens: tl.int32,
    window: tl.int32,
    most_keys: tl.int32,  # Under sparse attention, a context is a list of at most so many slots.
    segment: tl.int32,
    most_runs: tl.int32,  # A run is so long that this many would cover all tiles' segments.
    most_later_parts: tl.int32,  # So many parts may be added to the one that each tile has.
    slots: tl.int32,  # The workspace holds the partial results of so many tokens.
    FOLDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists a step's parts. Each is a run of segments, as short as the limits allow.

    With FOLDS, only a tile's first part may have several segments. The merge then goes on where
    that part's program has stopped, so the segments are folded in one order wherever it stops.
    """
    lanes, level = tl.arange(0, BLOCK), tl.arange(0, _LEVELS)
    later_parts, taken_slots = tl.zeros([_LEVELS], tl.int32), tl.zeros([_LEVELS], tl.int32)
    all_segments = tl.full([], 0, tl.int32)
    for first in range(0, tiles, BLOCK):
        _, _, tokens, position = _find_tiles(
            first_row + first + lanes, query_starts, lengths, first_row, rows, tile_tokens
        )
        _, segments = _find_segments(tl.minimum(position, most_keys - 1), tokens, window, segment)
        by_level = _later_parts(segments[:, None], (1 << level)[None, :], FOLDS)
        all_segments += tl.sum(segments, 0)
        later_parts += tl.sum(by_level, 0)
        taken_slots += tl.sum(tl.where(by_level > 0, (by_level + 1) * tokens[:, None], 0), 0)
    fits = (later_parts <= most_later_parts) & (taken_slots <= slots)
    fits &= tl.cdiv(tl.zeros([_LEVELS], tl.int32) + all_segments, 1 << level) <= most_runs
    run = tl.min(tl.where(fits, 1 << level, _ALL_SEGMENTS), 0)

    part_count, merge_count = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    slot_count = tl.full([], 0, tl.int32)
    for first in range(0, tiles, BLOCK):
        row, token, tokens, position = _find_tiles(
            first_row + first + lanes, query_starts, lengths, first_row, rows, tile_tokens
        )
        position = tl.minimum(position, most_keys - 1)
        first_segment, segments = _find_segments(position, tokens, window, segment)
        own_parts = tl.where(tokens > 0, 1 + _later_parts(segments, run, FOLDS), 0)
        is_split = own_parts > 1
        own_slots = tl.where(is_split, own_parts * tokens, 0)
        slot = slot_count + tl.cumsum(own_slots, 0) - own_slots

        merge = merges + (merge_count + tl.cumsum(is_split.to(tl.int32), 0) - 1) * MERGE_WORDS
        tl.store(merge, token, is_split)
        tl.store(merge + 1, tokens, is_split)
        tl.store(merge + 2, slot, is_split)
        tl.store(merge + 3, own_parts, is_split)

        first_part = parts + (part_count + tl.cumsum(own_parts, 0) - own_parts) * PART_WORDS
        start = first_segment * segment
        for index in range(tl.max(own_parts, 0)):
            done = tl.minimum(segments, run + index * (1 if FOLDS else run))
            end = tl.minimum((first_segment + done) * segment, position + tokens)
            part, is_part = first_part + index * PART_WORDS, own_parts > index
            tl.store(part, row, is_part)
            tl.store(part + 1, token, is_part)
            tl.store(part + 2, tokens, is_part)
            tl.store(part + 3, position, is_part)
            tl.store(part + 4, start, is_part)
            tl.store(part + 5, end, is_part)
            tl.store(part + 6, tl.where(is_split, slot + index * tokens, -1), is_part)
            start = end
        part_count += tl.sum(own_parts, 0)
        merge_count += tl.sum(is_split.to(tl.int32), 0)
        slot_count += tl.sum(own_slots, 0)
    tl.store(counts, part_count)
    tl.store(counts + 1, merge_count)


@triton.jit
def count_own_parts(counts: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    """So many programs share each part's heads. Only a plan with FOLDS gives one several parts.

    The loop over them must not hoist its addresses, which would then take registers throughout.
    """
    left = tl.maximum(tl.load(counts) - tl.program_id(0) // SHARES, 0)
    return tl.cdiv(left, tl.num_programs(0) // SHARES)


@triton.jit
def load_part(
    counts: tl.tensor, parts: tl.tensor, index: tl.tensor, SHARES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a part's row, first token, tokens, first position, start, end and slot, or -1.

    The last part goes first: a prompt's later tiles take longest, and should not run alone.
    """
    from_last = (tl.program_id(0) + index * tl.num_programs(0)) // SHARES
    part = parts + (tl.load(counts) - 1 - from_last) * PART_WORDS
    return (
        tl.load(part),
        tl.load(part + 1),
        tl.load(part + 2),
        tl.load(part + 3),
        tl.load(part + 4),
        tl.load(part + 5),
        tl.load(part + 6),
    )


@triton.jit
def segment_bounds(
    start: tl.tensor, end: tl.tensor, index: tl.tensor, SEGMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the positions of one of a part's segments, or with no SEGMENT of the whole part."""
    if SEGMENT is not None:
        start += index * SEGMENT
        end = tl.minimum(start + SEGMENT, end)
    return start, end


@triton.jit
def empty_result(QUERIES: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    top, mass = tl.full([QUERIES], FLOOR, tl.float32), tl.zeros([QUERIES], tl.float32)
    return top, mass, tl.zeros([QUERIES, triton.next_power_of_2(SIZE)], tl.float32)


@triton.jit
def fold(
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    next_top: tl.tensor,
    next_mass: tl.tensor,
    next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Joins two results. If one has seen no key, this returns the other one's very bits."""
    new_top = tl.maximum(top, next_top)
    fade, next_fade = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    mixed = mixed * tl.expand_dims(fade, -1) + next_mixed * tl.expand_dims(next_fade, -1)
    return new_top, mass * fade + next_mass * next_fade, mixed


@triton.jit
def _store_output(
    out: tl.tensor,
    sinks: tl.tensor,
    place: tl.tensor,  # Each is token * heads + head.
    is_query: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    if sinks is not None:
        sink = tl.load(sinks + place % heads, is_query, 0.0) * LOG2_E
        # If this overflows, the sink has all of the weight, and the output is rightly 0.
        mass += tl.exp2(sink - top)
    column = tl.arange(0, mixed.shape[1])[None, :]
    result = (mixed / mass[:, None]).to(out.dtype.element_ty)
    at = place.to(tl.int64)[:, None] * SIZE + column
    tl.store(out + at, result, is_query[:, None] & (column < SIZE))


@triton.jit
def store_part(
    out: tl.tensor,  # [tokens, heads, SIZE]
    partials: tl.tensor,  # [slots, heads, SIZE]: `mixed`
    statistics: tl.tensor,  # [slots, heads, 2]: `top` and `mass`
    sinks: tl.tensor,  # [heads]. It may be None.
    first_token: tl.tensor,
    slot: tl.tensor,
    within: tl.tensor,  # Each query's place, counted from the first head of the tile's first token.
    is_query: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    if slot < 0:
        place = first_token * heads + within
        _store_output(out, sinks, place, is_query, top, mass, mixed, heads, SIZE)
    else:
        at, column = slot * heads + within, tl.arange(0, mixed.shape[1])[None, :]
        tl.store(partials + at[:, None] * SIZE + column, mixed, is_query[:, None] & (column < SIZE))
        tl.store(statistics + 2 * at, top, is_query)
        tl.store(statistics + 2 * at + 1, mass, is_query)


@triton.jit(do_not_specialize=["heads"])
def merge_parts(
    out: tl.tensor,  # It and the next three are as in `store_part`.
    partials: tl.tensor,
    statistics: tl.tensor,
    sinks: tl.tensor,
    counts: tl.tensor,
    merges: tl.tensor,
    heads: tl.int32,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,  # A program takes so many (token, head) pairs at a time...
    PARTS: tl.constexpr,  # ...and so many of their parts. With 1, it folds the parts in order.
) -> None:
    """The grid's first dimension is the split tiles, and its second shares out their queries."""
    if tl.program_id(0) >= tl.load(counts + 1):
        return
    merge = merges + tl.program_id(0) * MERGE_WORDS
    first_token, queries = tl.load(merge), tl.load(merge + 1) * heads
    slot, parts = tl.load(merge + 2), tl.load(merge + 3)
    WIDTH: tl.constexpr = triton.next_power_of_2(SIZE)
    column = tl.arange(0, WIDTH)[None, None, :]
    for first in range(tl.program_id(1) * QUERIES, queries, tl.num_programs(1) * QUERIES):
        within = first + tl.arange(0, QUERIES)
        top = tl.full([PARTS, QUERIES], FLOOR, tl.float32)
        mass = tl.zeros([PARTS, QUERIES], tl.float32)
        mixed = tl.zeros([PARTS, QUERIES, WIDTH], tl.float32)
        # In stages, the next parts load while this one is folded.
        STAGES: tl.constexpr = 8 if PARTS == 1 else 1
        for turn in tl.range(tl.cdiv(parts, PARTS), num_stages=STAGES):
            part = (turn * PARTS + tl.arange(0, PARTS))[:, None]
            at = slot * heads + part * queries + within[None, :]
            inside = (part < parts) & (within < queries)[None, :]
            next_top = tl.load(statistics + 2 * at, inside, FLOOR)
            next_mass = tl.load(statistics + 2 * at + 1, inside, 0.0)
            is_value = inside[:, :, None] & (column < SIZE)
            next_mixed = tl.load(partials + at[:, :, None] * SIZE + column, is_value, 0.0)
            top, mass, mixed = fold(top, mass, mixed, next_top, next_mass, next_mixed)
        best = tl.max(top, 0)
        weight = tl.exp2(top - best[None, :])
        total, values = tl.sum(mass * weight, 0), tl.sum(mixed * weight[:, :, None], 0)
        place = first_token * heads + within
        _store_output(out, sinks, place, within < queries, best, total, values, heads, SIZE)
