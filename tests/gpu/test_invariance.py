"""`batch_invariant` on the Triton kernels. The interpreter shows the order of their sums."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from triton.runtime import interpreter

from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import Interpreter
from engine.backends.triton.sampler import TritonSampler
from engine.models.spec import MlpSpec
from gpucheck import invariant_kernels, kernels
from gpucheck.invariance import check_logits
from gpucheck.shapes import REHEARSAL, dummy_model, layer, qwen_attention

CASES = [
    pytest.param(dtype, case, id=name)
    for dtype in kernels.DTYPES
    for name, case in invariant_kernels.cases(dtype)
]


@pytest.fixture(autouse=True)
def arithmetic_of_a_gpu(monkeypatch):
    """Tensor cores give a row the same bits in any tile, and cuBLAS divides the depth for one row.

    This machine's BLAS may do either or neither.
    """

    def dot(builder, a, b, onto, *options):
        exact = np.matmul(a.data.astype(np.float64), b.data.astype(np.float64)) + onto.data
        return interpreter.TensorHandle(exact.astype(onto.data.dtype), onto.dtype.scalar)

    def mm(a, b, out):
        parts = 2 if len(a) == 1 else 1
        out[:] = sum(x @ y for x, y in zip(a.chunk(parts, 1), b.chunk(parts), strict=True))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(torch, "mm", mm)


@pytest.fixture(autouse=True)
def less_work(monkeypatch):
    monkeypatch.setattr("engine.backends.triton.tiling.INVARIANT_SEGMENT", 64)
    monkeypatch.setattr("engine.runner.model_runner.warm_up_steps", lambda *_, **__: ())
    for kernel in ("sample", "penalize"):  # The logits are complete before these run.
        monkeypatch.setattr(TritonSampler, kernel, lambda *arguments: None)


def run(dtype, case, batch_invariant):
    options = BackendOptions(getattr(torch, dtype), batch_invariant=batch_invariant)
    kernels.run(triton_backend(options, Interpreter(processors=1)), case)


@pytest.mark.parametrize(("dtype", "case"), CASES)
def test_a_token_gets_the_same_bits_from_a_kernel_in_any_step(dtype, case):
    run(dtype, case, batch_invariant=True)


def test_without_the_key_attention_depends_on_the_step():
    with pytest.raises(AssertionError, match="the bits differ"):
        run(*CASES[0].values, batch_invariant=False)


def test_only_with_the_key_are_logits_the_same_in_a_crowd_with_drafts_and_after_a_resume():
    model = dummy_model("qwen3", 64, 32, [layer(qwen_attention(1, 1, 32), MlpSpec("mlp", 32))])
    shapes = dataclasses.replace(REHEARSAL, model=replace(model, dtype="float32"))
    check_logits(shapes, 3, batch_invariant=True)
    with pytest.raises(AssertionError, match=r"the bits differ in a crowd.*drafts.*resume"):
        check_logits(shapes, 3)
