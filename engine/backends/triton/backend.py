"""Puts the `triton` backend together. Its activations have the model's dtype.

Each part works out a kernel's grid from shapes alone, so every step can be captured.
"""

from dataclasses import replace

from engine.backends.base import Backend, BackendOptions
from engine.backends.triton.attention import TritonAttention
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.matmul import TritonMatmul
from engine.backends.triton.ops import TritonOps
from engine.backends.triton.runtime import GpuRuntime, Interpreter, TritonRuntime
from engine.backends.triton.sampler import TritonSampler


def triton_backend(options: BackendOptions, runtime: TritonRuntime | None = None) -> Backend:
    runtime = runtime or (Interpreter() if is_interpreted() else GpuRuntime())
    if options.batch_invariant:
        runtime.tilings = replace(runtime.tilings, is_invariant=True)
    else:
        runtime.tilings = replace(runtime.tilings, table=runtime.tuned_tilings())
    return Backend(
        options=options,
        activation_dtype=options.dtype,
        runtime=runtime,
        attention=TritonAttention(runtime),
        matmul=TritonMatmul(runtime, options.dtype),
        ops=TritonOps(runtime),
        sampler=TritonSampler(runtime),
    )
