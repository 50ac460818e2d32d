"""Which tiling a kernel gets. It follows from a step's shape, never from its contents.

A tuned tiling takes the place of the built-in one of the same name. Under `batch_invariant` none
does, because all of a cluster's workers must then add in the same order.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from engine.backends.triton.tiling_table import AttentionTiling, ProductTiling, TilingTable
from engine.models.spec import KVSpec, LatentSpec

# Up to this many new tokens a row, a step is bound by reading the cache.
DECODE_TOKENS = 8
# Every GPU allows a program this much shared memory. Compute capability 8.6 allows no more.
LEAST_SHARED_BYTES = 99 << 10
# Under `batch_invariant`, attention's results are folded at every multiple of this position.
INVARIANT_SEGMENT = 512
# One turn of the loop reads this much of the keys, which fits the least shared memory.
_TURN_BYTES = 16 << 10
# Such a cache is widened in registers, which leaves room only for smaller tiles.
_FP8 = "float8_e4m3fn"
# An H100 multiplies a left operand of fewer rows with other instructions, which may round in
# another way. So under `batch_invariant`, a kernel with several tilings has none below this.
_WGMMA_ROWS = 64


def quantized_depth(code_bits: int, value_bytes: int) -> int:
    """A turn that widens weights takes this much depth. It sets how 4-bit rows are packed."""
    return (16 if value_bytes == 4 else 64) * 8 // code_bits


def _phase(is_decode: bool) -> str:
    return "decode" if is_decode else "prompt"


def _cache_name(dtype: str, value_bytes: int) -> str:
    return f"{8 * value_bytes}-bit" + (" fp8-cache" if dtype == _FP8 else "")


@dataclass(frozen=True)
class Tilings:
    """In each method, `value_bytes` is the size of an activation."""

    shared_bytes: int = LEAST_SHARED_BYTES  # A program may take this much on the GPU at hand.
    table: TilingTable = field(default_factory=TilingTable)
    is_invariant: bool = False

    def attention(
        self, spec: KVSpec, value_bytes: int, group: int, is_decode: bool
    ) -> AttentionTiling:
        """`group` query heads share a KV head."""
        depth = 1 << (spec.head_size - 1).bit_length()
        keys = max(16, min(64, _TURN_BYTES // (depth * value_bytes)))
        if value_bytes == 4:  # float32 has no tensor cores, and keeps its operands in registers.
            queries, stages = 16, 3
        elif self.is_invariant:
            # Both phases run the same machine code, and it holds two results in registers.
            queries, stages = (64, 5) if depth <= 128 else (16, 3)
        elif is_decode:
            # This is the least tile that tensor cores take. Several programs share a processor, so
            # one computes while the others load.
            queries, stages = 16, 3
        else:
            # One program fills a processor. The block table takes half of its stages, and the rest
            # keep two turns' keys and values in flight.
            queries, stages = (128, 5) if depth <= 128 else (64 * 256 // depth, 3)
        # A second result and a widened cache each take the registers of half of the keys.
        if queries > 16 and self.is_invariant:
            keys //= 2
        if queries > 16 and spec.dtype == _FP8:
            keys = max(16, keys // 2)
        if keys * depth * value_bytes > _TURN_BYTES:  # Two such turns would not fit.
            stages = 1
        queries = max(queries, 1 << (group - 1).bit_length())
        # With four warps, the results of 64 queries of 256 would spill out of the registers.
        warps = 8 if queries >= 128 or queries * depth >= 64 * 256 or depth > 256 else 4
        segment, programs = (128, 16) if is_decode else (512, 2)
        built_in = AttentionTiling(queries, keys, warps, stages, segment, programs)
        name = f"attention {_phase(is_decode)} head={spec.head_size}"
        tiling = self._for_attention(f"{name} {_cache_name(spec.dtype, value_bytes)}", built_in)
        return tiling if tiling.queries >= group else built_in

    def latent_attention(
        self, spec: LatentSpec, value_bytes: int, heads: int, is_decode: bool
    ) -> AttentionTiling:
        """Tiles are small: a query's result is up to 512 wide, and has to stay in registers."""
        queries, keys, warps, stages = 16, 32, 4, 3
        if value_bytes == 4:
            keys, warps, stages = 16, 8, 1
        elif self.is_invariant:
            warps = 8
        elif spec.dtype != _FP8 and (heads > queries or not is_decode):
            queries, warps = 32, 8
        built_in = AttentionTiling(queries, keys, warps, stages, 128, 4)
        name = f"latent {_phase(is_decode)} heads={heads} size={spec.rank}+{spec.rotary_size}"
        return self._for_attention(f"{name} {_cache_name(spec.dtype, value_bytes)}", built_in)

    def expert_rows(self, experts: int, pairs: int, value_bytes: int, is_dense: bool) -> int:
        """Returns the number of (token, expert) pairs in a tile."""
        if value_bytes == 4:
            return 16
        if pairs > 16 * experts:
            return 128 if is_dense else 64  # Scaling takes a second set of sums in registers.
        return _WGMMA_ROWS if self.is_invariant else 16

    def experts(self, rows: int, value_bytes: int) -> ProductTiling:
        if value_bytes == 4:
            built_in = ProductTiling(64, 32, 4, 2)
        elif rows < 128:
            # The step waits for the weights, so many programs with a small tile load side by side.
            built_in = ProductTiling(64, 64 if self.is_invariant else 128, 4, 4)
        elif self.shared_bytes >= 4 * (128 + 256) * 64 * value_bytes:
            built_in = ProductTiling(256, 64, 8, 4)
        else:
            built_in = ProductTiling(128, 64, 8, 3)
        return self._for_product(f"experts rows={rows} {8 * value_bytes}-bit", built_in)

    def dense(self, rows: int, value_bytes: int) -> tuple[int, ProductTiling]:
        """Returns a tile's rows, and the tiling of the kernel that takes cuBLAS's place."""
        if value_bytes == 4:
            return 16, ProductTiling(64, 32, 4, 2)
        depth = 128 if self.shared_bytes > LEAST_SHARED_BYTES else 64
        if rows <= _WGMMA_ROWS:  # Narrow tiles give every processor some of the weights to read.
            return _WGMMA_ROWS, ProductTiling(32, depth, 4, 5)
        return 128, ProductTiling(128, depth, 8, 3)

    def quantized_rows(self, rows: int, value_bytes: int) -> int:
        """Returns the number of rows in a tile of a product that is not the experts'."""
        return 16 if rows <= 32 or value_bytes == 4 else 64

    def quantized(self, kind: str, depth: int, rows: int, value_bytes: int) -> ProductTiling:
        """The weights' packing sets `depth`, so a table cannot change it."""
        if rows > 16:
            built_in = ProductTiling(128, depth, 8, 3)
        elif value_bytes == 4:
            built_in = ProductTiling(32, depth, 4, 2)
        else:  # Here the weights are the left operand.
            built_in = ProductTiling(_WGMMA_ROWS if self.is_invariant else 32, depth, 4, 5)
        name = f"quantized {kind} depth={depth} rows={rows} {8 * value_bytes}-bit"
        tiling = self._for_product(name, built_in)
        return tiling if tiling.depth == depth else built_in

    def _for_attention(self, name: str, built_in: AttentionTiling) -> AttentionTiling:
        if self.is_invariant:
            return replace(built_in, segment=INVARIANT_SEGMENT)
        return self.table.attention.get(name, built_in)

    def _for_product(self, name: str, built_in: ProductTiling) -> ProductTiling:
        return built_in if self.is_invariant else self.table.products.get(name, built_in)
