"""The pieces that layers are made of, and the two protocols that the decoder calls."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.backends.arguments import Batch
from engine.backends.base import Matmul
from engine.backends.runtime import Runtime
from engine.distributed.ordered_sum import all_reduce_in_order, needs_ordered_sum
from engine.lora.slots import Origin
from engine.models.interface import Collectives
from engine.quantization.weight import Weight


@dataclass(frozen=True)
class Matrix:
    """A weight and its bias as they are loaded, before the backend has prepared them."""

    weight: Weight
    bias: Tensor | None = None
    origins: tuple[Origin, ...] = ()  # If adapters may change it, its rows are those of these.

    def select_rows(self, rows: range) -> "Matrix":
        assert len(self.origins) <= 1, "a matrix is cut before it is joined to others"
        chosen = slice(rows.start, rows.stop, rows.step)
        bias = None if self.bias is None else self.bias[chosen]
        origins = tuple(origin._replace(rows=origin.rows[chosen]) for origin in self.origins)
        return Matrix(self.weight.select_rows(rows), bias, origins)

    def split_heads(self, heads: int, first_rows: int) -> tuple["Matrix", "Matrix"]:
        """Returns the first so many rows of every head, and then the other rows of every head."""
        size = self.weight.shape[0] // heads
        starts = range(0, heads * size, size)
        return (
            concat([self.select_rows(range(at, at + first_rows)) for at in starts]),
            concat([self.select_rows(range(at + first_rows, at + size)) for at in starts]),
        )


def concat(matrices: Sequence[Matrix]) -> Matrix:
    """Stacks the rows of matrices that take one input. Either all have a bias, or none has."""
    first, *others = matrices
    if not others:
        return first
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    weight = first.weight.concat([other.weight for other in others])
    origins = tuple(origin for matrix in matrices for origin in matrix.origins)
    return Matrix(weight, torch.cat(biases) if biases else None, origins)


def resize(buffers: Iterable[Tensor], rows: int) -> None:
    """Gives buffers so many rows in place, because layers hold these very tensors."""
    for buffer in buffers:
        buffer.data = buffer.new_empty(rows, *buffer.shape[1:])


@dataclass(frozen=True)
class Linear:
    matmul: Matmul
    weight: Any
    bias: Tensor | None
    add_lora: Callable[[Tensor, Tensor], None] | None = None

    def __call__(self, out: Tensor, x: Tensor) -> Tensor:
        """`out` may have more rows than `x`. Returns the rows that were written."""
        self.matmul.linear(out := out[: len(x)], x, self.weight, self.bias)
        if self.add_lora:
            self.add_lora(out, x)
        return out


@dataclass(frozen=True)
class StepCollectives:
    """Makes collectives in their place among a step's kernels. A rank that is alone makes none."""

    group: Collectives
    runtime: Runtime
    is_batch_invariant: bool = False

    def all_reduce(self, tensor: Tensor) -> None:
        if self.is_batch_invariant and needs_ordered_sum(self.group.size):
            self.runtime.host_call(functools.partial(all_reduce_in_order, self.group, tensor))
        elif self.group.size > 1:
            self.runtime.host_call(functools.partial(self.group.all_reduce, tensor))

    def broadcast(self, tensor: Tensor) -> None:
        if self.group.size > 1:
            self.runtime.host_call(functools.partial(self.group.broadcast, tensor))


class Mixer(Protocol):
    """The part of a layer in which tokens meet.

    `write` and `read` are the two halves of its forward pass. Between them the layer's caches are
    complete, so the handoff can start to send them.
    """

    output: Linear  # With several ranks, it gives one rank's term of the all-reduce.

    def write(self, x: Tensor, caches: Sequence[Any], batch: Batch) -> None:
        """Projects the step's tokens, and stores what later tokens need in the caches."""

    def read(self, x: Tensor, caches: Sequence[Any], batch: Batch) -> Tensor:
        """Finishes the forward pass that `write` began, and returns the input of `output`."""


class FeedForward(Protocol):
    def __call__(self, out: Tensor, x: Tensor) -> None: ...
