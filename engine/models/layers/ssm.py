"""A short convolution and a scan: Mamba 2, or a gated delta net."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Norm, ScanWeights, StateCache
from engine.models.layers.base import Matrix, concat
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.chunked_scan import chunked_scan
from engine.models.spec import Rows, SsmSpec


class Ssm:
    """A Mixer: `write` and `read` are the two halves of its forward pass."""

    def __init__(self, builder: SublayerBuilder[SsmSpec]) -> None:
        spec, state, own = builder.whole, builder.whole.state, builder.own
        self._ops, self._buffers = builder.backend.ops, builder.buffers()
        self._backend, self._is_chunked = builder.backend, state.is_chunked
        self._groups, self._is_mamba = own.state.groups, spec.is_mamba
        groups, on_device = builder.part(state.groups, own.state.groups), builder.model.on_device

        def by_group(sources: Sequence[Rows]) -> list[tuple[str, range]]:
            """The kernels take each group's projections side by side."""
            return [(rows.tensor, rows.of_group(group)) for group in groups for rows in sources]

        def projection(*sources: Rows, is_dense: bool = False) -> Matrix:
            return concat(
                [builder.matrix(name, rows, is_dense) for name, rows in by_group(sources)]
            )

        def convolution(kind: str, *shape: int) -> Tensor:
            parts = by_group(spec.convolved)
            return torch.cat(
                [builder.tensor(f"{name}.{kind}", shape, rows) for name, rows in parts]
            )

        def by_head(name: str) -> Tensor:
            heads = builder.part(state.heads, own.state.heads)
            return on_device(builder.tensor(name, (state.heads,), heads, True), torch.float32)

        self._input = builder.linear(projection(*spec.qkv))
        self._gate = builder.linear(projection(spec.gate))
        self._step = builder.linear(
            concat([projection(rows, is_dense=True) for rows in spec.steps])
        )
        self.output = builder.linear(builder.matrix("out_proj"))

        taps = convolution("weight", state.channels, 1, state.taps)[:, 0].T
        self._taps, self._bias = on_device(taps, torch.float32), None
        if spec.convolution_has_bias:
            self._bias = on_device(convolution("bias", state.channels), torch.float32)
        rates, skips = by_head("A_log").exp(), by_head("D") if spec.is_mamba else None
        self._scan = ScanWeights(rates, by_head("dt_bias"), skips, spec.step_limits)

        if spec.is_mamba:  # Mamba norms each group, with weights of its own.
            self._norm_size = spec.output_size // state.groups
            columns = builder.part(spec.output_size, own.output_size)
            weight = builder.tensor("norm.weight", (spec.output_size,), columns)
        else:  # A delta net norms each head, with the same weights.
            self._norm_size = state.value_size
            weight = builder.tensor("norm.weight", (state.value_size,)).repeat(own.state.heads)
        self._norm = Norm(on_device(weight), spec.norm_epsilon)

    def write(self, x: Tensor, caches: Sequence[StateCache], batch: Batch) -> None:
        buffers = self._buffers
        convolved, mixed = buffers["convolved"][: len(x)], buffers["mixed"][: len(x)]
        projected, steps = self._input(buffers["projected"], x), self._step(buffers["steps"], x)
        self._ops.convolve(convolved, projected, self._taps, self._bias, caches[0], batch)
        grouped = convolved.unflatten(1, (self._groups, -1))
        if self._is_chunked and batch.has_prompts:
            chunked_scan(self._backend, mixed, grouped, steps, self._scan, caches[0], batch)
        else:
            self._ops.scan(mixed, grouped, steps, self._scan, caches[0], batch)

    def read(self, x: Tensor, caches: Sequence[StateCache], batch: Batch) -> Tensor:
        mixed, gates = self._buffers["mixed"][: len(x)], self._gate(self._buffers["gates"], x)
        self._ops.gated_norm(mixed, gates, self._norm, self._norm_size, self._is_mamba)
        return mixed
