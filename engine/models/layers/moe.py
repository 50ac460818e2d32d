"""The mixture of experts, in place of an MLP or beside one."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.arguments import ExpertWork, Norm
from engine.models.layers.base import Matrix
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.mlp import Mlp, input_matrix
from engine.models.spec import MlpSpec, MoeSpec, ParallelMoeSpec
from engine.quantization.weight import Weight

_Builder = SublayerBuilder[MoeSpec] | SublayerBuilder[ParallelMoeSpec]


def _stack(
    builder: _Builder, read: Callable[[SublayerBuilder[MlpSpec]], Matrix]
) -> tuple[Any, Tensor | None]:
    """Loads one matrix of every expert. Returns their stack, and their biases if they have any."""
    spec, biases = builder.whole, {}

    def weight_of(index: int) -> Weight:
        numbered = replace(spec.expert, name=f"{spec.expert.name}.{index}")
        matrix = read(SublayerBuilder(builder.model, builder.prefix, numbered, spec.latent_size))
        if matrix.bias is not None:
            biases[index] = matrix.bias
        return matrix.weight

    stack = builder.stack(spec.count, weight_of)
    if not biases:
        return stack, None
    in_order = torch.stack([biases[index] for index in range(spec.count)])
    return stack, builder.model.on_device(in_order, torch.float32)


class FusedMoe:
    def __init__(self, builder: _Builder) -> None:
        spec, model = builder.whole, builder.model
        self._backend, self._buffers, self._spec = builder.backend, builder.buffers(), spec

        def by_expert(name: str) -> Tensor:
            values = builder.tensor(name, (spec.count,), is_exact=True)
            return model.on_device(values, torch.float32)

        # The router is read first, because its shape shows a wrong count of experts.
        self._router = builder.linear(builder.matrix(spec.router_name))
        gate_up, self._gate_up_bias = _stack(builder, input_matrix)
        down, self._down_bias = _stack(builder, lambda of: of.matrix(spec.expert.output_name))
        self._stacks = gate_up, down
        self._bias = by_expert(spec.routing_bias_name) if spec.has_routing_bias else None
        self._scales = by_expert(spec.scales_name) if spec.scales_name else None
        self._shared = self._shared_gate = None
        if spec.shared:
            self._shared = Mlp(SublayerBuilder(model, builder.prefix, spec.shared))
        if spec.shared_gate:
            self._shared_gate = builder.linear(builder.matrix(spec.shared_gate))
        if spec.latent_size:
            self._to_latent = builder.linear(builder.matrix("fc1_latent_proj"))
            self._from_latent = builder.linear(builder.matrix("fc2_latent_proj"))

    def __call__(self, out: Tensor, x: Tensor, router_input: Tensor | None = None) -> None:
        ops, buffers = self._backend.ops, self._buffers
        ids, weights = buffers["expert_ids"][: len(x)], buffers["expert_weights"][: len(x)]
        logits = self._router(buffers["expert_logits"], x if router_input is None else router_input)
        ops.route(ids, weights, logits, self._bias, self._spec.routing)
        if self._shared:
            self._shared(out, x)
        if self._shared_gate:
            ops.sigmoid_gate(out, self._shared_gate(buffers["shared_gates"], x))
        if not self._spec.latent_size:
            self._run_experts(out, x, ids, weights, adds=self._shared is not None)
            return
        latents = buffers["latent_sum"][: len(x)]
        self._run_experts(latents, self._to_latent(buffers["latent_input"], x), ids, weights)
        # The projection is linear, so each rank may apply it to its own term of the all-reduce.
        if self._shared:
            ops.scale_add(out, 1.0, self._from_latent(buffers["expert_sum"], latents))
        else:
            self._from_latent(out, latents)

    def _run_experts(
        self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, adds: bool = False
    ) -> None:
        gate_up, gated, outputs = (
            self._buffers[f"expert_{name}"][: len(x)] for name in ("gate_up", "gated", "outputs")
        )
        work = ExpertWork(
            gate_up,
            gated,
            outputs,
            activation=self._spec.expert.activation,
            gate_up_bias=self._gate_up_bias,
            down_bias=self._down_bias,
            scales=self._scales,
        )
        self._backend.matmul.run_experts(out, x, self._stacks, ids, weights, work, adds)


class ParallelMoe:
    def __init__(self, builder: SublayerBuilder[ParallelMoeSpec]) -> None:
        spec, hidden = builder.whole, builder.model.spec.hidden_size
        self._ops, self._collectives = builder.backend.ops, builder.model.collectives
        self._buffers, self._experts = builder.buffers(), FusedMoe(builder)
        self._input_norm = builder.norm(spec.input_norm, hidden)
        self._output_norm = builder.norm(spec.output_norm, hidden)
        self._mlp_output_norm = builder.norm(spec.mlp_output_norm, hidden)
        weight = builder.tensor("router.scale", (hidden,), is_exact=True) * hidden**-0.5
        self._router_norm = Norm(builder.model.on_device(weight), spec.input_norm.epsilon)

    def __call__(self, mlp_output: Tensor, residual: Tensor) -> None:
        """Turns `mlp_output`, which all ranks have summed, into the result of both."""
        router_input, x, out = (
            self._buffers[name][: len(residual)]
            for name in ("router_input", "expert_input", "expert_sum")
        )
        self._ops.add_norm(router_input, residual, None, self._router_norm)
        self._ops.add_norm(x, residual, None, self._input_norm)
        self._experts(out, x, router_input)
        self._collectives.all_reduce(out)
        self._ops.add_norm(out, out, None, self._output_norm)
        self._ops.add_norm(mlp_output, mlp_output, None, self._mlp_output_norm)
        self._ops.scale_add(mlp_output, 1.0, out)
