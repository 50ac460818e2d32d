"""Packs quantised matrices as csrc/codes.h and csrc/quantized_matrix.h describe them."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.backends.cpu.packed_weights import WeightStore
from engine.backends.cpu.runtime import STORAGES, STRIPE, CpuRuntime, Described
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.scheme import FORMATS

_UNIT = 8
_SEGMENT_WORDS = 3
_LONGEST_SEGMENT = 256
_LONGEST_INT4_SEGMENT = 32  # Products of int4 and int8 are summed in 16 bits.
_FLOAT32, _BFLOAT16, _INT8, _VNNI = range(4)  # These are the values of `Input`.
_OFFSETS = {"int8": 128, "int4": 8}


class _Segments(NamedTuple):
    table: Tensor  # [segments, 4] int32, as `Segment` has them.
    depths: Tensor | None
    units: int


def pack_matrices(
    runtime: CpuRuntime, store: WeightStore, weights: Iterable[QuantizedWeight]
) -> Described:
    """Returns an array of `QuantizedMatrix`. Only one unpacked matrix is held at a time."""
    fields, memory, operand_words = [], [], 0
    for weight in weights:
        input_kind = _input_kind(runtime, weight)
        segments = _cut_segments(weight, rounds_input=input_kind >= _INT8)
        parts = _store(store, _parts(weight, segments, runtime.panel_columns))
        addresses = [0 if part is None else part.data_ptr() for part in parts]
        sizes = (len(segments.table), segments.units, weight.scales.shape[1])
        kinds = (FORMATS.index(weight.format), STORAGES.index(weight.scales.dtype), input_kind)
        fields.append([*addresses, *sizes, *kinds])
        memory.append([part for part in parts if part is not None])
        words = segments.units * _UNIT + len(segments.table) * _SEGMENT_WORDS
        operand_words = max(operand_words, words)
    return Described(torch.tensor([[*row, operand_words] for row in fields]), memory)


def _input_kind(runtime: CpuRuntime, weight: QuantizedWeight) -> int:
    """No CPU multiplies FP8, so an input that may be rounded to it keeps its precision."""
    if weight.activations and weight.activations.format == "int8":
        return _VNNI if runtime.has_vnni else _INT8
    return _BFLOAT16 if runtime.dtype == torch.bfloat16 else _FLOAT32


def _cut_segments(weight: QuantizedWeight, rounds_input: bool) -> _Segments:
    groups, depth = weight.column_groups.numpy(), weight.shape[1]
    size = weight.activations.group_size if weight.activations and rounds_input else 0
    input_groups = np.arange(depth) // (size or depth)
    longest = (
        _LONGEST_INT4_SEGMENT if rounds_input and weight.format == "int4" else _LONGEST_SEGMENT
    )
    order = np.lexsort((groups, input_groups))
    keys = np.stack([groups[order], input_groups[order]], 1)
    runs = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]).any(1), True])
    starts = np.concatenate([np.arange(*run, longest) for run in itertools.pairwise(runs)])
    lengths = np.diff(starts, append=depth)
    units = -(-lengths // _UNIT)
    first_units = np.cumsum(units) - units
    depths = np.full(units.sum() * _UNIT, -1, np.int32)
    depths[np.arange(depth) + np.repeat(first_units * _UNIT - starts, lengths)] = order
    table = np.column_stack([first_units, units, keys[starts]]).astype(np.int32)
    has_moved = not np.array_equal(depths, np.arange(depth))
    moved = torch.from_numpy(depths) if has_moved else None
    return _Segments(torch.from_numpy(table), moved, int(units.sum()))


def _parts(weight: QuantizedWeight, segments: _Segments, panel: int) -> list[Tensor | None]:
    """Returns views whose contiguous copies are the six arrays of a `QuantizedMatrix`."""

    def in_panels(by_row: Tensor) -> Tensor:
        padded = by_row.new_zeros(-(-len(by_row) // STRIPE) * STRIPE, by_row.shape[1])
        padded[: len(by_row)] = by_row
        return padded.view(-1, panel, by_row.shape[1]).mT

    offset, scales = _OFFSETS.get(weight.format, 0), weight.scales
    codes = weight.values.view(torch.uint8) + offset
    if weight.format == "fp8":
        scales = scales.masked_fill((codes & 127).amax(1, keepdim=True) == 127, torch.nan)
    if segments.depths is not None:  # Padding meets zeros in x, so its codes do not matter.
        codes = codes.index_select(1, segments.depths.clamp(min=0))
    if weight.format != "fp8":
        codes = codes.contiguous().view(torch.int32)
    if weight.format in ("int4", "fp4"):
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    zeros = None if weight.zeros is None else in_panels(weight.zeros.view(torch.uint8) + offset)
    row_scales = None if weight.row_scales is None else in_panels(weight.row_scales[:, None])
    return [in_panels(codes), in_panels(scales), zeros, row_scales, segments.table, segments.depths]


def _store(store: WeightStore, parts: list[Tensor | None]) -> list[Tensor | None]:
    """Copies a matrix's arrays into one allocation, each at the start of a cache line."""
    sizes = [0 if part is None else -(-part.nbytes // 64) * 64 for part in parts]

    def pack(to: Tensor) -> None:
        for part, place in zip(parts, to.split(sizes), strict=True):
            if part is not None:
                place[: part.nbytes].view(part.dtype).view(part.shape).copy_(part)

    places = store.store((sum(sizes),), torch.uint8, pack).split(sizes)
    stored = zip(parts, places, strict=True)
    return [None if part is None else place[: part.nbytes] for part, place in stored]
