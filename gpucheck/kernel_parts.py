"""The parts that compare single kernels with `reference`. Each runs a list of cases."""

import contextlib
import traceback
from typing import Any

import torch

from engine.backends.base import Backend, BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from gpucheck import kernels, op_kernels, quantized, sparse
from gpucheck.comparing import Case
from gpucheck.penalties import penalize
from gpucheck.shapes import ON_A_GPU


def check_kernels(dtype: str) -> dict[str, Any]:
    cases = list(kernels.cases(dtype))
    if is_interpreted():
        cases = cases[1:2]
    else:
        vocab = ON_A_GPU.model.vocab_size
        cases.append((f"sample vocab={vocab}", lambda backend: kernels.sample(backend, vocab)))
        cases.append((f"penalize vocab={vocab}", lambda backend: penalize(backend, vocab)))
        cases += [*op_kernels.at_real_sizes(dtype), *sparse.at_real_sizes(dtype)]
    return run_cases(_backend(dtype), cases)


def check_quantized(dtype: str) -> dict[str, Any]:
    cases = [*quantized.cases(dtype), *quantized.at_real_sizes(dtype)]
    return run_cases(_backend(dtype), cases[:1] if is_interpreted() else cases)


def _backend(dtype: str) -> Backend:
    return triton_backend(BackendOptions(getattr(torch, dtype)))


def run_cases(backend: Backend, cases: list[tuple[str, Case]]) -> dict[str, Any]:
    failures = {}
    for name, case in cases:
        try:
            kernels.run(backend, case)
        except Exception as error:
            traceback.print_exc()
            failures[name] = f"{type(error).__name__}: {error}"
        with contextlib.suppress(RuntimeError):  # After a fault, every call to the GPU fails.
            backend.runtime.memory()  # This frees a huge cache for the parts that share the GPU.
    return {"passed": not failures, "cases": len(cases), "failures": failures}
