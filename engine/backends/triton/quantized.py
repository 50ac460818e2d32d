"""Packs quantised matrices as kernels/quantized.py describes them, and launches those kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from engine.backends.triton.kernels import quantized
from engine.backends.triton.runtime import BLOCK, TritonRuntime
from engine.backends.triton.tiling import quantized_depth
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.scheme import Activations, Format, code_bits

_LEAST_ROUNDED_DEPTH = 32  # Tensor cores take no fewer 8-bit values at a time.
_MOST_INT32_DEPTH = 2**31 // 128**2 - 1  # A longer sum of int8 products could overflow.
_EMBEDDED_TOKENS = 16


class _Arrays(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    row_scales: Tensor | None
    group_of: Tensor | None


class Pairs(NamedTuple):
    """What kernels/grouping.py wrote, and how many of its pairs share a row of x."""

    order: Tensor
    tiles: Tensor
    chosen: int
    tile_rows: int
    tile_count: int  # So many tiles suffice for any choice of experts.


@dataclass(frozen=True)
class QuantizedStack:
    """One matrix or several of a kind, on the device."""

    runtime: TritonRuntime
    arrays: _Arrays
    shape: tuple[int, int, int]  # [matrices, outputs, depth]
    format: Format
    group_size: int
    offset: int
    span: int
    turn_depth: int
    rounding: Activations | None  # With None, weights are widened and the input stays as it is.

    @functools.cached_property
    def _kind(self) -> str:
        """Names what sets a tiling's use of registers and of shared memory."""
        inputs = "rounded" if self.rounding else f"span={self.span}"
        return f"{self.format} {inputs}" + ("" if self.arrays.zeros is None else " zeros")

    def multiply(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        pairs: Pairs | None = None,
    ) -> None:
        """Without `pairs`, x is [rows, matrices, depth]."""
        matrices, width, depth = self.shape
        widens, groups = self.runtime.widens(x.dtype), self.arrays.scales.shape[1]
        rows, input_scales, input_group_size = len(x), None, depth
        tilings, value_bytes = self.runtime.tilings, x.element_size()
        tile_rows = pairs.tile_rows if pairs else tilings.quantized_rows(rows, value_bytes)
        tiles = pairs.tile_count if pairs else cdiv(rows, tile_rows)
        tiling = tilings.quantized(self._kind, self.turn_depth, tile_rows, value_bytes)
        if self.rounding:
            input_group_size = min(self.rounding.group_size or depth, depth)
            x, input_scales = self._round(x, input_group_size)
        has_one_scale = groups == 1 and input_group_size == depth <= _MOST_INT32_DEPTH
        self.runtime.launch(
            quantized.quantized_linear,
            (tiles * cdiv(width, tiling.columns), 1 if pairs else matrices),
            out,
            x,
            input_scales,
            *self.arrays,
            bias,
            *(pairs[:2] if pairs else (None, None)),
            rows,
            pairs.chosen if pairs else 1,
            width,
            depth,
            self.arrays.codes.shape[2],
            groups,
            self.group_size,
            self.offset,
            input_group_size,
            FORMAT=self.format,
            SPAN=self.span,
            SCALES_LAST=x.dtype == torch.int8 and has_one_scale,
            ROWS=tile_rows,
            COLUMNS=tiling.columns,
            DEPTH=self.turn_depth,
            WIDEN=widens,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        _, width, depth = self.shape
        self.runtime.launch(
            quantized.quantized_embed,
            (cdiv(len(out), _EMBEDDED_TOKENS), cdiv(depth, self.turn_depth)),
            out,
            token_ids,
            *self.arrays,
            len(out),
            width,
            depth,
            self.arrays.codes.shape[2],
            self.arrays.scales.shape[1],
            self.group_size,
            FORMAT=self.format,
            SPAN=self.span,
            TOKENS=_EMBEDDED_TOKENS,
            DEPTH=self.turn_depth,
        )

    def _round(self, x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        depth, workspace = self.shape[2], self.runtime.workspace
        rows, groups = x.numel() // depth, cdiv(depth, group_size)
        # The sizes are powers of two, so a step longer than the warm-up's seldom outgrows them.
        rounded = workspace("rounded", next_power_of_2(x.numel()), torch.uint8)
        rounded = rounded.view(self.arrays.codes.dtype)
        scales = workspace("input scales", next_power_of_2(rows * groups))
        columns = min(next_power_of_2(group_size), BLOCK)
        self.runtime.launch(
            quantized.round_inputs,
            (rows, cdiv(groups, BLOCK // columns)),
            *(rounded, scales, x, depth, group_size, groups),
            GROUPS=BLOCK // columns,
            COLUMNS=columns,
        )
        return rounded, scales


def pack_stack(
    runtime: TritonRuntime,
    dtype: torch.dtype,
    count: int,
    first: QuantizedWeight,
    read: Callable[[int], QuantizedWeight],
) -> QuantizedStack:
    """`read` gives the matrices after the first, one at a time."""
    span = _span(first)
    turn_depth = quantized_depth(code_bits(first.format), dtype.itemsize)
    rounding = first.activations
    rounded_depth = math.gcd(span, rounding.group_size) if rounding else 0
    has_cores = first.format == "int8" or (first.format == "fp8" and runtime.has_fp8)
    if has_cores and first.zeros is None and rounded_depth >= _LEAST_ROUNDED_DEPTH:
        turn_depth = rounded_depth
    else:
        rounding = None

    parts = _arrays(first, turn_depth)
    stacks = [
        None if part is None else part.new_empty((count, *part.shape), device=runtime.device)
        for part in parts
    ]
    for index in range(count):
        for stack, part in zip(
            stacks, _arrays(read(index), turn_depth) if index else parts, strict=True
        ):
            if stack is not None and part is not None:
                stack[index] = part
    return QuantizedStack(
        runtime,
        _Arrays._make(stacks),
        (count, *first.shape),
        first.format,
        first.group_size,
        first.offset,
        span,
        turn_depth,
        rounding,
    )


def _span(weight: QuantizedWeight) -> int:
    """Returns a power of two up to 128. Each run of so many columns lies within one group."""
    if weight.scattered_groups is not None:
        return 1
    return 128 if weight.scales.shape[1] == 1 else math.gcd(128, weight.group_size, weight.offset)


def _arrays(weight: QuantizedWeight, turn_depth: int) -> _Arrays:
    padding = (0, -weight.shape[1] % turn_depth)
    codes = functional.pad(weight.values.view(torch.uint8), padding)
    if code_bits(weight.format) == 4:
        nibbles = codes + 8 if weight.format == "int4" else codes
        low, high = nibbles.unflatten(1, (-1, 2, turn_depth // 2)).unbind(2)
        codes = (low | high << 4).flatten(1)
    else:
        codes = codes.view(weight.values.dtype)
    groups = weight.scattered_groups
    return _Arrays(
        codes,
        weight.scales.T,
        None if weight.zeros is None else weight.zeros.T,
        weight.row_scales,
        None if groups is None else functional.pad(groups.int(), padding),
    )
