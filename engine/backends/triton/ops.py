"""LayerOps on the Triton kernels. As in backend.py, a grid follows from shapes alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.interface import Batch
from engine.backends.ops import ExpertWork, LatentCache, LayerOps, ScanWeights, StateCache
from engine.backends.triton.kernels import experts, latent, recurrent, rowwise
from engine.backends.triton.launcher import BLOCK, Launcher
from engine.backends.triton.tiling import tile_experts, tile_latent_attention
from engine.models.spec import Routing

_SCAN_VALUES = 16  # Every value size is a multiple of it.


class TritonOps(Launcher, LayerOps):
    """A stack is one [count, outputs, depth] tensor."""

    def prepare_stack(self, count: int, read: Callable[[int], Tensor]) -> Any:
        first = read(0)
        stack = first.new_empty((count, *first.shape), device=self.device)
        for index in range(count):
            stack[index] = read(index) if index else first
        return stack

    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        torch.bmm(x.transpose(0, 1), stack.mT, out=out.transpose(0, 1))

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
        (tokens, chosen), pairs = ids.shape, ids.numel()
        count, hidden, inner = stacks[1].shape
        tiling = tile_experts(count, pairs, x.element_size())
        # In powers of two, so that a step that is longer than the warm-up's seldom outgrows them.
        order = self._workspace("order", next_power_of_2(pairs), torch.int32)
        tiles = self._workspace("tiles", next_power_of_2(3 * tiling.tiles), torch.int32)
        arguments = (order, tiles, ids, pairs, tiling.pairs)
        self._launch(experts.group_pairs, (count,), *arguments, BLOCK=BLOCK)
        for is_gated, tensors, sharing, width, depth in (
            (True, (work.gated, x, stacks[0]), chosen, inner, hidden),
            (False, (work.outputs, work.gated, stacks[1]), 1, hidden, inner),
        ):
            columns = tiling.columns // 2 if is_gated else tiling.columns
            self._launch(
                experts.expert_linear,
                (tiling.tiles * cdiv(width, columns),),
                *(*tensors, order, tiles, sharing, width, depth),
                GATED=is_gated,
                PAIRS=tiling.pairs,
                COLUMNS=columns,
                DEPTH=tiling.depth,
                WIDEN=self._widens(x.dtype),
                num_stages=tiling.stages,
            )
        self._launch(
            experts.sum_experts,
            (tokens, cdiv(hidden, BLOCK)),
            *(out, work.outputs, weights, chosen, hidden, int(adds)),
            BLOCK=BLOCK,
        )

    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        tokens, count = logits.shape
        groups, kept = (rule.groups, rule.kept_groups) if rule.kept_groups < rule.groups else (1, 1)
        self._launch(
            experts.route,
            (tokens,),
            *(ids, weights, logits, bias, float(rule.scale)),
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
        self._launch(rowwise.sigmoid_gate, grid, x, gate, width, IS_WIDE=is_wide, BLOCK=BLOCK)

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
        tokens, heads, rotary_size = rotary_queries.shape
        block = min(next_power_of_2(heads), 2 * BLOCK // next_power_of_2(rotary_size))
        self._launch(
            latent.latent_write,
            (tokens, cdiv(heads, block)),
            *(rotary_queries, latents, cache.latents, cos_sin, gain, batch.positions, batch.slots),
            float(epsilon),
            HEADS=heads,
            RANK=cache.spec.rank,
            ROTARY=rotary_size,
            BLOCK=block,
        )

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
    ) -> None:
        spec, (tokens, heads, rank) = cache.spec, out.shape
        rows, table_width = batch.block_tables.shape
        tiling = tile_latent_attention(spec, heads, rows, tokens, self.streams.processors)
        with self._merging(out, rank, tiling) as outputs:
            self._launch(
                latent.latent_attention,
                (tiling.tiles * cdiv(heads, tiling.queries), tiling.splits),
                *(*outputs, queries, rotary_queries, cache.latents),
                *(batch.query_starts, batch.lengths, batch.block_tables, rows, table_width),
                scale * math.log2(math.e),
                HEADS=heads,
                RANK=rank,
                ROTARY=spec.rotary_size,
                BLOCK_SIZE=cache.latents.shape[1],
                QUERIES=tiling.queries,
                KEYS=tiling.keys,
                WIDEN=self._widens(queries.dtype),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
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
        self._launch(
            recurrent.convolve,
            (len(batch.lengths), cdiv(channels, block)),
            *(out, x, taps, bias, cache.inputs),
            *(batch.query_starts, batch.lengths, batch.states, channels),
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
        self._launch(
            recurrent.scan,
            (len(batch.lengths), spec.heads * spec.value_size // _SCAN_VALUES),
            *(out, x, gates, weights.rates, weights.step_biases, weights.skips, cache.memories),
            *(batch.query_starts, batch.lengths, batch.states, *map(float, weights.step_limits)),
            GROUPS=spec.groups,
            HEADS=spec.heads,
            KEY_SIZE=spec.key_size,
            VALUE_SIZE=spec.value_size,
            VALUES=_SCAN_VALUES,
            # A token waits for the one before, and within one warp its sums need no barrier.
            num_warps=cdiv(spec.key_size, 128),
        )

    def gated_norm(
        self, x: Tensor, gate: Tensor, gain: Tensor, size: int, epsilon: float, gates_first: bool
    ) -> None:
        tokens, width = x.shape
        block = next_power_of_2(size)
        parts = min(cdiv(BLOCK, block), next_power_of_2(width // size))
        self._launch(
            rowwise.gated_norm,
            (tokens, cdiv(width, parts * size)),
            *(x, gate, gain, width, float(epsilon)),
            SIZE=size,
            PARTS=parts,
            GATES_FIRST=gates_first,
            num_warps=max(4, min(16, block // 512)),
        )
