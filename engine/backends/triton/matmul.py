"""The `triton` backend's matrix products: cuBLAS through torch, and kernels for the rest.

Under `batch_invariant`, a kernel takes cuBLAS's place too.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import ExpertWork, LoraWeights
from engine.backends.base import Matmul
from engine.backends.triton.kernels import experts, grouping, linear, lora
from engine.backends.triton.ops import TritonOps
from engine.backends.triton.quantized import Pairs, QuantizedStack, pack_stack
from engine.backends.triton.runtime import BLOCK, MOST_REGISTERS, TritonRuntime
from engine.models.spec import SWIGLU
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.weight import Weight

# Up to this many blocks of pairs, one launch that scans them all is quicker than two that sort.
_SCANNED_BLOCKS = 4
# A LoRA tile has the fewest tokens and ranks that tensor cores take. Its first product has few
# results, so programs divide the depth.
_LORA_TILE, _LORA_SPLIT, _LORA_COLUMNS = 16, 1024, 128


class TritonMatmul(Matmul):
    """A dense stack is one [count, outputs, depth] tensor. A quantised matrix is a stack of one."""

    def __init__(self, runtime: TritonRuntime, dtype: torch.dtype) -> None:
        self._runtime, self._dtype, self._device = runtime, dtype, runtime.device
        self._ops = TritonOps(runtime)

    def prepare_weight(self, weight: Weight) -> Any:
        if isinstance(weight, QuantizedWeight):
            return self.prepare_stack(1, lambda _: weight)
        return weight.dequantize(self._dtype).to(self._device, copy=True)

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        if isinstance(weight, QuantizedStack):
            weight.multiply(out, x, bias)
        elif self._runtime.tilings.is_invariant:
            self._dense_linear(out, x, weight, bias)
        elif out.dtype != x.dtype:
            self._runtime.wide_product(out, x, weight.t())
            if bias is not None:
                out += bias
        elif bias is None:
            torch.mm(x, weight.t(), out=out)
        else:
            torch.addmm(bias, x, weight.t(), out=out)

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        if isinstance(weight, QuantizedStack):
            weight.embed(out, token_ids)
        else:
            torch.index_select(weight, 0, token_ids, out=out)

    def prepare_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        first = read(0)
        if isinstance(first, QuantizedWeight):
            read_alike = cast(Callable[[int], QuantizedWeight], read)
            return pack_stack(self._runtime, self._dtype, count, first, read_alike)
        stack = torch.empty((count, *first.shape), dtype=self._dtype, device=self._device)
        for index in range(count):
            stack[index] = (read(index) if index else first).dequantize(self._dtype)
        return stack

    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        if isinstance(stack, QuantizedStack):
            stack.multiply(out, x)
        elif self._runtime.tilings.is_invariant:
            self._dense_linear(out, x, stack, None)
        else:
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
        self._multiply_pairs(x, stacks, ids, work, may_skip=False)
        self._ops.sum_experts(out, work.outputs, weights, adds, (ids, work.down_bias, work.scales))

    def run_choices(
        self, x: Tensor, stacks: tuple[Any, Any], ids: Tensor, work: ExpertWork
    ) -> None:
        self._multiply_pairs(x, stacks, ids, work, may_skip=True)
        if work.down_bias is not None:  # It is added in place, as a sum of one term.
            ones = x.new_ones(ids.numel(), 1, dtype=torch.float32)
            by_expert = (ids.clamp(min=0), work.down_bias, None)
            self._ops.sum_experts(work.outputs, work.outputs, ones, False, by_expert)

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor) -> None:
        runtime, (tokens, width) = self._runtime, out.shape
        (count, parts, max_rank, depth), ends = weights.a.shape, weights.part_ends
        tiles, splits = cdiv(tokens, _LORA_TILE), cdiv(depth, _LORA_SPLIT)
        pieces = parts * splits * cdiv(max_rank, _LORA_TILE)
        low = runtime.workspace("lora", next_power_of_2(tokens * pieces * _LORA_TILE))
        tile = {"TOKENS": _LORA_TILE, "RANKS": _LORA_TILE, "WIDEN": runtime.widens(x.dtype)}
        runtime.launch(
            lora.lora_shrink,
            (tiles, min(count, tokens, _LORA_TILE), pieces),
            *(low, x, slots, weights.a, weights.ranks, tokens, parts, max_rank, depth),
            DEPTH=256 // x.element_size(),
            SPLIT=_LORA_SPLIT,
            **tile,
        )
        widest = max(end - start for start, end in zip((0, *ends), ends, strict=False))
        runtime.launch(
            lora.lora_expand,
            (tiles, cdiv(widest, _LORA_COLUMNS), parts),
            *(out, low, slots, weights.b, weights.ranks, tokens, splits, max_rank),
            *(*ends, width, width)[:3],
            COLUMNS=_LORA_COLUMNS,
            **tile,
        )

    def matrix_memory(self, stack: Any, index: int) -> list[Tensor]:
        arrays = stack.arrays if isinstance(stack, QuantizedStack) else (stack,)
        return [array[index] for array in arrays if array is not None]

    def _dense_linear(self, out: Tensor, x: Tensor, stack: Tensor, bias: Tensor | None) -> None:
        """`stack` is one matrix, or has one for each head."""
        heads, (width, depth) = len(stack) if stack.ndim == 3 else 1, stack.shape[-2:]
        tile_rows, tiling = self._runtime.tilings.dense(len(x), x.element_size())
        self._runtime.launch(
            linear.dense_linear,
            (cdiv(len(x), tile_rows) * cdiv(width, tiling.columns), heads),
            *(out, x, stack, bias, len(x), width, depth),
            ROWS=tile_rows,
            COLUMNS=tiling.columns,
            DEPTH=tiling.depth,
            WIDEN=self._runtime.widens(x.dtype),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=MOST_REGISTERS,
        )

    def _multiply_pairs(
        self, x: Tensor, stacks: tuple[Any, Any], ids: Tensor, work: ExpertWork, may_skip: bool
    ) -> None:
        """Fills `work.outputs`, without the second bias. With `may_skip`, ids may be negative."""
        (gate_up, down), count = stacks, stacks[0].shape[0]
        is_dense = not any(isinstance(each, QuantizedStack) for each in stacks)
        tilings = self._runtime.tilings
        tile_rows = tilings.expert_rows(count, ids.numel(), x.element_size(), is_dense)
        by_token = self._group_pairs(ids, count, tile_rows, may_skip)
        by_pair = by_token._replace(chosen=1)
        is_quantized = isinstance(gate_up, QuantizedStack)
        if work.activation == SWIGLU and work.gate_up_bias is None and not is_quantized:
            self._expert_linear(work.gated, x, gate_up, by_token, is_gated=True)
        else:
            if is_quantized:
                gate_up.multiply(work.gate_up, x, pairs=by_token)
            else:
                self._expert_linear(work.gate_up, x, gate_up, by_token, is_gated=False)
            by_row = work.gated.flatten(0, 1), work.gate_up.flatten(0, 1)
            bias_ids = ids.clamp(min=0) if may_skip and work.gate_up_bias is not None else ids
            self._ops.activate(*by_row, work.activation, work.gate_up_bias, bias_ids)
        if isinstance(down, QuantizedStack):
            down.multiply(work.outputs, work.gated, pairs=by_pair)
        else:
            self._expert_linear(work.outputs, work.gated, down, by_pair, is_gated=False)

    def _group_pairs(self, ids: Tensor, count: int, tile_rows: int, may_skip: bool) -> Pairs:
        runtime, pairs = self._runtime, ids.numel()
        tile_count = min(count, pairs) + pairs // tile_rows
        # The sizes are powers of two, so a step longer than the warm-up's seldom outgrows them.
        order = runtime.workspace("order", next_power_of_2(pairs), torch.int32)
        tiles = runtime.workspace("tiles", next_power_of_2(3 * tile_count), torch.int32)
        arguments = (order, tiles, ids, pairs, tile_rows)
        if pairs <= _SCANNED_BLOCKS * BLOCK:
            if may_skip:  # Pairs with no expert sort first, and no program writes their tiles.
                tiles.zero_()
            runtime.launch(grouping.group_pairs, (count,), *arguments, BLOCK=BLOCK)
        else:
            blocks, bins = cdiv(pairs, BLOCK), max(32, next_power_of_2(count))
            counts = runtime.workspace("pair counts", next_power_of_2(blocks * bins), torch.int32)
            sizes = {"BINS": bins, "BLOCK": BLOCK, "num_warps": 8}
            runtime.launch(grouping.count_pairs, (blocks,), counts, ids, pairs, **sizes)
            runtime.launch(grouping.sort_pairs, (blocks,), *arguments, counts, tile_count, **sizes)
        return Pairs(order, tiles, ids.shape[1], tile_rows, tile_count)

    def _expert_linear(
        self, out: Tensor, x: Tensor, stack: Tensor, pairs: Pairs, is_gated: bool
    ) -> None:
        tiling = self._runtime.tilings.experts(pairs.tile_rows, x.element_size())
        width, columns = out.shape[-1], tiling.columns // 2 if is_gated else tiling.columns
        self._runtime.launch(
            experts.expert_linear,
            (pairs.tile_count * cdiv(width, columns),),
            *(out, x, stack, pairs.order, pairs.tiles, pairs.chosen, width, x.shape[-1]),
            GATED=is_gated,
            PAIRS=pairs.tile_rows,
            COLUMNS=columns,
            DEPTH=tiling.depth,
            WIDEN=self._runtime.widens(x.dtype),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
