"""What a layer is built with: this rank's part of the weights, and the layers' buffers."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.backends.interface import Backend, Batch
from engine.backends.ops import LayerOps
from engine.errors import ConfigError
from engine.models.rope import cos_sin_table
from engine.models.spec import ModelSpec, part_of
from engine.models.weights import Weights


@dataclass(frozen=True)
class Linear:
    backend: Backend
    weight: Any
    bias: Tensor | None
    depth: int

    def __call__(self, out: Tensor, x: Tensor) -> Tensor:
        """`out` may have more rows than `x`. Returns those that were written."""
        self.backend.linear(out := out[: len(x)], x, self.weight, self.bias)
        return out


class Mixer(Protocol):
    """The part of a layer in which tokens meet, cut where its cache is complete."""

    output: Linear  # With several ranks, it gives a partial sum.

    def write(self, x: Tensor, cache: Any, batch: Batch) -> None: ...

    def read(self, x: Tensor, cache: Any, batch: Batch) -> Tensor:
        """Follows `write`, and returns the input of `output`."""


class LayerBuilder:
    def __init__(
        self, spec: ModelSpec, backend: Backend, rank: int, ranks: int, positions: int, tokens: int
    ) -> None:
        self.spec, self.shard = spec, spec.shard(rank, ranks)
        self.backend, self.rank, self._ranks = backend, rank, ranks
        self.read = Weights(spec, backend.device).read
        self._tokens = tokens
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        table = cos_sin_table(spec.rope, spec.rotary_size, spec.head_size, positions)
        self.cos_sin = table.to(backend.device)

    @property
    def kernels(self) -> LayerOps:
        if not isinstance(self.backend, LayerOps):
            raise ConfigError(
                f"backend: {type(self.backend).__name__} serves only dense models, and"
                f" {self.spec.family} is none. Write `backend: auto`"
            )
        return self.backend

    def part(self, count: int, size: int = 1) -> range:
        """This rank's rows or columns, of `count` units that have `size` each."""
        units = part_of(count, self.rank, self._ranks)
        return range(units.start * size, units.stop * size)

    def buffer(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """With a row for each token. Steps work in these, so a capture's addresses stay valid."""
        if (name, shape) not in self._buffers:
            kind, device = dtype or self.backend.activation_dtype, self.backend.device
            self._buffers[name, shape] = torch.empty(
                self._tokens, *shape, dtype=kind, device=device
            )
        return self._buffers[name, shape]

    def vector(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        kind, layout = dtype or self.backend.activation_dtype, torch.contiguous_format
        return values.to(self.backend.device, kind, copy=True, memory_format=layout)

    def gain(self, name: str, size: int) -> Tensor:
        gain = self.read(f"{name}.weight", (size,))
        return self.vector(gain.float() + 1 if self.spec.traits.centred_norms else gain)

    def rows(self, name: str, shape: tuple[int, int], rows: range | None, has_bias: bool) -> Tensor:
        """A part of a projection, with any bias as a last column so that both can be rearranged."""
        weight = self.read(f"{name}.weight", shape, rows)
        if not has_bias:
            return weight
        return torch.cat([weight, self.read(f"{name}.bias", shape[:1], rows)[:, None]], dim=1)

    def linear(self, parts: list[Tensor], has_bias: bool = False) -> Linear:
        """Several results of `rows` that take one input, as one matrix."""
        weight, bias = torch.cat(parts) if len(parts) > 1 else parts[0], None
        if has_bias:
            weight, bias = weight[:, :-1], self.vector(weight[:, -1])
        return self._prepare(weight, bias)

    def output(self, name: str, count: int, size: int, has_bias: bool) -> Linear:
        """Back to the hidden size from this rank's columns. The first rank adds the bias."""
        hidden, bias = self.spec.hidden_size, None
        weight = self.read(f"{name}.weight", (hidden, count * size), None, self.part(count, size))
        if has_bias and self.rank == 0:
            bias = self.vector(self.read(f"{name}.bias", (hidden,)))
        return self._prepare(weight, bias)

    def _prepare(self, weight: Tensor, bias: Tensor | None) -> Linear:
        prepared = self.backend.prepare_weight(weight.contiguous())
        return Linear(self.backend, prepared, bias, weight.shape[1])
