import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import Interpreter
from gpucheck.frames import cases

CASES = dict(cases(at_real_sizes=False))


@pytest.mark.parametrize("name", CASES)
def test_one_launch_copies_a_frame_as_the_layers_own_copies_do(name):
    CASES[name](triton_backend(BackendOptions(torch.bfloat16), Interpreter(processors=5)))
