"""Puts the `reference` backend together."""

from engine.backends.base import Backend, BackendOptions
from engine.backends.reference.attention import ReferenceAttention
from engine.backends.reference.matmul import ReferenceMatmul
from engine.backends.reference.ops import ReferenceOps
from engine.backends.reference.sampler import ReferenceSampler
from engine.backends.runtime import Runtime


def reference_backend(options: BackendOptions, runtime: Runtime | None = None) -> Backend:
    """The kernels run on the runtime's device, which is the CPU by default."""
    runtime = runtime or Runtime()
    return Backend(
        options=options,
        activation_dtype=options.dtype,
        runtime=runtime,
        attention=ReferenceAttention(runtime.device),
        matmul=ReferenceMatmul(runtime.device, options.dtype),
        ops=ReferenceOps(),
        sampler=ReferenceSampler(),
    )
