"""Compares the LoRA kernels with `reference`."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from engine.backends.arguments import LoraWeights
from engine.backends.base import Backend
from gpucheck.comparing import Case, compare, named, on, oracle, output, randn
from gpucheck.paged import ints

_RANKS = ((20, 0, 7), (1, 16, 4), (3, 20, 0))  # Each slot has a rank for each part.


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    yield named(dtype, add_lora, depth=75, part_ends=(137, 150, 200))
    yield named(dtype, add_lora, depth=1040, part_ends=(48,))
    if dtype == "float32":
        yield named(dtype, broken_adapter)


def random_weights(backend: Backend, depth: int, part_ends: tuple[int, ...]) -> LoraWeights:
    """Whatever a kernel may not read is NaN."""
    ranks = torch.tensor(_RANKS, dtype=torch.int32)[:, : len(part_ends)].contiguous()
    a = randn(backend, *ranks.shape, 20, depth, spread=depth**-0.5)
    b = randn(backend, len(ranks), 20, part_ends[-1], spread=0.1)
    for slot, own_ranks in enumerate(ranks.tolist()):
        for part, (rank, start) in enumerate(zip(own_ranks, (0, *part_ends), strict=False)):
            a[slot, part, rank:] = b[slot, rank:, start : part_ends[part]] = torch.nan
    return _moved(backend, LoraWeights(a, b, ranks, part_ends))


def expected(before: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor) -> Tensor:
    return _added(oracle(), before, x, weights, slots)


def add_lora(backend: Backend, depth: int, part_ends: tuple[int, ...]) -> None:
    """The tiles have several adapters, then none, and then one in a few tokens."""
    slots = ints([2, 0, -1, 1, 0, 0, 2, *[-1] * 25, 1, 1])
    weights = random_weights(backend, depth, part_ends)
    x, before = randn(backend, len(slots), depth), randn(backend, len(slots), part_ends[-1])
    compare(backend, lambda each: [_added(each, before, x, weights, slots)])


def broken_adapter(backend: Backend) -> None:
    slots, weights = ints([0, 1, -1, 2]), random_weights(backend, 32, (32,))
    weights.a[1], weights.b[1] = torch.inf, torch.inf
    x, before = randn(backend, 4, 32), randn(backend, 4, 32)
    compare(backend, lambda each: [_added(each, before, x, weights, slots)[slots != 1]])


def _moved(backend: Backend, weights: LoraWeights) -> LoraWeights:
    a, b = (each.to(backend.device, backend.options.dtype) for each in (weights.a, weights.b))
    return dataclasses.replace(weights, a=a, b=b, ranks=weights.ranks.to(backend.device))


def _added(
    backend: Backend, before: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor
) -> Tensor:
    def add(out: Tensor) -> None:
        out.copy_(before)
        backend.matmul.add_lora(out, on(backend, x), _moved(backend, weights), on(backend, slots))

    return output(backend, add, before.shape)
