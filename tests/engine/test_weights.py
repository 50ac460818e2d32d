"""Rearranging a weight gives what rearranging its values would, in every format."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.protocol.messages import Capacity
from engine.quantization import layouts
from engine.quantization.dense import read_dense
from engine.quantization.fp8 import Fp8Weight
from engine.quantization.weight import DenseWeight
from tests.support.models import edit_config, engine_settings
from tests.support.stepping import logits_at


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


def read_doubled(files, name, shape, cuts, quantization):
    """The reader of a made-up layout, which stores each projection times a factor."""
    stored = read_dense(files, name, shape, cuts, None)
    factor = dict(quantization.options)["factor"] if name.endswith(".qweight") else 1
    return DenseWeight(stored.values / factor)


def test_a_layout_with_its_own_names_and_options_is_a_reader_and_a_row(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(tiny / "model.safetensors")
    for name in [name for name in tensors if "proj" in name]:
        tensors[name.replace(".weight", ".qweight")] = 2 * tensors.pop(name)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "doubled", "factor": 2})
    row = layouts.Layout("doubled", f"{__name__}:read_doubled", dict, suffix=".qweight")
    monkeypatch.setattr(layouts, "LAYOUTS", {"doubled": row})
    ours, plain = (
        logits_at(engine_settings(each, Capacity(16, 16, 1)), [1, 2, 3], [3])
        for each in (folder, tiny)
    )
    assert ours.equal(plain)
