"""The `cpu` backend with its attention replaced by torch's, and everything else as it is."""

import dataclasses
import functools

from kvbaton.kernels import Backend, BackendOptions, ReferenceAttention, Runtime, create_backend


class TorchAttention(ReferenceAttention):
    """The `cpu` runtime records only its own kernels and host calls, so these are host calls."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.device)
        self._runtime = runtime

    def rotary_write(self, *arguments) -> None:
        self._runtime.host_call(functools.partial(super().rotary_write, *arguments))

    def paged_attention(self, *arguments) -> None:
        self._runtime.host_call(functools.partial(super().paged_attention, *arguments))


def create(options: BackendOptions) -> Backend:
    backend = create_backend("cpu", options)
    return dataclasses.replace(backend, attention=TorchAttention(backend.runtime))


def create_attention(backend: Backend) -> TorchAttention:
    """As an attention backend, it works in any backend, and brings its own layout of the cache."""
    return TorchAttention(backend.runtime)
