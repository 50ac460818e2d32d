"""Runs one part of the check in a process of its own, so a GPU fault ends that process alone."""

import contextlib
import dataclasses
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import triton

from engine.backends.base import BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from gpucheck import kernels, op_kernels, quantized, sparse
from gpucheck.comparing import Case, runtime_of
from gpucheck.graphs import check_architectures, check_graphs
from gpucheck.handoff import check_handoff
from gpucheck.penalties import penalize
from gpucheck.shapes import ON_A_GPU, REHEARSAL
from gpucheck.speed import measure_speed


def check_kernels(dtype: str) -> dict[str, Any]:
    cases = list(kernels.cases(dtype))
    if is_interpreted():
        cases = cases[1:2]
    else:
        vocab = ON_A_GPU.model.vocab_size
        cases.append((f"sample vocab={vocab}", lambda backend: kernels.sample(backend, vocab)))
        cases.append((f"penalize vocab={vocab}", lambda backend: penalize(backend, vocab)))
        cases += [*op_kernels.at_real_sizes(dtype), *sparse.at_real_sizes(dtype)]
    return _run_cases(dtype, cases)


def check_quantized(dtype: str) -> dict[str, Any]:
    cases = [*quantized.cases(dtype), *quantized.at_real_sizes(dtype)]
    return _run_cases(dtype, cases[:1] if is_interpreted() else cases)


def _run_cases(dtype: str, cases: list[tuple[str, Case]]) -> dict[str, Any]:
    backend, failures = triton_backend(BackendOptions(getattr(torch, dtype))), {}
    for name, case in cases:
        try:
            kernels.run(backend, case)
        except Exception as error:
            traceback.print_exc()
            failures[name] = f"{type(error).__name__}: {error}"
        with contextlib.suppress(RuntimeError):  # After a fault, every call to the GPU fails.
            backend.runtime.memory()  # This frees a huge cache for the parts that share the GPU.
    return {"passed": not failures, "cases": len(cases), "failures": failures}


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


def run_part(name: str) -> dict[str, Any]:
    shapes = REHEARSAL if is_interpreted() else ON_A_GPU
    gpu_bytes = describe_machine()["card_bytes"]
    if 0 < gpu_bytes < 32 << 30:  # Beside the weights, 128 full contexts would barely fit.
        shapes = dataclasses.replace(shapes, chunk_tokens=shapes.chunk_tokens // 2)
    match name.split():
        case ["machine"]:
            return describe_machine()
        case ["kernels", dtype]:
            return check_kernels(dtype)
        case ["quantized", dtype]:
            return check_quantized(dtype)
        case ["graphs"]:
            return check_graphs(shapes)
        case ["families"]:
            return check_architectures(shapes)
        case ["handoff"]:
            return check_handoff(shapes, gpu_bytes)
        case _:
            return measure_speed(shapes)


if __name__ == "__main__":
    try:
        result = {"passed": True} | run_part(sys.argv[1])
    except Exception as error:
        traceback.print_exc()
        result = {"passed": False, "error": f"{type(error).__name__}: {error}"}
    Path(sys.argv[2]).write_text(json.dumps(result))
