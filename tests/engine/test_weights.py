"""Rearranging a weight gives what rearranging its values would, in every format."""

import pytest
import torch

from engine.quantization.layouts import ON_LOAD
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.rounding import quantize
from engine.quantization.weight import DenseWeight
from gpucheck.quantized import SCHEMES, random_weight


def fp8(rows, columns, group_size=16):
    values = torch.randn(rows, columns).to(torch.float8_e4m3fn)
    scales = 1 + torch.rand(rows, -(-columns // group_size))
    meant = values.float() * scales.repeat_interleave(group_size, 1)[:, :columns]
    return QuantizedWeight("fp8", values, scales, group_size), meant


def dense(rows, columns):
    values = torch.randn(rows, columns).bfloat16()
    return DenseWeight(values), values.float()


def holds(weight, values):
    opened = weight.dequantize(torch.float32)
    return weight.shape == values.shape and opened.is_contiguous() and opened.equal(values)


@pytest.mark.parametrize("make", [dense, fp8])
@pytest.mark.parametrize(("start", "stop"), [(0, 50), (16, 32), (7, 41), (33, 50)])
def test_rows_and_columns_are_selected_wherever_groups_of_scales_end(make, start, stop):
    whole, values = make(9, 50)
    part = whole.select_columns(range(start, stop)).select_rows(range(2, 7))
    assert part.format == whole.format
    assert holds(part, values[2:7, start:stop])
    assert holds(part.select_columns(range(10, 15)), values[2:7, start + 10 : start + 15])
    assert holds(part.transposed(), values[2:7, start:stop].T)


@pytest.mark.parametrize(
    ("first", "second", "format"),
    [
        (dense, dense, "dense"),
        (fp8, fp8, "fp8"),
        (fp8, dense, "dense"),
        (dense, fp8, "dense"),
        (fp8, lambda *shape: fp8(*shape, group_size=8), "dense"),
    ],
)
def test_weights_keep_their_format_when_they_are_joined_if_they_can(first, second, format):
    (top, top_values), (bottom, bottom_values) = first(3, 40), second(5, 40)
    joined = top.concat([bottom])
    assert joined.format == format
    assert holds(joined, torch.cat([top_values, bottom_values]))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_is_cut_and_joined_as_its_values_would_be(scheme):
    whole = random_weight(scheme, 9, 300)
    values, columns = whole.dequantize(torch.float32), range(70, 270)
    top, bottom = (whole.select_rows(r).select_columns(columns) for r in (range(2), range(5, 9)))
    joined = bottom.concat([top])
    assert joined.kind == top.kind
    assert holds(joined, values[[5, 6, 7, 8, 0, 1], 70:270])


def test_matrices_in_different_activation_orders_are_not_joined_in_one():
    top, bottom = (random_weight("act_order", 3, 128) for _ in range(2))
    values = torch.cat([each.dequantize(torch.float32) for each in (top, bottom)])
    assert holds(top.concat([bottom]), values)


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.007), ("fp8", 0.03), ("int4", 0.09)])
def test_rounding_stays_near_the_matrix_and_keeps_zeros(format, limit):
    matrix = torch.randn(8, 200)
    matrix[0], matrix[1, :64], matrix[2] = 0, 0, matrix[2].abs()
    rounded = quantize(matrix, ON_LOAD[format][0]).dequantize(torch.float32)
    assert (rounded - matrix).norm() < limit * matrix.norm()
    assert not rounded[matrix == 0].any()
