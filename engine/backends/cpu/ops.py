"""The `cpu` backend's norms, activations, expert routing and recurrence."""

import math
from typing import get_args

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Norm, ScanWeights, StateCache
from engine.backends.base import Ops
from engine.backends.cpu.runtime import Argument, CpuRuntime
from engine.models.spec import Activation, Routing
from engine.models.spec.activation import ActivationFunction


def _state_rows(batch: Batch) -> tuple[Argument, ...]:
    assert batch.states is not None
    states = batch.states, batch.first_states, batch.saved_states
    return batch.query_starts, batch.lengths, *states, len(batch.lengths)


def activation_arguments(activation: Activation) -> tuple[Argument, ...]:
    function = get_args(ActivationFunction).index(activation.function)
    return function, activation.is_gated, float(activation.alpha), float(activation.limit)


def _width(x: Tensor) -> int:
    return math.prod(x.shape[1:])


class CpuOps(Ops):
    def __init__(self, runtime: CpuRuntime) -> None:
        self._call = runtime.call

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._call("add_norm", out, residual, delta, norm.weight, *out.shape, float(norm.epsilon))

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        self._call("gated_activation", out, gate_up, *out.shape)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._call("select_rows", out, x, indices, *out.shape)

    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        rules = (rule.groups, rule.kept_groups, rule.normalises, float(rule.scale))
        self._call("route", ids, weights, logits, bias, *logits.shape, ids.shape[1], *rules)

    def sum_choices(self, out: Tensor, outputs: Tensor, weights: Tensor) -> None:
        # The kernel takes its rows sorted by expert. If there is only one, they stay in order.
        choices = (torch.zeros(weights.shape, dtype=torch.int32), *weights.shape, 1)
        self._call("sum_experts", *choices, out, outputs, weights, out.shape[1], True, None, None)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._call("sigmoid_gate", x, gate, len(x), _width(x), _width(gate))

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        tensors = (out, x, taps, bias, cache.inputs)
        self._call("convolve", *_state_rows(batch), *tensors, *taps.shape, True)

    def short_convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        tensors = (out, x, taps, bias, cache.inputs)
        self._call("convolve", *_state_rows(batch), *tensors, *taps.shape, False)

    def scan(
        self,
        out: Tensor,
        x: Tensor,
        gates: Tensor,
        weights: ScanWeights,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        spec = cache.spec
        tensors = (out, x, gates, weights.rates, weights.step_biases, weights.skips, cache.memories)
        sizes = (spec.groups, spec.heads, spec.key_size, spec.value_size, _width(gates))
        self._call("scan", *_state_rows(batch), *tensors, *sizes, *map(float, weights.step_limits))

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, size: int, gates_first: bool) -> None:
        scalars = (len(x), _width(x), size, gates_first, float(norm.epsilon))
        self._call("gated_norm", x, gate, norm.weight, *scalars)

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        self._call("activate", *activation_arguments(activation), out, x, *out.shape)

    def scale_add(self, x: Tensor, scale: float, y: Tensor | None = None) -> None:
        self._call("scale_add", x, y, *x.shape, float(scale))

    def multiply(self, x: Tensor, y: Tensor) -> None:
        self._call("multiply", x, y, *x.shape)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._call("soft_cap", logits, None, *logits.shape, float(cap))

    def sum_squares(self, out: Tensor, x: Tensor, columns: range) -> None:
        self._call("sum_squares", x, out, *x.shape, columns.start, columns.stop)

    def norm_by_squares(
        self, x: Tensor, columns: range, squares: Tensor, count: int, norm: Norm
    ) -> None:
        where = (x, squares, *x.shape, columns.start, columns.stop)
        self._call("norm_by_squares", *where, norm.weight, count, float(norm.epsilon))
