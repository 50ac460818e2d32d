"""The MLP."""

from torch import Tensor

from engine.models.layers.base import Matrix, concat
from engine.models.layers.builder import SublayerBuilder
from engine.models.spec import SWIGLU, MlpSpec


def input_matrix(builder: SublayerBuilder[MlpSpec]) -> Matrix:
    """Reads this rank's part of the first product, with any gate's rows first."""
    spec, own = builder.whole, builder.own.inner_size
    if len(spec.input_names) == spec.activation.inputs:
        return concat([builder.matrix(name) for name in spec.input_names])
    (name,) = spec.input_names
    if spec.is_interleaved:
        pairs = builder.matrix(name)
        return concat([pairs.select_rows(range(first, 2 * own, 2)) for first in (0, 1)])
    halves = (builder.part(spec.inner_size, own, start) for start in (0, spec.inner_size))
    return concat([builder.matrix(name, rows) for rows in halves])


class Mlp:
    def __init__(self, builder: SublayerBuilder[MlpSpec]) -> None:
        self._ops, self._buffers = builder.backend.ops, builder.buffers()
        self._gate_up = builder.linear(input_matrix(builder))
        self._down = builder.linear(builder.matrix(builder.whole.output_name))
        self._activation = builder.whole.activation

    def __call__(self, out: Tensor, x: Tensor) -> None:
        gate_up, gated = (
            self._gate_up(self._buffers["gate_up"], x),
            self._buffers["gated"][: len(x)],
        )
        if self._activation == SWIGLU:  # Every backend has this kernel.
            self._ops.gated_activation(gated, gate_up)
        else:
            self._ops.activate(gated, gate_up, self._activation)
        self._down(out, gated)
