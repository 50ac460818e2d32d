"""A short convolution and a scan: Mamba 2, or a gated delta net."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.backends.interface import Batch
from engine.backends.ops import ScanWeights, StateCache
from engine.models.layers.builder import LayerBuilder
from engine.models.spec import Recurrence, Rows


class Ssm:
    def __init__(self, builder: LayerBuilder, prefix: str, rule: Recurrence) -> None:
        state, hidden, groups = (
            rule.state,
            builder.spec.hidden_size,
            builder.part(rule.state.groups),
        )
        heads = state.heads // state.groups  # Of a group, as the next two are.
        values = heads * state.value_size
        qkv = (state.key_size, state.key_size, values)
        self._kernels, self._epsilon = builder.kernels, builder.spec.norm_epsilon
        self._groups, self._is_mamba = len(groups), rule.is_mamba

        def gather(
            sources: Sequence[Rows], sizes: Sequence[int], read: Callable[[Rows, range], Tensor]
        ) -> Tensor:
            """Group by group, as the kernels take them."""
            return torch.cat(
                [
                    read(rows, range(first := rows.first + group * rows.stride, first + size))
                    for group in groups
                    for rows, size in zip(sources, sizes, strict=True)
                ]
            )

        def projection(rows: Rows, cut: range) -> Tensor:
            return builder.rows(prefix + rows.tensor, (rows.total, hidden), cut, rule.has_bias)

        def taps(rows: Rows, cut: range) -> Tensor:
            return builder.read(f"{prefix}{rows.tensor}.weight", (rows.total, 1, state.taps), cut)[
                :, 0
            ]

        def bias(rows: Rows, cut: range) -> Tensor:
            return builder.read(f"{prefix}{rows.tensor}.bias", (rows.total,), cut)

        def by_head(name: str) -> Tensor:
            exact = builder.read(
                prefix + name, (state.heads,), builder.part(state.heads), is_exact=True
            )
            return builder.vector(exact, torch.float32)

        self._input = builder.linear([gather(rule.inputs[:3], qkv, projection)], rule.has_bias)
        self._gate = builder.linear([gather(rule.inputs[3:4], [values], projection)], rule.has_bias)
        steps = [gather([rows], [heads], projection) for rows in rule.inputs[4:]]
        self._step = builder.linear(steps, rule.has_bias)
        self._taps = builder.vector(gather(rule.convolved, qkv, taps).T, torch.float32)
        self._bias = None
        if rule.convolution_has_bias:
            self._bias = builder.vector(gather(rule.convolved, qkv, bias), torch.float32)
        skips = by_head("D") if rule.is_mamba else None
        self._scan = ScanWeights(
            by_head("A_log").exp(), by_head("dt_bias"), skips, rule.step_limits
        )
        # Mamba norms each group, with gains of its own. A delta net norms each head alike.
        name, width = prefix + "norm.weight", len(groups) * values
        self._norm_size = values if rule.is_mamba else state.value_size
        if rule.is_mamba:
            gain = builder.read(name, (state.groups * values,), builder.part(state.groups, values))
        else:
            gain = builder.read(name, (state.value_size,)).repeat(len(groups) * heads)
        self._gain = builder.vector(gain)
        self.output = builder.output(prefix + "out_proj", state.groups, values, rule.has_bias)

        channels = self._taps.shape[1]
        self._projected, self._convolved = (
            builder.buffer(n, channels) for n in ("inputs", "convolved")
        )
        self._steps = builder.buffer("steps", sum(map(len, steps)), dtype=torch.float32)
        self._mixed, self._gates = builder.buffer("mixed", width), builder.buffer("gates", width)

    def write(self, x: Tensor, cache: StateCache, batch: Batch) -> None:
        convolved, mixed = self._convolved[: len(x)], self._mixed[: len(x)]
        projected, steps = self._input(self._projected, x), self._step(self._steps, x)
        self._kernels.convolve(convolved, projected, self._taps, self._bias, cache, batch)
        grouped = convolved.unflatten(1, (self._groups, -1))
        self._kernels.scan(mixed, grouped, steps, self._scan, cache, batch)

    def read(self, x: Tensor, cache: StateCache, batch: Batch) -> Tensor:
        mixed, gates = self._mixed[: len(x)], self._gate(self._gates, x)
        self._kernels.gated_norm(
            mixed, gates, self._gain, self._norm_size, self._epsilon, self._is_mamba
        )
        return mixed
