"""The `triton` backend's norms, activations, expert routing and recurrence."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import Batch, Norm, ScanWeights, StateCache
from engine.backends.base import Ops
from engine.backends.triton.kernels import elementwise, experts, recurrent, rowwise
from engine.backends.triton.runtime import BLOCK, MOST_REGISTERS, TritonRuntime
from engine.models.spec import Activation, Routing

_SCAN_VALUES = 16  # Every value size is a multiple of this number.


def _state_rows(batch: Batch) -> tuple[Tensor | None, ...]:
    first_states = batch.states if batch.first_states is None else batch.first_states
    return batch.query_starts, batch.lengths, batch.states, first_states, batch.saved_states


class TritonOps(Ops):
    def __init__(self, runtime: TritonRuntime) -> None:
        self._runtime = runtime

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        tokens, width = out.shape
        block = next_power_of_2(width)
        self._runtime.launch(
            rowwise.add_norm,
            (tokens,),
            out,
            residual,
            delta,
            norm.weight,
            float(norm.epsilon),
            WIDTH=width,
            BLOCK=block,
            num_warps=max(1, min(16, block // 512)),
        )

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        tokens, width = out.shape
        grid = (tokens, cdiv(width, BLOCK))
        self._runtime.launch(rowwise.gated_activation, grid, out, gate_up, WIDTH=width, BLOCK=BLOCK)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        torch.index_select(x, 0, indices, out=out)

    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        tokens, count = logits.shape
        groups, kept = (rule.groups, rule.kept_groups) if rule.kept_groups < rule.groups else (1, 1)
        self._runtime.launch(
            experts.route,
            (tokens,),
            ids,
            weights,
            logits,
            bias,
            float(rule.scale),
            CHOSEN=ids.shape[1],
            GROUPS=groups,
            KEPT_GROUPS=kept,
            GROUP_SIZE=count // groups,
            NORMALISES=rule.normalises,
            num_warps=1 if count <= 512 else 4,  # One warp finds a maximum without a barrier.
        )

    def sum_choices(self, out: Tensor, outputs: Tensor, weights: Tensor) -> None:
        self.sum_experts(out, outputs, weights, adds=True)

    def sum_experts(
        self,
        out: Tensor,
        outputs: Tensor,
        weights: Tensor,
        adds: bool,
        by_expert: tuple[Tensor | None, ...] = (None, None, None),
    ) -> None:
        """`by_expert` has the choices' ids, and the experts' biases and scales."""
        (tokens, chosen), width = weights.shape, outputs.shape[-1]
        arguments = (out, outputs, weights, *by_expert, chosen, width, int(adds))
        grid = (tokens, cdiv(width, BLOCK))
        self._runtime.launch(experts.sum_experts, grid, *arguments, BLOCK=BLOCK)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        tokens, width = x.shape
        grid, is_wide = (tokens, cdiv(width, BLOCK)), gate.shape[1] > 1
        self._runtime.launch(
            rowwise.sigmoid_gate, grid, x, gate, width, IS_WIDE=is_wide, BLOCK=BLOCK
        )

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        self._convolve((out, x, taps, bias), cache, batch, has_silu=True)

    def short_convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        self._convolve((out, x, taps, bias), cache, batch, has_silu=False)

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
        self._runtime.launch(
            recurrent.scan,
            (len(batch.lengths), spec.heads * spec.value_size // _SCAN_VALUES),
            out,
            x,
            gates,
            weights.rates,
            weights.step_biases,
            weights.skips,
            cache.memories,
            *_state_rows(batch),
            *map(float, weights.step_limits),
            GROUPS=spec.groups,
            HEADS=spec.heads,
            KEY_SIZE=spec.key_size,
            VALUE_SIZE=spec.value_size,
            VALUES=_SCAN_VALUES,
            # A token waits for the one before, and within one warp its sums need no barrier.
            num_warps=cdiv(spec.key_size, 128),
        )

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, size: int, gates_first: bool) -> None:
        tokens, width = x.shape
        block = next_power_of_2(size)
        parts = min(cdiv(BLOCK, block), next_power_of_2(width // size))
        self._runtime.launch(
            rowwise.gated_norm,
            (tokens, cdiv(width, parts * size)),
            x,
            gate,
            norm.weight,
            width,
            float(norm.epsilon),
            SIZE=size,
            PARTS=parts,
            GATES_FIRST=gates_first,
            num_warps=max(4, min(16, block // 512)),
        )

    def activate(
        self,
        out: Tensor,
        x: Tensor,
        activation: Activation,
        bias: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> None:
        """For experts, each row of x first gets the row of `bias` that `ids` names."""
        rows, width = out.shape
        self._runtime.launch(
            elementwise.activate,
            (rows, cdiv(width, BLOCK)),
            out,
            x,
            bias,
            ids,
            width,
            float(activation.alpha),
            float(activation.limit),
            FUNCTION=activation.function,
            INPUTS=activation.inputs,
            BLOCK=BLOCK,
        )

    def scale_add(self, x: Tensor, scale: float, y: Tensor | None = None) -> None:
        self._update("scale_add", x, y, scale)

    def multiply(self, x: Tensor, y: Tensor) -> None:
        self._update("multiply", x, y, 1)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._update("soft_cap", logits, None, cap)

    def sum_squares(self, out: Tensor, x: Tensor, columns: range) -> None:
        where = (x.shape[1], columns.start, len(columns))
        self._runtime.launch(elementwise.sum_squares, (len(x),), out, x, *where, BLOCK=BLOCK)

    def norm_by_squares(
        self, x: Tensor, columns: range, squares: Tensor, count: int, norm: Norm
    ) -> None:
        grid, where = (len(x), cdiv(len(columns), BLOCK)), (x.shape[1], columns.start, len(columns))
        arguments = (x, squares, norm.weight, *where, count, float(norm.epsilon))
        self._runtime.launch(elementwise.norm_by_squares, grid, *arguments, BLOCK=BLOCK)

    def _update(self, rule: str, x: Tensor, y: Tensor | None, scalar: float) -> None:
        tokens, width = x.shape
        grid, arguments = (tokens, cdiv(width, BLOCK)), (x, y, width, float(scalar))
        self._runtime.launch(elementwise.update, grid, *arguments, RULE=rule, BLOCK=BLOCK)

    def _convolve(
        self, tensors: tuple[Tensor | None, ...], cache: StateCache, batch: Batch, has_silu: bool
    ) -> None:
        channels, block = cache.spec.channels, BLOCK // 8
        self._runtime.launch(
            recurrent.convolve,
            (len(batch.lengths), cdiv(channels, block)),
            *tensors,
            cache.inputs,
            *_state_rows(batch),
            channels,
            HAS_SILU=has_silu,
            TAPS=cache.spec.taps,
            TOKENS=8,
            BLOCK=block,
            maxnreg=MOST_REGISTERS,
        )
