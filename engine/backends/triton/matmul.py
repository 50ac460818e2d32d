"""The `triton` backend's matrix products: cuBLAS through torch, and kernels for experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import ExpertWork
from engine.backends.base import Matmul
from engine.backends.triton.kernels import experts
from engine.backends.triton.runtime import BLOCK, TritonRuntime
from engine.backends.triton.tiling import tile_experts
from engine.quantization.weight import Weight


class TritonMatmul(Matmul):
    """A stack is one [count, outputs, depth] tensor."""

    def __init__(self, runtime: TritonRuntime, dtype: torch.dtype) -> None:
        self._runtime, self._dtype, self._device = runtime, dtype, runtime.device

    def prepare_weight(self, weight: Weight) -> Any:
        return weight.dequantize(self._dtype).to(self._device, copy=True)

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        if out.dtype != x.dtype:
            self._runtime.wide_product(out, x, weight.t())
            if bias is not None:
                out += bias
        elif bias is None:
            torch.mm(x, weight.t(), out=out)
        else:
            torch.addmm(bias, x, weight.t(), out=out)

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        torch.index_select(weight, 0, token_ids, out=out)

    def prepare_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        first = read(0)
        stack = torch.empty((count, *first.shape), dtype=self._dtype, device=self._device)
        for index in range(count):
            stack[index] = (read(index) if index else first).dequantize(self._dtype)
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
        # The sizes are powers of two, so a step longer than the warm-up's seldom outgrows them.
        order = self._runtime.workspace("order", next_power_of_2(pairs), torch.int32)
        tiles = self._runtime.workspace("tiles", next_power_of_2(3 * tiling.tiles), torch.int32)
        arguments = (order, tiles, ids, pairs, tiling.pairs)
        self._runtime.launch(experts.group_pairs, (count,), *arguments, BLOCK=BLOCK)
        for is_gated, tensors, sharing, width, depth in (
            (True, (work.gated, x, stacks[0]), chosen, inner, hidden),
            (False, (work.outputs, work.gated, stacks[1]), 1, hidden, inner),
        ):
            columns = tiling.columns // 2 if is_gated else tiling.columns
            self._runtime.launch(
                experts.expert_linear,
                (tiling.tiles * cdiv(width, columns),),
                *tensors,
                order,
                tiles,
                sharing,
                width,
                depth,
                GATED=is_gated,
                PAIRS=tiling.pairs,
                COLUMNS=columns,
                DEPTH=tiling.depth,
                WIDEN=self._runtime.widens(x.dtype),
                num_stages=tiling.stages,
            )
        self._runtime.launch(
            experts.sum_experts,
            (tokens, cdiv(hidden, BLOCK)),
            out,
            work.outputs,
            weights,
            chosen,
            hidden,
            int(adds),
            BLOCK=BLOCK,
        )
