"""Rearranging a weight gives what rearranging its values would, in every format."""

import pytest
import torch

from engine.quantization.fp8 import Fp8Weight
from engine.quantization.weight import DenseWeight


def fp8(rows, columns, group_size=16):
    values = torch.randn(rows, columns).to(torch.float8_e4m3fn)
    scales = 1 + torch.rand(rows, -(-columns // group_size))
    meant = values.float() * scales.repeat_interleave(group_size, 1)[:, :columns]
    return Fp8Weight(values, scales, group_size), meant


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
