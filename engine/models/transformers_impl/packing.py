"""Moves a model's matrices into the form that the backend multiplies fastest.

Each matrix is replaced with a tensor that redirects products and look-ups to the backend. The
modules stay as they are, so one that does something else with a weight still gets its values.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from engine.backends.base import Backend
from engine.quantization.weight import DenseWeight

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class PackedWeight(Tensor):
    """A matrix, or a stack with one for each expert."""

    _backend: Backend
    _packed: Any
    _experts: list["PackedWeight"]
    _is_transposed: bool  # Then the module holds it as [inputs, outputs].
    gives_logits = False  # Then its products are not rounded to the model's dtype.

    def __new__(cls, values: Tensor, backend: Backend, is_transposed: bool) -> Self:
        self = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        self._backend, self._is_transposed = backend, is_transposed
        if values.ndim == 3:
            self._experts = [cls(each, backend, is_transposed) for each in values]
        else:
            matrix = DenseWeight(values.T.contiguous() if is_transposed else values.contiguous())
            self._experts, self._packed = [], backend.matmul.prepare_weight(matrix)
        return self

    def __init__(self, values: Tensor, backend: Backend, is_transposed: bool) -> None:
        # Reading `shape` would go through __torch_function__ at every product.
        self._outputs, self._depth = values.shape[-2:][:: -1 if is_transposed else 1]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and _is_matrix(args[1], is_transposed=False):
            return args[1]._linear(args[0], *args[2:], **kwargs)
        if func is torch.addmm and _is_matrix(args[2], is_transposed=True) and not kwargs:
            return args[2]._linear(args[1], args[0])
        if func in _PRODUCTS and _is_matrix(args[1], is_transposed=True) and not kwargs:
            return args[1]._linear(args[0])
        if func is functional.embedding and _is_matrix(args[1], is_transposed=False):
            return args[1]._rows(args[0])
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and args[0]._experts:
            index = args[1]
            if isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0):
                return args[0]._experts[int(index)]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda weight: weight._unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)

    @functools.cached_property
    def _unpacked(self) -> Tensor:
        if self._experts:
            return torch.stack([expert._unpacked for expert in self._experts])
        values = self._rows(torch.arange(self._outputs))
        return values.T.contiguous() if self._is_transposed else values

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = self._backend.activation_dtype
        rows = x.reshape(-1, self._depth).to(dtype).contiguous()
        out_dtype = torch.float32 if self.gives_logits else dtype
        out = torch.empty(len(rows), self._outputs, dtype=out_dtype)
        if len(rows):
            bias = None if bias is None else bias.to(dtype).contiguous()
            self._backend.matmul.linear(out, rows, self._packed, bias)
        out = out.view(*x.shape[:-1], self._outputs)
        return out if self.gives_logits else out.to(x.dtype)

    def _rows(self, ids: Tensor) -> Tensor:
        # The kernel would read whatever lies beside the table.
        if ids.numel() and not 0 <= ids.min() <= ids.max() < self._outputs:
            raise IndexError(f"a table of {self._outputs} rows was asked for another")
        out = torch.empty(ids.numel(), self._depth, dtype=self._backend.activation_dtype)
        self._backend.matmul.embed(out, self._packed, ids.flatten().int().contiguous())
        return out.view(*ids.shape, self._depth).to(self._backend.options.dtype)


def _is_matrix(weight: object, is_transposed: bool) -> bool:
    return (
        isinstance(weight, PackedWeight)
        and not weight._experts
        and weight._is_transposed == is_transposed
    )


def pack_weights(model: Any, backend: Backend) -> None:
    """Afterwards, no tensor of the model is a view of the checkpoint's files."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    places: dict[int, list[tuple[nn.Module, str]]] = {}  # Tied weights have several.
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.clone())
    for (module, name), *tied in places.values():
        parameter = getattr(module, name)
        is_transposed = _layout(module, parameter)
        if is_transposed is None or parameter.dtype != backend.options.dtype:
            parameter.data = parameter.data.clone()
            continue
        packed = PackedWeight(parameter.data, backend, is_transposed)
        packed.gives_logits = parameter is head
        for owner, its_name in ((module, name), *tied):
            owner._parameters[its_name] = packed  # type: ignore[assignment]


def _layout(module: nn.Module, parameter: Tensor) -> bool | None:
    """Returns whether a matrix is held transposed, or None if the parameter is not to be packed."""
    if parameter.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        return isinstance(module, Conv1D)
    # transformers' common form of experts says how it holds them.
    return getattr(module, "is_transposed", None) if parameter.ndim == 3 else None
