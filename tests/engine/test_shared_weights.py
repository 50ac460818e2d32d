"""Packed weights in a file that a host's workers share."""

import os
import sys
from pathlib import Path

import pytest
import torch

from engine.backends.cpu.packed_weights import SharedWeights
from engine.backends.cpu.shared_memory import create_memory_file
from engine.protocol.messages import Capacity
from tests.support.models import engine_settings, random_prompt
from tests.support.stepping import logits_at

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares weights")


@pytest.fixture
def file():
    descriptor = create_memory_file("weights")
    yield f"/proc/self/fd/{descriptor}"
    os.close(descriptor)


def never(_):
    raise AssertionError("a stored weight was packed again")


def test_a_weight_is_packed_once_and_nobody_can_write_to_it(file, monkeypatch):
    monkeypatch.setattr("engine.backends.cpu.packed_weights._CHUNK_BYTES", 2 << 20)
    values = [torch.randn(size, 1024) for size in (1, 400, 400, 1500)]  # They take three chunks.
    first, second = SharedWeights(file), SharedWeights(file)
    for each in values:
        first.store(each.shape, each.dtype, lambda to, each=each: to.copy_(each))
    found = [second.store(each.shape, each.dtype, never) for each in values]
    del first, second
    assert all(map(torch.equal, found, values))
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    assert {fields[1] for fields in maps if "/memfd:weights" in fields} == {"r--s"}


def test_what_a_dying_worker_leaves_half_packed_is_packed_again(file):
    def die(to):
        to[:5] = 7
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SharedWeights(file).store((10,), torch.int32, die)
    assert (
        SharedWeights(file).store((10,), torch.int32, lambda to: to.fill_(7)).tolist() == [7] * 10
    )
    with pytest.raises(RuntimeError, match="different weights"):
        SharedWeights(file).store((11,), torch.int32, never)


@pytest.mark.parametrize(
    ("architecture", "quantization"),
    [("llama", None), ("deepseek_v3", None), ("qwen3_moe", "int8")],
)
def test_a_second_worker_adds_no_byte_and_computes_the_same(
    checkpoint, file, architecture, quantization
):
    def logits(**keys):
        folder, capacity = checkpoint(architecture)[0], Capacity(16, 16, 1)
        settings = engine_settings(folder, capacity, quantization=quantization, **keys)
        return logits_at(settings, random_prompt(30, 0), [20, 30])

    alone, first = logits(), logits(weights_file=file)
    blocks = os.stat(file).st_blocks
    assert torch.equal(first, alone) and torch.equal(logits(weights_file=file), alone)
    assert os.stat(file).st_blocks == blocks > 0
    assert torch.equal(logits(weights_file=f"{file}-out-of-reach"), alone)
