"""Quantises a matrix by rounding each entry to the nearest value, with no calibration data."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.quantization.quantized import FP4_VALUES, QuantizedWeight
from engine.quantization.scheme import Activations, Scheme

_LARGEST = {"int8": 127, "fp8": 448, "int4": 7, "fp4": 6}
# Rows are rounded in pieces of this many entries, so that a head needs no float32 copy.
_PIECE = 1 << 22


def quantize(matrix: Tensor, scheme: Scheme) -> QuantizedWeight:
    size = scheme.group_size or matrix.shape[1]
    pieces = [_round(rows, scheme, size) for rows in matrix.split(_PIECE // matrix.shape[1] + 1)]
    values, scales, zeros = map(torch.cat, zip(*pieces, strict=True))
    return QuantizedWeight(
        scheme.format,
        values,
        scales,
        size,
        zeros=zeros if scheme.has_zeros else None,
        activations=scheme.activations,
    )


def round_activations(x: Tensor, rule: Activations) -> Tensor:
    """Returns the float32 values that a kernel multiplies once it has rounded its input.

    The scales are those of compressed-tensors, which spreads int8's range over 255 steps.
    """
    groups = _in_groups(x, rule.group_size or x.shape[-1])
    scales = groups.abs().amax(-1, keepdim=True) / (127.5 if rule.format == "int8" else 448)
    scaled = groups / torch.where(scales == 0, 1, scales)
    return (_nearest(scaled, rule.format).float() * scales).flatten(-2)[..., : x.shape[-1]]


def _in_groups(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(functional.pad(x.float(), (0, -x.shape[-1] % size)), -1, (-1, size))


def _round(matrix: Tensor, scheme: Scheme, size: int) -> tuple[Tensor, Tensor, Tensor]:
    groups, largest = _in_groups(matrix, size), _LARGEST[scheme.format]
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    steps = (high - low) / (2 * largest + 1) if scheme.has_zeros else high.maximum(-low) / largest
    # Entries are divided by the scale as it is stored, so its own rounding costs nothing.
    dtype = getattr(torch, scheme.scale_dtype)
    scales = steps.clamp(min=torch.finfo(dtype).tiny).to(dtype)
    steps, zeros = scales.float(), torch.zeros_like(low)
    if scheme.has_zeros:
        zeros = (-0.5 - (high + low) / 2 / steps).round().clamp(-largest - 1, largest)
    values = _nearest(groups / steps + zeros, scheme.format)
    return values.flatten(1)[:, : matrix.shape[1]], scales[..., 0], zeros[..., 0].to(torch.int8)


def _nearest(x: Tensor, format: str) -> Tensor:
    largest = _LARGEST[format]
    if format == "fp8":
        return x.clamp(-largest, largest).to(torch.float8_e4m3fn)
    if format == "fp4":
        sizes = torch.tensor(FP4_VALUES[:8], device=x.device)
        codes = torch.bucketize(x.abs(), (sizes[:-1] + sizes[1:]) / 2)
        return torch.where(x < 0, codes + 8, codes).to(torch.uint8)
    return x.round().clamp(-largest - 1, largest).to(torch.int8)
