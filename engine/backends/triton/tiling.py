"""How work is cut into programs. It follows from a step's shape, never from its contents."""

from dataclasses import dataclass

from engine.models.spec import KVSpec, LatentSpec

MAX_SPLITS = 32
# Up to this many new tokens a row, a step is bound by reading the cache.
_DECODE_TOKENS = 8
# One turn of the loop reads this much of the keys. That keeps every tiling within the 99 KiB of
# shared memory that the smallest GPUs allow a program (compute capability 8.6 and 8.9).
_TURN_BYTES = 16 << 10
# Such a cache is widened in registers, which leaves room only for smaller tiles.
_FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Tiling:
    queries: int  # A tile has so many (token, head) pairs.
    keys: int
    warps: int
    stages: int
    tiles: int
    splits: int
    most_partials: int  # No step with this kind of tile has more partial results.


def tile_attention(
    spec: KVSpec, value_bytes: int, group: int, rows: int, tokens: int, processors: int
) -> Tiling:
    """`value_bytes` is the size of an activation."""
    depth = 1 << (spec.head_size - 1).bit_length()
    keys = max(16, min(64, _TURN_BYTES // (depth * value_bytes)))
    if tokens <= _DECODE_TOKENS * rows:
        # This is the least tile that tensor cores take. Rows differ in length, so programs are
        # short. Several share a processor, so one computes while the others load.
        queries, programs, stages = 16, 16 * processors, 3
    else:
        # One program fills a processor. The block table takes half of its stages, and the rest
        # keep two turns' keys and values in flight.
        queries, programs, stages = 128, 2 * processors, 5
        if value_bytes == 4:  # float32 has no tensor cores, and keeps its operands in registers.
            queries, stages = 16, 3
        elif depth > 128:
            queries, stages = 64 * 256 // depth, 3
        if spec.dtype == _FP8:
            keys = max(16, keys // 2)
    if keys * depth * value_bytes > _TURN_BYTES:  # Two such turns would not fit in shared memory.
        stages = 1
    queries = max(queries, 1 << (group - 1).bit_length())
    tiles = rows + (tokens - rows) // (queries // group)
    return Tiling(
        queries=queries,
        keys=keys,
        # With four warps, the results of 64 queries of 256 would spill out of the registers.
        warps=8 if queries >= 128 or queries * depth >= 64 * 256 or depth > 256 else 4,
        stages=stages,
        tiles=tiles,
        splits=max(1, min(MAX_SPLITS, programs // (tiles * spec.heads))),
        most_partials=programs * queries,
    )


def tile_latent_attention(
    spec: LatentSpec, value_bytes: int, heads: int, rows: int, tokens: int, processors: int
) -> Tiling:
    """Tiles are small: a query's result is up to 512 wide, and has to stay in registers."""
    queries, keys, warps, stages = 16, 32, 4, 3
    if value_bytes == 4:
        keys, warps, stages = 16, 8, 1
    elif spec.dtype != _FP8 and (tokens > _DECODE_TOKENS * rows or heads > queries):
        queries, warps = 32, 8
    programs, shares = 4 * processors, -(-heads // queries)
    tiles = rows + (tokens - rows) // max(1, queries // heads)
    return Tiling(
        queries=queries,
        keys=keys,
        warps=warps,
        stages=stages,
        tiles=tiles,
        splits=max(1, min(MAX_SPLITS, programs // (tiles * shares))),
        most_partials=programs * queries,
    )


@dataclass(frozen=True)
class ExpertTiling:
    pairs: int  # A tile has so many (token, expert) pairs.
    columns: int  # A program reads so many rows of an expert's matrix.
    depth: int
    stages: int
    tiles: int  # So many tiles suffice for any choice of experts.


def tile_experts(experts: int, pairs: int, value_bytes: int) -> ExpertTiling:
    if value_bytes == 4:
        size, columns, depth, stages = 16, 64, 32, 2
    elif pairs <= 16 * experts:
        # The step waits for the weights, so many programs with the least tile load side by side.
        size, columns, depth, stages = 16, 64, 128, 4
    else:
        size, columns, depth, stages = 64, 128, 64, 3
    return ExpertTiling(size, columns, depth, stages, min(experts, pairs) + pairs // size)


@dataclass(frozen=True)
class ProductTiling:
    """The tiling of a product with quantised weights."""

    rows: int
    columns: int
    warps: int
    stages: int
    tiles: int


def quantized_depth(code_bits: int, value_bytes: int) -> int:
    """A turn that widens weights takes this much depth. It sets how 4-bit rows are packed."""
    return (16 if value_bytes == 4 else 64) * 8 // code_bits


def tile_quantized(rows: int, tiles: int, value_bytes: int) -> ProductTiling:
    """Completes a tiling whose tiles have 16 or 64 rows."""
    if rows == 64:
        return ProductTiling(rows, 128, 8, 3, tiles)
    # As for experts, many programs with the least tile load side by side.
    return ProductTiling(rows, 32, 4, 2 if value_bytes == 4 else 5, tiles)


def tile_rows(rows: int, value_bytes: int) -> ProductTiling:
    size = 16 if rows <= 32 or value_bytes == 4 else 64
    return tile_quantized(size, -(-rows // size), value_bytes)
