"""The mixture of experts, in place of an MLP or beside one."""

import functools
from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.arguments import ExpertWork, Norm
from engine.distributed.expert_shard import ExpertShard, ExpertStack, first_experts
from engine.models.layers.base import Matrix
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.mlp import Mlp, input_matrix
from engine.models.spec import MlpSpec, MoeSpec, ParallelMoeSpec
from engine.quantization.weight import Weight

_Builder = SublayerBuilder[MoeSpec] | SublayerBuilder[ParallelMoeSpec]


def _load_experts(builder: _Builder, held: Sequence[int]) -> tuple[ExpertStack, ExpertStack]:
    """Returns the gate_up and the down matrices of some experts."""
    down = builder.whole.expert.output_name
    return _stack(builder, held, input_matrix), _stack(builder, held, lambda of: of.matrix(down))


def _stack(
    builder: _Builder, held: Sequence[int], read: Callable[[SublayerBuilder[MlpSpec]], Matrix]
) -> ExpertStack:
    spec, model, biases = builder.whole, builder.model, {}
    is_divided = bool(spec.slots_per_rank)

    def weight_of(index: int) -> Weight:
        expert = replace(spec.expert, name=f"{spec.expert.name}.{held[index]}")
        matrix = read(SublayerBuilder(model, builder.prefix, expert, spec.latent_size, is_divided))
        if matrix.bias is not None:
            biases[index] = matrix.bias
        return matrix.weight

    stack = (builder.divided_stack if is_divided else builder.stack)(len(held), weight_of)
    if not biases:
        return ExpertStack(stack, None)
    in_order = torch.stack([biases[index] for index in range(len(held))])
    return ExpertStack(stack, model.on_device(in_order, torch.float32))


class _SlicedExperts:
    """This rank's columns of every expert."""

    def __init__(self, builder: _Builder, scales: Tensor | None) -> None:
        self._matmul, self._buffers = builder.backend.matmul, builder.buffers()
        self._activation, self._scales = builder.whole.expert.activation, scales
        self._gate_up, self._down = _load_experts(builder, range(builder.whole.count))

    def __call__(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, adds: bool) -> None:
        gate_up, gated, outputs = (
            self._buffers[f"expert_{name}"][: len(x)] for name in ("gate_up", "gated", "outputs")
        )
        work = ExpertWork(
            gate_up,
            gated,
            outputs,
            activation=self._activation,
            gate_up_bias=self._gate_up.biases,
            down_bias=self._down.biases,
            scales=self._scales,
        )
        stacks = self._gate_up.matrices, self._down.matrices
        self._matmul.run_experts(out, x, stacks, ids, weights, work, adds)


class _DividedExperts:
    """Some whole experts. The replica's other ranks have the rest."""

    def __init__(self, builder: _Builder, scales: Tensor | None) -> None:
        spec, backend, experts = builder.whole, builder.backend, builder.model.experts
        assert experts is not None, "a spec with divided experts needs a replica that divides them"
        stacks = _load_experts(builder, first_experts(spec, experts.group))
        experts.add_layer(shard := ExpertShard(spec, backend, experts.group, *stacks, scales))
        self._runtime, self._run = backend.runtime, functools.partial(experts.run_experts, shard)

    def __call__(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, adds: bool) -> None:
        self._runtime.host_call(functools.partial(self._run, out, x, ids, weights, adds))


class FusedMoe:
    def __init__(self, builder: _Builder) -> None:
        spec, model = builder.whole, builder.model
        self._backend, self._buffers, self._spec = builder.backend, builder.buffers(), spec

        def by_expert(name: str) -> Tensor:
            values = builder.tensor(name, (spec.count,), is_exact=True)
            return model.on_device(values, torch.float32)

        # The router is read first, because its shape shows a wrong count of experts.
        self._router = builder.linear(builder.matrix(spec.router_name))
        scales = by_expert(spec.scales_name) if spec.scales_name else None
        experts = _DividedExperts if spec.slots_per_rank else _SlicedExperts
        self._run_experts = experts(builder, scales)
        self._bias = by_expert(spec.routing_bias_name) if spec.has_routing_bias else None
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
        latent_input = self._to_latent(buffers["latent_input"], x)
        self._run_experts(latents, latent_input, ids, weights, adds=False)
        # The projection is linear, so each rank may apply it to its own term of the all-reduce.
        if self._shared:
            ops.scale_add(out, 1.0, self._from_latent(buffers["expert_sum"], latents))
        else:
            self._from_latent(out, latents)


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
