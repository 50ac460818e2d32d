"""Gives layers what their specs declare: this rank's part of the weights, and shared buffers."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from engine.backends.arguments import Norm
from engine.backends.base import Backend
from engine.distributed.expert_parallel import ExpertParallel
from engine.lora.slots import LoraSlots, Origin
from engine.models.checkpoint import Checkpoint
from engine.models.interface import Collectives
from engine.models.layers.base import Linear, Matrix, StepCollectives
from engine.models.layers.images.mrope import MropeTable
from engine.models.rope import cos_sin_table, query_scale_table
from engine.models.spec import (
    BufferSpec,
    ModelSpec,
    NormSpec,
    QueryScaling,
    RopeSpec,
    SublayerSpec,
    part_of,
)
from engine.quantization.weight import DenseWeight, Weight

Spec = TypeVar("Spec", bound=SublayerSpec)
_PrepareStack = Callable[[int, Callable[[int], Weight]], Any]
log = logging.getLogger(__name__)


class _MixedStackError(Exception):
    pass


class ModelBuilder:
    """Holds what all of a model's layers share."""

    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        group: Collectives,
        max_positions: int,
        max_tokens: int,
        experts: ExpertParallel | None = None,
    ) -> None:
        self.experts = experts
        self.spec, self.backend, self.rank, self.ranks = spec, backend, group.rank, group.size
        self.collectives = StepCollectives(group, backend.runtime, backend.options.batch_invariant)
        self.checkpoint = Checkpoint(spec, backend.device)
        self.lora = LoraSlots(spec, backend) if spec.lora else None
        self._max_positions, self._max_tokens = max_positions, max_tokens
        self._buffers: dict[tuple[str, BufferSpec], Tensor] = {}
        self._cos_sin: dict[RopeSpec, Tensor] = {}
        self._query_scales: dict[QueryScaling, Tensor] = {}
        self.mrope = None
        if spec.vision and spec.vision.mrope:
            (rope,) = spec.ropes
            self.mrope = MropeTable(spec.vision.mrope, self.cos_sin(rope), max_tokens)

    @property
    def token_buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    def allocate(self, rows: int, spec: BufferSpec) -> Tensor:
        dtype = getattr(torch, spec.dtype) if spec.dtype else self.backend.activation_dtype
        return torch.empty(rows, *spec.shape, dtype=dtype, device=self.backend.device)

    def buffer(self, name: str, spec: BufferSpec) -> Tensor:
        """Steps work in these buffers, so the addresses in a captured step stay valid."""
        if (name, spec) not in self._buffers:
            self._buffers[name, spec] = self.allocate(self._max_tokens, spec)
        return self._buffers[name, spec]

    def cos_sin(self, rope: RopeSpec) -> Tensor:
        if rope not in self._cos_sin:
            self._cos_sin[rope] = cos_sin_table(rope, self._max_positions).to(self.backend.device)
        return self._cos_sin[rope]

    def query_scales(self, scaling: QueryScaling) -> Tensor:
        if scaling not in self._query_scales:
            table = query_scale_table(scaling, self._max_positions)
            self._query_scales[scaling] = table.to(self.backend.device)
        return self._query_scales[scaling]

    def on_device(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a small tensor to the device, by default in the activation dtype."""
        dtype, layout = dtype or self.backend.activation_dtype, torch.contiguous_format
        return values.to(self.backend.device, dtype, copy=True, memory_format=layout)

    def norm(self, prefix: str, spec: NormSpec, size: int, part: range | None = None) -> Norm:
        weight = self.checkpoint.read_tensor(f"{prefix}{spec.name}.weight", (size,), part)
        return Norm(
            self.on_device(weight.float() + 1 if spec.is_centered else weight), spec.epsilon
        )

    def table(self, name: str, rows: range, vocab_size: int) -> Any:
        """Loads and prepares some rows of the embedding or of the output head."""
        shape = (vocab_size, self.spec.hidden_size)
        return self.prepare(self.checkpoint.read_weight(name, shape, rows))

    def prepare(self, weight: Weight) -> Any:
        return self.backend.matmul.prepare_weight(self.for_backend(weight))

    def for_backend(self, weight: Weight) -> Weight:
        """Dequantises a weight whose format the backend has not declared."""
        if weight.format in self.backend.formats:
            return weight
        return DenseWeight(weight.dequantize(self.backend.options.dtype))


class SublayerBuilder(Generic[Spec]):
    """Loads one mixer or MLP. `whole` has the checkpoint's sizes, and `own` has this rank's."""

    def __init__(
        self,
        model: ModelBuilder,
        parent: str,
        spec: Spec,
        hidden: int | None = None,
        is_whole: bool = False,
    ) -> None:
        """`hidden` is the width of the sublayer's input, where it is not the model's.

        With `is_whole`, this rank holds all of the sublayer, as it does a divided expert.
        """
        self.model, self.backend = model, model.backend
        self.prefix = parent + spec.prefix
        self._hidden = hidden or model.spec.hidden_size
        self.whole, self.own = spec, spec if is_whole else spec.shard(model.ranks)

    def buffers(self) -> dict[str, Tensor]:
        specs = self.own.buffers(self._hidden)
        return {name: self.model.buffer(name, spec) for name, spec in specs.items()}

    def part(self, whole: int, own: int, start: int = 0) -> range:
        """Returns where this rank's `own` rows or columns lie among the `whole`, from `start`."""
        first = start + part_of(whole // own, self.model.rank, self.model.ranks).start * own
        return range(first, first + own)

    def matrix(self, name: str, rows: range | None = None, is_dense: bool = False) -> Matrix:
        """Reads a declared matrix: the given rows, or else the part that this rank's spec has.

        `is_dense` asks for the spec's `dense_rows`, where those are not all of its rows.
        """
        checkpoint = self.model.checkpoint
        whole, own = (spec.matrices(self._hidden)[name] for spec in (self.whole, self.own))
        rows, columns = (
            rows or self.part(whole.rows, own.rows),
            self.part(whole.columns, own.columns),
        )
        shape, is_dense = (whole.rows, whole.columns), is_dense or whole.is_dense
        weight = checkpoint.read_weight(f"{self.prefix}{name}.weight", shape, rows, is_dense)
        bias = None
        # Where ranks divide the columns, only one term of their all-reduce may have the bias.
        if whole.has_bias and columns.start == 0:
            bias = checkpoint.read_tensor(f"{self.prefix}{name}.bias", shape[:1], rows)
        lora, module = self.model.lora, self.prefix + name
        is_target = lora and module in lora.targets.modules
        origins = (Origin(module, rows, columns),) if is_target else ()
        return Matrix(weight.select_columns(columns), bias, origins)

    def linear(self, matrix: Matrix) -> Linear:
        bias = None if matrix.bias is None else self.model.on_device(matrix.bias)
        add_lora = None
        if matrix.origins and (lora := self.model.lora):
            add_lora = functools.partial(lora.add, weights=lora.allocate(matrix.origins))
        return Linear(self.backend.matmul, self.model.prepare(matrix.weight), bias, add_lora)

    def stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        """Matrices that are not all quantised alike make a dense stack."""
        prepare = self.backend.matmul.prepare_stack
        stack, _ = self._alike_stack(prepare, count, read)
        return self._dense_stack(prepare, count, read) if stack is None else stack

    def divided_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        """Is `stack` for this rank's experts, which must also be like those of the other ranks.

        An expert would otherwise compute differently from rank to rank, and could not move.
        """
        matmul, experts = self.backend.matmul, self.model.experts
        assert experts is not None
        stack, kind = self._alike_stack(matmul.prepare_private_stack, count, read)
        layouts = set()
        if experts.eplb and stack is not None:
            matrices = (matmul.matrix_memory(stack, index) for index in range(count))
            layouts = {tuple(part.nbytes for part in parts) for parts in matrices}
        is_alike = stack is not None and len(layouts) <= 1
        if experts.group.all_agree((kind, layouts) if is_alike else None) and is_alike:
            return stack
        del stack
        return self._dense_stack(matmul.prepare_private_stack, count, read)

    def _alike_stack(
        self, prepare: _PrepareStack, count: int, read: Callable[[int], Weight]
    ) -> tuple[Any, Hashable]:
        """Returns the stack and its matrices' kind, or None for both if they differ."""
        kinds = set()

        def read_alike(index: int) -> Weight:
            weight = self.model.for_backend(read(index))
            kinds.add(weight.kind)
            if len(kinds) > 1:
                raise _MixedStackError
            return weight

        with contextlib.suppress(_MixedStackError):
            return prepare(count, read_alike), kinds.pop()
        return None, None

    def _dense_stack(
        self, prepare: _PrepareStack, count: int, read: Callable[[int], Weight]
    ) -> Any:
        log.warning("%sexperts differ in their quantisation, so they are dequantised", self.prefix)
        dtype = self.backend.options.dtype
        return prepare(count, lambda index: DenseWeight(read(index).dequantize(dtype)))

    def norm(self, spec: NormSpec, size: int) -> Norm:
        return self.model.norm(self.prefix, spec, size)

    def tensor(
        self, name: str, shape: tuple[int, ...], rows: range | None = None, is_exact: bool = False
    ) -> Tensor:
        return self.model.checkpoint.read_tensor(self.prefix + name, shape, rows, is_exact)
