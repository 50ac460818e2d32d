"""The gated MLP, alone or as a mixture of experts."""

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.arguments import ExpertWork
from engine.models.layers.base import Matrix, concat
from engine.models.layers.builder import SublayerBuilder
from engine.models.spec import MlpSpec, MoeSpec


def _gate_up(builder: SublayerBuilder[MlpSpec]) -> Matrix:
    return concat([builder.matrix("gate_proj"), builder.matrix("up_proj")])


class Mlp:
    def __init__(self, builder: SublayerBuilder[MlpSpec]) -> None:
        self._ops, self._buffers = builder.backend.ops, builder.buffers()
        self._gate_up = builder.linear(_gate_up(builder))
        self._down = builder.linear(builder.matrix("down_proj"))

    def __call__(self, out: Tensor, x: Tensor) -> None:
        gated = self._buffers["gated"][: len(x)]
        self._ops.gated_activation(gated, self._gate_up(self._buffers["gate_up"], x))
        self._down(out, gated)


class FusedMoe:
    def __init__(self, builder: SublayerBuilder[MoeSpec]) -> None:
        spec, model = builder.whole, builder.model
        self._backend, self._buffers, self._routing = (
            builder.backend,
            builder.buffers(),
            spec.routing,
        )
        # The router is read first, because its shape shows a wrong count of experts.
        self._router = builder.linear(builder.matrix("gate"))

        def expert(index: int) -> SublayerBuilder[MlpSpec]:
            numbered = replace(spec.expert, name=f"{spec.expert.name}.{index}")
            return SublayerBuilder(model, builder.prefix, numbered)

        self._stacks = (
            builder.stack(spec.count, lambda index: _gate_up(expert(index)).weight),
            builder.stack(spec.count, lambda index: expert(index).matrix("down_proj").weight),
        )
        self._bias = self._shared = self._shared_gate = None
        if spec.has_routing_bias:
            bias = builder.tensor("gate.e_score_correction_bias", (spec.count,), is_exact=True)
            self._bias = model.on_device(bias, torch.float32)
        if spec.shared:
            self._shared = Mlp(SublayerBuilder(model, builder.prefix, spec.shared))
        if spec.shared_gate:
            self._shared_gate = builder.linear(builder.matrix(spec.shared_gate))

    def __call__(self, out: Tensor, x: Tensor) -> None:
        ops, buffers = self._backend.ops, self._buffers
        ids, weights, gate_up, gated, outputs = (
            buffers[f"expert_{name}"][: len(x)]
            for name in ("ids", "weights", "gate_up", "gated", "outputs")
        )
        logits = self._router(buffers["expert_logits"], x)
        ops.route(ids, weights, logits, self._bias, self._routing)
        if self._shared:
            self._shared(out, x)
        if self._shared_gate:
            ops.sigmoid_gate(out, self._shared_gate(buffers["shared_gates"], x))
        work, adds = ExpertWork(gate_up, gated, outputs), self._shared is not None
        self._backend.matmul.run_experts(out, x, self._stacks, ids, weights, work, adds)
