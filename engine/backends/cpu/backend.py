"""Puts the `cpu` backend together. Its activations are float32, whatever the weights are."""

import torch

from engine.backends.base import Backend, BackendOptions
from engine.backends.cpu.attention import CpuAttention
from engine.backends.cpu.matmul import CpuMatmul
from engine.backends.cpu.ops import CpuOps
from engine.backends.cpu.runtime import CpuRuntime
from engine.backends.cpu.sampler import CpuSampler


def cpu_backend(options: BackendOptions) -> Backend:
    runtime = CpuRuntime(options)
    return Backend(
        options=options,
        activation_dtype=torch.float32,
        runtime=runtime,
        attention=CpuAttention(runtime),
        matmul=CpuMatmul(runtime),
        ops=CpuOps(runtime),
        sampler=CpuSampler(runtime),
    )
