"""The `triton` backend's norms, activations, expert routing and recurrence."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import Batch, Norm, ScanWeights, StateCache
from engine.backends.base import Ops
from engine.backends.triton.kernels import experts, recurrent, rowwise
from engine.backends.triton.runtime import BLOCK, TritonRuntime
from engine.models.spec import Routing

_SCAN_VALUES = 16  # Every value size is a multiple of this number.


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
        channels, block = cache.spec.channels, BLOCK // 8
        self._runtime.launch(
            recurrent.convolve,
            (len(batch.lengths), cdiv(channels, block)),
            out,
            x,
            taps,
            bias,
            cache.inputs,
            batch.query_starts,
            batch.lengths,
            batch.states,
            channels,
            TAPS=cache.spec.taps,
            TOKENS=8,
            BLOCK=block,
        )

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
            batch.query_starts,
            batch.lengths,
            batch.states,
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
