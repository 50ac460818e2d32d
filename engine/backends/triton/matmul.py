"""The `triton` backend's matrix products: cuBLAS through torch, and kernels for the rest."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import ExpertWork
from engine.backends.base import Matmul
from engine.backends.triton.kernels import experts
from engine.backends.triton.ops import TritonOps
from engine.backends.triton.quantized import Pairs, QuantizedStack, pack_stack
from engine.backends.triton.runtime import BLOCK, TritonRuntime
from engine.backends.triton.tiling import ExpertTiling, tile_experts, tile_quantized, tile_rows
from engine.models.spec import SWIGLU
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.weight import Weight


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
            weight.multiply(out, x, tile_rows(len(x), x.element_size()), bias)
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
            stack.multiply(out, x, tile_rows(len(x), x.element_size()))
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

    def matrix_memory(self, stack: Any, index: int) -> list[Tensor]:
        arrays = stack.arrays if isinstance(stack, QuantizedStack) else (stack,)
        return [array[index] for array in arrays if array is not None]

    def _multiply_pairs(
        self, x: Tensor, stacks: tuple[Any, Any], ids: Tensor, work: ExpertWork, may_skip: bool
    ) -> None:
        """Fills `work.outputs`, without the second bias. With `may_skip`, ids may be negative."""
        (gate_up, down), chosen = stacks, ids.shape[1]
        tiling = tile_experts(down.shape[0], ids.numel(), x.element_size())
        order, tiles = self._group_pairs(ids, down.shape[0], tiling, may_skip)
        by_token, by_pair = Pairs(order, tiles, chosen), Pairs(order, tiles, 1)
        quantized_tiling = tile_quantized(tiling.pairs, tiling.tiles, x.element_size())
        is_quantized = isinstance(gate_up, QuantizedStack)
        if work.activation == SWIGLU and work.gate_up_bias is None and not is_quantized:
            self._expert_linear(work.gated, x, gate_up, by_token, tiling, is_gated=True)
        else:
            if is_quantized:
                gate_up.multiply(work.gate_up, x, quantized_tiling, pairs=by_token)
            else:
                self._expert_linear(work.gate_up, x, gate_up, by_token, tiling, is_gated=False)
            by_row = work.gated.flatten(0, 1), work.gate_up.flatten(0, 1)
            bias_ids = ids.clamp(min=0) if may_skip and work.gate_up_bias is not None else ids
            self._ops.activate(*by_row, work.activation, work.gate_up_bias, bias_ids)
        if isinstance(down, QuantizedStack):
            down.multiply(work.outputs, work.gated, quantized_tiling, pairs=by_pair)
        else:
            self._expert_linear(work.outputs, work.gated, down, by_pair, tiling, is_gated=False)

    def _group_pairs(
        self, ids: Tensor, count: int, tiling: ExpertTiling, may_skip: bool
    ) -> tuple[Tensor, Tensor]:
        # The sizes are powers of two, so a step longer than the warm-up's seldom outgrows them.
        order = self._runtime.workspace("order", next_power_of_2(ids.numel()), torch.int32)
        tiles = self._runtime.workspace("tiles", next_power_of_2(3 * tiling.tiles), torch.int32)
        if may_skip:  # Pairs with no expert sort first, and no program writes their tiles.
            tiles.zero_()
        arguments = (order, tiles, ids, ids.numel(), tiling.pairs)
        self._runtime.launch(experts.group_pairs, (count,), *arguments, BLOCK=BLOCK)
        return order, tiles

    def _expert_linear(
        self,
        out: Tensor,
        x: Tensor,
        stack: Tensor,
        pairs: Pairs,
        tiling: ExpertTiling,
        is_gated: bool,
    ) -> None:
        width, columns = out.shape[-1], tiling.columns // 2 if is_gated else tiling.columns
        self._runtime.launch(
            experts.expert_linear,
            (tiling.tiles * cdiv(width, columns),),
            out,
            x,
            stack,
            *pairs,
            width,
            x.shape[-1],
            GATED=is_gated,
            PAIRS=tiling.pairs,
            COLUMNS=columns,
            DEPTH=tiling.depth,
            WIDEN=self._runtime.widens(x.dtype),
            num_stages=tiling.stages,
        )
