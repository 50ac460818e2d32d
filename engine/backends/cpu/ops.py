"""The `cpu` backend's kernels for experts, latent attention and recurrent state.

As in backend.py, each method lays its arguments out as its kernel's struct in csrc/ has them.
"""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from engine.backends.interface import Batch
from engine.backends.ops import ExpertWork, LatentCache, LayerOps, ScanWeights, StateCache
from engine.models.spec import Routing

Argument = Tensor | int | float | None


class Stack(NamedTuple):
    packed: Tensor  # Each matrix as `prepare_weight` leaves it, end to end.
    matrices: int
    outputs: int
    depth: int


def _latent_arguments(cache: LatentCache) -> tuple[Argument, ...]:
    return cache.latents, cache.spec.rank, cache.spec.rotary_size, cache.latents.shape[1]


def _state_rows(batch: Batch) -> tuple[Argument, ...]:
    assert batch.states is not None
    return batch.query_starts, batch.lengths, batch.states, len(batch.lengths)


def _width(x: Tensor) -> int:
    return math.prod(x.shape[1:])


class CpuOps(LayerOps):
    @abstractmethod
    def _call(self, kernel: str, *arguments: Argument) -> None: ...

    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        self._call("head_linear", *stack, out, x, len(x))

    def run_experts(
        self,
        out: Tensor,
        x: Tensor,
        stacks: tuple[Any, Any],
        ids: Tensor,
        weights: Tensor,
        work: ExpertWork,
        adds: bool,
    ) -> None:
        # The rows of `work` are in the order of experts. The activation happens as the second
        # product loads its input, so `work.gated` is not needed.
        gate_up, down = stacks
        choices = (ids, *ids.shape, down.matrices)
        self._call("expert_linear", *gate_up, *choices, work.gate_up, x, False)
        self._call("expert_linear", *down, *choices, work.outputs, work.gate_up, True)
        self._call("sum_experts", *choices, out, work.outputs, weights, down.outputs, adds)

    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        rules = (rule.groups, rule.kept_groups, rule.normalises, float(rule.scale))
        self._call("route", ids, weights, logits, bias, *logits.shape, ids.shape[1], *rules)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._call("sigmoid_gate", x, gate, len(x), _width(x), _width(gate))

    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cos_sin: Tensor,
        gain: Tensor,
        epsilon: float,
        cache: LatentCache,
        batch: Batch,
    ) -> None:
        tensors = (rotary_queries, latents, cos_sin, gain, batch.positions, batch.slots)
        scalars = (*rotary_queries.shape[:2], float(epsilon))
        self._call("latent_write", *_latent_arguments(cache), *tensors, *scalars)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
    ) -> None:
        tables = batch.block_tables
        tensors = (out, queries, rotary_queries, batch.query_starts, batch.lengths, tables)
        scalars = (*tables.shape, queries.shape[1], float(scale))
        self._call("latent_attention", *_latent_arguments(cache), *tensors, *scalars)

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        self._call("convolve", *_state_rows(batch), out, x, taps, bias, cache.inputs, *taps.shape)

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

    def gated_norm(
        self, x: Tensor, gate: Tensor, gain: Tensor, size: int, epsilon: float, gates_first: bool
    ) -> None:
        scalars = (len(x), _width(x), size, gates_first, float(epsilon))
        self._call("gated_norm", x, gate, gain, *scalars)
