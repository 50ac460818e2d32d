"""A dense product whose sums have one order, whatever the number of rows.

cuBLAS divides the depth among programs when there are few rows, and so rounds a row differently
from batch to batch. Here one program takes the whole depth of its outputs, from first to last.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import product

# So many tiles of rows go through the weights together, and share what L2 holds.
_NEIGHBOURS = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def dense_linear(
    out: tl.tensor,  # [rows, heads, width]
    x: tl.tensor,  # [rows, heads, depth]
    stack: tl.tensor,  # [heads, width, depth]
    bias: tl.tensor,  # It may be None.
    rows: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # A turn of the loop takes this much of the depth.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    """The grid's second dimension is the heads."""
    per_band = _NEIGHBOURS * tl.cdiv(width, COLUMNS)
    first_tile, within = tl.program_id(0) // per_band * _NEIGHBOURS, tl.program_id(0) % per_band
    neighbours = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, _NEIGHBOURS)
    row = (first_tile + within % neighbours) * ROWS + tl.arange(0, ROWS)
    column = within // neighbours * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = (row < rows)[:, None], (column < width)[None, :]
    head, lanes = tl.program_id(1).to(tl.int64), tl.arange(0, DEPTH)
    place = (row.to(tl.int64) * tl.num_programs(1) + head)[:, None]
    inputs = x + place * depth + lanes[None, :]
    weights = stack + (head * width + column)[None, :] * depth + lanes[:, None]

    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, depth, DEPTH):
        is_deep = first + lanes < depth
        part = tl.load(inputs + first, is_row & is_deep[None, :], 0.0)
        weight = tl.load(weights + first, is_deep[:, None] & is_column, 0.0)
        result = product(part, weight, result, WIDEN)
    if bias is not None:
        result += tl.load(bias + column[None, :], is_column, 0.0).to(tl.float32)
    outputs = out + place * width + column[None, :]
    tl.store(outputs, result.to(out.dtype.element_ty), is_row & is_column)
