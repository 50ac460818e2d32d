"""The cases that `make gpu-check` runs on a GPU, here in Triton's interpreter."""

import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from gpucheck import kernels, quantized

CASES = [
    pytest.param(dtype, case, id=name)
    for dtype in kernels.DTYPES
    for name, case in (*kernels.cases(dtype), *quantized.cases(dtype))
]


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter's maximum, in `route`.
@pytest.mark.parametrize(("dtype", "case"), CASES)
def test_a_kernel_equals_the_reference(dtype, case):
    kernels.run(triton_backend(BackendOptions(getattr(torch, dtype))), case)
