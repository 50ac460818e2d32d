"""Describes the GPU and the software, and chooses the sizes at which the check runs on them."""

import contextlib
import dataclasses
import sys
from typing import Any

import torch
import triton

from engine.backends.base import BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.runner import model_runner
from gpucheck.comparing import replaced, runtime_of
from gpucheck.shapes import ON_A_GPU, REHEARSAL, Shapes


def describe_machine() -> dict[str, Any]:
    backend = triton_backend(BackendOptions(torch.float32))
    return {
        "card": None if is_interpreted() else torch.cuda.get_device_name(),
        "card_bytes": memory.total_bytes if (memory := backend.runtime.memory()) else 0,
        "processors": runtime_of(backend).processors,
        "python": sys.version.split()[0],
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


def part_arguments() -> dict[str, Shapes | int]:
    """Returns what a part's function may ask for, by the names of its parameters."""
    shapes = REHEARSAL if is_interpreted() else ON_A_GPU
    gpu_bytes = describe_machine()["card_bytes"]
    if 0 < gpu_bytes < 32 << 30:  # Beside the weights, 128 full contexts would barely fit.
        shapes = dataclasses.replace(shapes, chunk_tokens=shapes.chunk_tokens // 2)
    return {"shapes": shapes, "gpu_bytes": gpu_bytes}


def without_needless_warm_ups() -> contextlib.AbstractContextManager[None]:
    """The interpreter compiles nothing. So in a rehearsal, only the handoff's workers warm up."""
    if not is_interpreted():
        return contextlib.nullcontext()
    return replaced(model_runner, "warm_up_steps", lambda *_, **__: ())
