"""Matrix products in plain torch. A stack is a list of matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import ExpertWork, LoraWeights
from engine.backends.base import EXACT_OUTPUTS, Matmul
from engine.backends.reference.ops import activated
from engine.quantization.weight import Weight


class ReferenceMatmul(Matmul):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def prepare_weight(self, weight: Weight) -> Any:
        return self._on_device(weight)

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        if out.dtype != x.dtype and len(weight) <= EXACT_OUTPUTS:
            x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
        out.copy_(functional.linear(x, weight, bias))

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        out.copy_(weight[token_ids])

    def prepare_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        return [self._on_device(read(index)) for index in range(count)]

    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        for head, weight in enumerate(stack):
            out[:, head] = functional.linear(x[:, head], weight)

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
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            gate_up = functional.linear(x[tokens], stacks[0][expert])
            if work.gate_up_bias is not None:
                gate_up += work.gate_up_bias[expert]
            gated = activated(gate_up, work.activation)
            work.outputs[tokens, places] = functional.linear(gated, stacks[1][expert])
        outputs = work.outputs if work.down_bias is None else work.outputs + work.down_bias[ids]
        weights = weights if work.scales is None else weights * work.scales[ids]
        total = (outputs * weights[..., None]).sum(1)
        out.copy_(out + total if adds else total)

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor) -> None:
        for slot in slots[slots >= 0].unique().tolist():
            (tokens,), first = torch.where(slots == slot), 0
            for part, end in enumerate(weights.part_ends):
                rank = int(weights.ranks[slot, part])
                low = functional.linear(x[tokens], weights.a[slot, part, :rank])
                out[tokens, first:end] += low @ weights.b[slot, :rank, first:end]
                first = end

    def matrix_memory(self, stack: Any, index: int) -> list[Tensor]:
        return [stack[index]]

    def _on_device(self, weight: Weight) -> Tensor:
        return weight.dequantize(self.dtype).to(self.device, copy=True)
