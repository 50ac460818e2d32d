"""Products with quantised matrices: one matrix, one for each head, or one for each expert.

    codes       [matrices, width, pitch] bytes. Of each DEPTH columns of a 4-bit row, the first half
                is in the low nibbles, and the second in the high ones. int4 is stored plus 8.
    scales      [matrices, groups, width]
    zeros       They lie as the scales do, and may be None.
    row_scales  [matrices, width], or None
    group_of    [matrices, columns of a padded row], or None unless the groups are scattered

Weights are the left operand of each product, because tensor cores can take that one from registers.
"""

import triton
import triton.language as tl

from engine.backends.triton.kernels.attention import product
from engine.backends.triton.kernels.fp8 import narrow, widen

# A float32 with these bits is 2^23, and its last place is 1. That converts faster than a cast does.
_TWO_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def _by_column(by_span: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = by_span.shape[0]
    spans: tl.constexpr = by_span.shape[1]
    if spans == 1 or SPAN == 1:
        result = by_span
    else:
        result = tl.broadcast_to(by_span[:, :, None], rows, spans, SPAN).reshape(rows, spans * SPAN)
    return result


@triton.jit
def _load_by_group(
    firsts: tl.tensor, group: tl.tensor, width: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """Loads [rows, groups]. Given one column, Triton 3.7 would have each thread load every row."""
    if group.shape[0] == 1:
        result = tl.load(firsts + group * width, is_row, 0.0)[:, None]
    else:
        result = tl.load(firsts[:, None] + group[None, :] * width, is_row[:, None], 0.0)
    return result


@triton.jit
def _dequantize(
    stored: tl.tensor,  # [rows, columns] bytes
    scales: tl.tensor,  # It and `zeros` are [rows], and point at each row's first group.
    zeros: tl.tensor,
    group_of: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,  # The first of the columns.
    width: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    offset: tl.tensor,
    HALF: tl.constexpr,  # For 4 bits, this is 1 for the high nibbles.
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,  # So many columns in a row are sure to share a group.
) -> tl.tensor:
    """Returns float32 weights, without their rows' own scales."""
    STEP: tl.constexpr = min(SPAN, stored.shape[1])
    column = first + tl.arange(0, stored.shape[1] // STEP) * STEP
    if group_of is None:
        group = tl.minimum((offset + column) // group_size, groups - 1)
    else:
        group = tl.load(group_of + column)
    if FORMAT == "fp8":
        values = widen(stored, tl.float32)
    elif FORMAT == "fp4":  # In the bits of a float16, a code is that of a value 2^14 times smaller.
        code = (stored >> 4 * HALF).to(tl.uint16)
        values = ((code & 8) << 12 | (code & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32)
        values *= 16384
    else:
        BIAS: tl.constexpr = 128 if FORMAT == "int8" else 8
        code = (
            stored.to(tl.int32) + BIAS if FORMAT == "int8" else stored.to(tl.int32) >> 4 * HALF & 15
        )
        values = (code | _TWO_TO_23).to(tl.float32, bitcast=True) - (2.0**23 + BIAS)
        if zeros is not None:
            values -= _by_column(_load_by_group(zeros, group, width, is_row).to(tl.float32), STEP)
    return values * _by_column(
        widen(_load_by_group(scales, group, width, is_row), tl.float32), STEP
    )


@triton.jit(
    do_not_specialize=["rows", "chosen", "groups", "group_size", "offset", "input_group_size"]
)
def quantized_linear(
    out: tl.tensor,  # [rows, heads, width], or for experts [pairs, width]
    x: tl.tensor,  # As `out`, but `depth` wide. A token's `chosen` pairs share one row.
    input_scales: tl.tensor,  # [rows of x, input groups] if `round_inputs` wrote x, or else None.
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    group_of: tl.tensor,
    bias: tl.tensor,  # It may be None.
    order: tl.tensor,  # It and `tiles` are from grouping.py, or else None.
    tiles: tl.tensor,
    rows: tl.int32,
    chosen: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    pitch: tl.int32,
    groups: tl.int32,
    group_size: tl.int32,
    offset: tl.int32,
    input_group_size: tl.int32,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    SCALES_LAST: tl.constexpr,  # Both int8 operands have one scale a row, so sums stay integers.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # A turn of the loop takes this much of the depth.
    WIDEN: tl.constexpr,  # Whether tiles are multiplied in float32.
) -> None:
    """The grid's second dimension is the heads. With rounded inputs, a turn has one scale."""
    HALVES: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "fp4" else 1
    BYTES: tl.constexpr = DEPTH // HALVES
    tile = tl.program_id(0) // tl.cdiv(width, COLUMNS)
    if tiles is None:
        matrix = tl.program_id(1).to(tl.int64)
        is_row = tile * ROWS + tl.arange(0, ROWS) < rows
        row = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64) * tl.num_programs(1) + matrix
        source = row
    else:
        start, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
        if start == end:
            return
        matrix = tl.load(tiles + 3 * tile).to(tl.int64)
        is_row = start + tl.arange(0, ROWS) < end
        pair = tl.load(order + start + tl.arange(0, ROWS), is_row, 0)
        row, source = pair.to(tl.int64), (pair // chosen).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    is_column, lanes = column < width, tl.arange(0, BYTES)
    inputs = x + source[None, :] * depth + lanes[:, None]
    codes += (matrix * width + column)[:, None] * pitch + lanes[None, :]
    scales += matrix * groups * width + column
    if zeros is not None:
        zeros += matrix * groups * width + column
    if group_of is not None:
        group_of += matrix * pitch * HALVES
    if input_scales is not None:
        input_scales += source[None, :] * tl.cdiv(depth, input_group_size)

    result = tl.zeros([COLUMNS, ROWS], tl.int32 if SCALES_LAST else tl.float32)
    for turn in range(tl.cdiv(depth, DEPTH)):
        stored = tl.load(codes + turn * BYTES, is_column[:, None], 0.0)
        for half in tl.static_range(HALVES):
            first = turn * DEPTH + half * BYTES
            part = tl.load(inputs + first, (first + lanes < depth)[:, None] & is_row[None, :], 0.0)
            if SCALES_LAST:
                result = tl.dot(stored, part, result, out_dtype=tl.int32)
            elif input_scales is not None:
                scale = tl.load(scales + (offset + first) // group_size * width, is_column, 0.0)
                input_scale = tl.load(
                    input_scales + first // input_group_size, is_row[None, :], 0.0
                )
                scale = scale.to(tl.float32)[:, None]
                result += tl.dot(stored, part).to(tl.float32) * input_scale * scale
            else:
                weights = _dequantize(
                    stored, scales, zeros, group_of, is_column, first, width, groups, group_size,
                    offset, half, FORMAT, SPAN,
                )  # fmt: skip
                result = product(weights.to(part.dtype), part, result, WIDEN)

    total = result.to(tl.float32)
    if SCALES_LAST:
        total *= tl.load(input_scales, is_row[None, :], 0.0)
        total *= tl.load(scales, is_column, 0.0).to(tl.float32)[:, None]
    if row_scales is not None:
        total *= tl.load(row_scales + matrix * width + column, is_column, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + column, is_column, 0.0).to(tl.float32)[:, None]
    outputs = out + row[None, :] * width + column[:, None]
    tl.store(outputs, total.to(out.dtype.element_ty), is_column[:, None] & is_row[None, :])


@triton.jit(do_not_specialize=["groups"])
def round_inputs(
    rounded: tl.tensor,  # [rows, depth], int8 or FP8
    scales: tl.tensor,  # [rows, groups]
    x: tl.tensor,
    depth: tl.int32,
    group_size: tl.int32,
    groups: tl.int32,
    GROUPS: tl.constexpr,  # A program takes so many groups of one row...
    COLUMNS: tl.constexpr,  # ...and so many columns of each at a time.
) -> None:
    """Rounds as `round_activations` does. A group that holds a NaN gets an infinite scale."""
    row = tl.program_id(0).to(tl.int64)
    group = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None]
    lanes = tl.arange(0, COLUMNS)[None, :]
    column = group * group_size + lanes
    sizes = tl.zeros([GROUPS, COLUMNS], tl.float32)
    for first in range(0, group_size, COLUMNS):
        inside = (first + lanes < group_size) & (first + column < depth)
        value = tl.load(x + row * depth + first + column, inside, 0.0).to(tl.float32)
        sizes = tl.maximum(sizes, tl.where(value == value, tl.abs(value), float("inf")))
    IS_INT8: tl.constexpr = rounded.dtype.element_ty == tl.int8
    largest = tl.max(sizes, 1)[:, None]
    scale = tl.div_rn(largest, tl.full(largest.shape, 127.5 if IS_INT8 else 448, tl.float32))
    tl.store(scales + row * groups + group, scale, group < groups)
    divisor = tl.broadcast_to(tl.where(scale == 0, 1.0, scale), GROUPS, COLUMNS)
    for first in range(0, group_size, COLUMNS):
        inside = (first + lanes < group_size) & (first + column < depth)
        value = tl.load(x + row * depth + first + column, inside, 0.0).to(tl.float32)
        value = tl.div_rn(value, divisor)
        if IS_INT8:  # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            nearest = (value + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
            code = tl.maximum(tl.minimum(nearest, 127), -128).to(tl.int8)
        else:
            code = narrow(value, rounded.dtype.element_ty)
        tl.store(rounded + row * depth + first + column, code, inside)


@triton.jit(do_not_specialize=["tokens", "groups", "group_size"])
def quantized_embed(
    out: tl.tensor,  # [tokens, depth]
    token_ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    group_of: tl.tensor,
    tokens: tl.int32,
    width: tl.int32,
    depth: tl.int32,
    pitch: tl.int32,
    groups: tl.int32,
    group_size: tl.int32,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "fp4" else 1
    BYTES: tl.constexpr = DEPTH // HALVES
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    row, lanes = tl.load(token_ids + token, token < tokens, 0).to(tl.int64), tl.arange(0, BYTES)
    stored = tl.load(codes + row[:, None] * pitch + tl.program_id(1) * BYTES + lanes[None, :])
    if zeros is not None:
        zeros += row
    for half in tl.static_range(HALVES):
        first = tl.program_id(1) * DEPTH + half * BYTES
        values = _dequantize(
            stored, scales + row, zeros, group_of, token < tokens, first, width, groups, group_size,
            0, half, FORMAT, SPAN,
        )  # fmt: skip
        if row_scales is not None:
            values *= tl.load(row_scales + row)[:, None]
        column = (first + lanes)[None, :]
        inside = (token < tokens)[:, None] & (column < depth)
        tl.store(out + token[:, None] * depth + column, values.to(out.dtype.element_ty), inside)
