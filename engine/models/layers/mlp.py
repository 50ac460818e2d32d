"""The gated MLP, alone or as a mixture of experts. Each rank has some columns of every one."""

import torch
from torch import Tensor

from engine.backends.ops import ExpertWork
from engine.models.layers.builder import LayerBuilder
from engine.models.spec import ExpertSpec


def _gate_and_up(builder: LayerBuilder, prefix: str, inner: int, has_bias: bool) -> list[Tensor]:
    shape, part = (inner, builder.spec.hidden_size), builder.part(inner)
    return [builder.rows(prefix + name, shape, part, has_bias) for name in ("gate_proj", "up_proj")]


class Mlp:
    def __init__(self, builder: LayerBuilder, prefix: str, inner: int) -> None:
        has_bias, width = builder.spec.traits.mlp_bias, len(builder.part(inner))
        self._ops = builder.backend
        self._gate_up = builder.linear(_gate_and_up(builder, prefix, inner, has_bias), has_bias)
        self._down = builder.output(prefix + "down_proj", inner, 1, has_bias)
        self._both, self._gated = (
            builder.buffer("gate_up", 2 * width),
            builder.buffer("gated", width),
        )

    def __call__(self, out: Tensor, x: Tensor) -> None:
        gated = self._gated[: len(x)]
        self._ops.gated_activation(gated, self._gate_up(self._both, x))
        self._down(out, gated)


class FusedMoe:
    def __init__(self, builder: LayerBuilder, prefix: str, spec: ExpertSpec) -> None:
        hidden, inner, part = (
            builder.spec.hidden_size,
            spec.inner_size,
            builder.part(spec.inner_size),
        )
        self._kernels, self._routing = builder.kernels, spec.routing

        def gate_up(expert: int) -> Tensor:
            return torch.cat(_gate_and_up(builder, f"{prefix}experts.{expert}.", inner, False))

        def down(expert: int) -> Tensor:
            name = f"{prefix}experts.{expert}.down_proj.weight"
            return builder.read(name, (hidden, inner), None, part).contiguous()

        stack = builder.kernels.prepare_stack
        self._stacks = stack(spec.count, gate_up), stack(spec.count, down)
        self._router = builder.linear([builder.read(prefix + "gate.weight", (spec.count, hidden))])
        self._bias = self._shared = self._shared_gate = None
        if spec.has_bias:
            bias = builder.read(
                prefix + "gate.e_score_correction_bias", (spec.count,), is_exact=True
            )
            self._bias = builder.vector(bias, torch.float32)
        if spec.shared_size:
            self._shared = Mlp(builder, f"{prefix}{spec.shared_name}.", spec.shared_size)
        if spec.shared_size and spec.shared_has_gate:
            name = f"{prefix}{spec.shared_name}_gate.weight"
            self._shared_gate = builder.linear([builder.read(name, (1, hidden))])

        self._logits = builder.buffer("expert_logits", spec.count, dtype=torch.float32)
        self._ids = builder.buffer("expert_ids", spec.chosen, dtype=torch.int32)
        self._weights = builder.buffer("expert_weights", spec.chosen, dtype=torch.float32)
        self._gates = builder.buffer("shared_gates", 1)
        widths = {"gate_up": 2 * len(part), "gated": len(part), "outputs": hidden}
        self._work = [builder.buffer(name, spec.chosen, width) for name, width in widths.items()]

    def __call__(self, out: Tensor, x: Tensor) -> None:
        ids, weights, kernels = self._ids[: len(x)], self._weights[: len(x)], self._kernels
        kernels.route(ids, weights, self._router(self._logits, x), self._bias, self._routing)
        if self._shared:
            self._shared(out, x)
        if self._shared_gate:
            kernels.sigmoid_gate(out, self._shared_gate(self._gates, x))
        work = ExpertWork(*(buffer[: len(x)] for buffer in self._work))
        kernels.run_experts(out, x, self._stacks, ids, weights, work, self._shared is not None)
