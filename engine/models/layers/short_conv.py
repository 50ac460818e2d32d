"""A short convolution between two gates, as in LFM2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.arguments import Batch, StateCache
from engine.models.layers.builder import SublayerBuilder
from engine.models.spec import ShortConvSpec


class ShortConv:
    """A Mixer: `write` and `read` are the two halves of its forward pass."""

    def __init__(self, builder: SublayerBuilder[ShortConvSpec]) -> None:
        spec, size, own = builder.whole, builder.whole.output_size, builder.own.output_size
        self._ops, self._buffers = builder.backend.ops, builder.buffers()
        self._input_gate, self._output_gate, self._input = (
            builder.linear(builder.matrix("in_proj", builder.part(size, own, start)))
            for start in (0, size, 2 * size)
        )
        self.output = builder.linear(builder.matrix("out_proj"))
        channels, on_device = builder.part(size, own), builder.model.on_device
        taps = builder.tensor("conv.weight", (size, 1, spec.state.taps), channels)[:, 0].T
        self._taps, self._bias = on_device(taps, torch.float32), None
        if spec.has_bias:
            self._bias = on_device(builder.tensor("conv.bias", (size,), channels), torch.float32)

    def write(self, x: Tensor, caches: Sequence[StateCache], batch: Batch) -> None:
        projected, mixed = self._input(self._buffers["projected"], x), self._buffers["mixed"]
        self._ops.multiply(projected, self._input_gate(self._buffers["gates"], x))
        self._ops.short_convolve(
            mixed[: len(x)], projected, self._taps, self._bias, caches[0], batch
        )

    def read(self, x: Tensor, caches: Sequence[StateCache], batch: Batch) -> Tensor:
        mixed = self._buffers["mixed"][: len(x)]
        self._ops.multiply(mixed, self._output_gate(self._buffers["gates"], x))
        return mixed
