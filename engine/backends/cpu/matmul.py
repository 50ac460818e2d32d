"""The `cpu` backend's matrix products, on weights that are packed as csrc/linear.h describes.

Quantised weights go to the same kernels, packed by quantized.py.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import ExpertWork, LoraWeights
from engine.backends.base import Matmul
from engine.backends.cpu.ops import activation_arguments
from engine.backends.cpu.packed_weights import PrivateWeights, WeightStore
from engine.backends.cpu.quantized import pack_matrices
from engine.backends.cpu.runtime import STORAGES, STRIPE, Argument, CpuRuntime, Described
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.weight import Weight


class _Stack(NamedTuple):
    packed: Tensor | Described  # The packed matrices lie end to end.
    matrices: int
    outputs: int
    depth: int


class CpuMatmul(Matmul):
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime, self._private_weights = runtime, PrivateWeights()

    def prepare_weight(self, weight: Weight) -> Any:
        if isinstance(weight, QuantizedWeight):
            return pack_matrices(self._runtime, self._runtime.weights, [weight])
        panels = self._panels(weight)
        return self._runtime.weights.store(panels.shape, panels.dtype, lambda to: to.copy_(panels))

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        self._call("linear", out, x, weight, bias, *out.shape, x.shape[1], out.shape[1])

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        self._call("embed", out, token_ids, weight, *out.shape)

    def prepare_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        return self._pack_stack(self._runtime.weights, count, read)

    def prepare_private_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        return self._pack_stack(self._private_weights, count, read)

    def matrix_memory(self, stack: Any, index: int) -> list[Tensor]:
        packed = stack.packed
        return list(packed.memory[index]) if isinstance(packed, Described) else [packed[index]]

    def _pack_stack(self, store: WeightStore, count: int, read: Callable[[int], Weight]) -> _Stack:
        first = read(0)
        outputs, depth = first.shape
        if isinstance(first, QuantizedWeight):
            others = (cast(QuantizedWeight, read(index)) for index in range(1, count))
            described = pack_matrices(self._runtime, store, itertools.chain([first], others))
            return _Stack(described, count, outputs, depth)
        held = [self._panels(first)]
        del first  # Only one unpacked matrix is held at a time.

        def pack(to: Tensor) -> None:
            to[0] = held.pop()
            for index in range(1, count):
                to[index] = self._panels(read(index))

        packed = store.store((count, *held[0].shape), held[0].dtype, pack)
        return _Stack(packed, count, outputs, depth)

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
        activation = (*activation_arguments(work.activation), work.gate_up_bias)
        self._call("expert_linear", *down, *choices, work.outputs, work.gate_up, True, *activation)
        terms = (work.outputs, weights, down.outputs, adds, work.down_bias, work.scales)
        self._call("sum_experts", *choices, out, *terms)

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor) -> None:
        _, parts, max_rank, depth = weights.a.shape
        tensors = (out, x, slots, weights.a, weights.b, weights.ranks)
        self._call("add_lora", *tensors, *out.shape, depth, max_rank, parts, *weights.part_ends)

    def _call(self, kernel: str, *arguments: Argument) -> None:
        is_quantized = any(isinstance(argument, Described) for argument in arguments)
        self._runtime.call(kernel, *arguments, storage=STORAGES[-1] if is_quantized else None)

    def _panels(self, weight: Weight) -> Tensor:
        """Returns a view whose contiguous copy is the packed form."""
        matrix = weight.dequantize(self._runtime.dtype)
        pack = 2 if matrix.dtype == torch.bfloat16 else 1
        padding = (0, -matrix.shape[1] % pack, 0, -matrix.shape[0] % STRIPE)
        if any(padding):
            matrix = functional.pad(matrix, padding)
        if pack == 2:
            matrix = matrix.view(torch.int32)
        return matrix.view(-1, self._runtime.panel_columns, matrix.shape[1]).mT
