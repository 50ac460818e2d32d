"""The helpers that the kernels' cases are made of.

The oracle works on the CPU in float32, on values that the dtype holds exactly.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from engine.backends.base import Backend, BackendOptions
from engine.backends.reference.backend import reference_backend
from engine.backends.triton.runtime import TritonRuntime

_TOLERANCES = MappingProxyType({torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2})
_GUARD = 64

Case = Callable[[Backend], None]


def named(dtype: str, check: Callable[..., None], **arguments: Any) -> tuple[str, Case]:
    words = [check.__name__, dtype, *(f"{name}={value}" for name, value in arguments.items())]
    return " ".join(words), functools.partial(check, **arguments)


def oracle() -> Backend:
    return reference_backend(BackendOptions(torch.float32))


def runtime_of(backend: Backend) -> TritonRuntime:
    assert isinstance(backend.runtime, TritonRuntime)
    return backend.runtime


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute another value for the length of a case."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def randn(backend: Backend, *shape: int, spread: float = 1) -> Tensor:
    return (torch.randn(shape) * spread).to(backend.options.dtype).float()


def on(backend: Backend, x: Tensor) -> Tensor:
    dtype = backend.activation_dtype if x.is_floating_point() else x.dtype
    return x.to(backend.device, dtype, copy=True)


def output(
    backend: Backend,
    kernel: Callable[..., None],
    shape: Sequence[int],
    *arguments: Any,
    dtype: Any = None,
) -> Tensor:
    """Runs a kernel into a buffer with a guard on either side."""
    size, dtype = torch.Size(shape).numel(), dtype or backend.activation_dtype
    buffer = torch.full((size + 2 * _GUARD,), -7, dtype=dtype, device=backend.device)
    kernel(buffer[_GUARD:-_GUARD].view(*shape), *arguments)
    buffer = buffer.cpu()
    assert (buffer[:_GUARD] == -7).all() and (buffer[-_GUARD:] == -7).all(), "it wrote outside"
    return buffer[_GUARD:-_GUARD].view(*shape)


def compare(backend: Backend, compute: Callable[[Backend], list[Tensor]]) -> None:
    tolerance = _TOLERANCES[backend.options.dtype]
    for ours, theirs in zip(compute(backend), compute(oracle()), strict=True):
        torch.testing.assert_close(ours.cpu().to(theirs), theirs, rtol=tolerance, atol=tolerance)
