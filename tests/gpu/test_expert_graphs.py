"""Divided experts on the `triton` backend: in its interpreter, and as a CUDA graph demands."""

import dataclasses
import re
import threading

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from engine.backends.arguments import ExpertWork
from engine.backends.base import BackendOptions
from engine.backends.info import ALL_FORMATS
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import Interpreter
from engine.config import EngineSettings, EplbConfig
from engine.distributed.dispatch import ExactDispatcher
from engine.models.divided_experts import dispatch_bytes
from engine.models.layers.builder import ModelBuilder
from engine.protocol.messages import Capacity
from gpucheck.quantized import random_weight
from gpucheck.shapes import DEEPSEEK_V3, in_few_bits, toy
from tests.support.capturing import NotCapturable, WatchedDevice
from tests.support.replicas import SteppedReplica, reshuffle, row
from tests.support.stepping import logits_at

TOKENS = [5, 17, 200, 31, 9]


def settings(model, backend="triton"):
    model = replace(toy(model, layers=1), dtype="float32")
    return EngineSettings(model, backend, Capacity(32, 16, 3), 128, 4, capture_sizes=(3,))


def reshuffling(runner):
    runner.loaded.experts.eplb.policy = reshuffle


def backend_on(runtime):
    created = triton_backend(BackendOptions(torch.float32), runtime)
    return dataclasses.replace(created, formats=ALL_FORMATS)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_eager_steps_and_graphs_give_the_references_logits_while_experts_move(monkeypatch):
    # The warm-up is left out for speed.
    monkeypatch.setattr("engine.runner.model_runner.warm_up_steps", lambda *_, **__: ())
    lock = threading.Lock()

    class Shared(Interpreter):
        def run_kernel(self, *arguments, **options):
            with lock:  # The ranks are threads, and a process has only one interpreter.
                super().run_kernel(*arguments, **options)

    def backend():
        return backend_on(Shared())

    replica = SteppedReplica(settings(DEEPSEEK_V3), 2, 1, EplbConfig(1, 1, 2), reshuffling, backend)
    _, logits = replica.step([], [row(TOKENS[:3])])
    monkeypatch.delattr(ExactDispatcher, "dispatch")
    before = replica.placements
    logits = [logits, *(replica.step([], [row([TOKENS[at]], at)])[1] for at in (3, 4))]
    assert replica.placements != before
    expected = logits_at(settings(DEEPSEEK_V3, "reference"), TOKENS, [3, 4, 5])
    assert_close(torch.cat(logits), expected, atol=1e-4, rtol=0)


@pytest.fixture
def watched(monkeypatch):
    # No Triton kernel runs here, and the ids that `route` leaves unwritten must name experts.
    allocate = ModelBuilder.allocate
    monkeypatch.setattr(ModelBuilder, "allocate", lambda *arguments: allocate(*arguments).zero_())

    def start(model, prepare):
        eplb = EplbConfig(1, 1, 4)
        return SteppedReplica(
            settings(model), 2, 2, eplb, prepare, lambda: backend_on(WatchedDevice())
        )

    return start


@pytest.mark.parametrize(
    "model", [DEEPSEEK_V3, in_few_bits(toy(DEEPSEEK_V3))], ids=["dense", "int4"]
)
def test_a_graph_launches_the_same_whatever_its_live_tokens_and_placement(watched, model):
    replica = watched(model, reshuffling)
    first, reserved = replica.placements, replica.experts[0].buffers.size_bytes
    replica.step([row([1])], [])
    replica.step([row([1], 1), row([2], 0, 2), row([3], 0, 3)], [row([4])])
    replica.step([], [row([4], 1)])
    assert replica.placements != first
    assert reserved < dispatch_bytes(replica.runners[0].settings)
    for runner in replica.runners:
        # A graph's temporaries have fixed addresses, which these runs do not imitate.
        at_capture, *replays = (re.sub("0x[0-9a-f]+", "", str(run)) for run in runner.runtime.runs)
        assert "group_pairs" in at_capture and replays == [at_capture] * 3


def test_the_exact_dispatcher_could_not_be_captured(watched):
    with pytest.raises(NotCapturable, match="a host sync"):
        watched(DEEPSEEK_V3, lambda runner: setattr(runner.loaded.experts, "pads_buckets", False))


@pytest.mark.parametrize("scheme", ["w8a8", "act_order", "nvfp4"])
def test_a_quantised_expert_moves_with_all_of_its_arrays(scheme):
    matmul, x = backend_on(Interpreter()).matmul, torch.randn(1, 32)
    stacks = [
        matmul.prepare_private_stack(2, lambda _, n=n: random_weight(scheme, n, 32))
        for n in (64, 32)
    ]

    def outputs():
        work = ExpertWork(*(torch.zeros(1, 3, width) for width in (64, 32, 32)))
        matmul.run_choices(x, stacks, torch.tensor([[0, -1, 1]], dtype=torch.int32), work)
        return work.outputs[0]

    first, skipped, second = outputs()
    assert not (first.equal(second) or skipped.any())
    for stack in stacks:
        for to, source in zip(*(matmul.matrix_memory(stack, at) for at in (0, 1)), strict=True):
            to.view(torch.uint8).copy_(source.view(torch.uint8))
    assert outputs()[0].equal(second)
