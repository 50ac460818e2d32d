"""Steps with drafts on the Triton kernels: what a CUDA graph demands, and the tokens."""

import pytest
import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.shapes import DEEPSEEK_V3, REHEARSAL, toy, with_layers
from tests.support.capturing import WatchedDevice
from tests.support.models import Oracle, engine_settings, write_checkpoint
from tests.support.stepping import Stepper


def drafting(request_row, start, drafted):
    blocks, token_ids = tuple(range(1, 257)), [5] * (1 + drafted)
    return Row(
        AttemptId(""),
        start,
        token_ids,
        blocks,
        False,
        SamplingParams(9),
        1,
        request_row,
        drafted=drafted,
    )


@pytest.mark.parametrize("model", [with_layers(REHEARSAL.model, 2), toy(DEEPSEEK_V3)])
def test_a_step_launches_what_its_capture_did_whatever_its_drafts(model):
    sizes = {"capacity": Capacity(4096, 16, 4), "max_model_len": 4096, "max_num_batched_tokens": 16}
    settings = replace(REHEARSAL.engine(0, model=model, **sizes), speculative_tokens=3)
    device, counters = WatchedDevice(), Counters()
    runner = ModelRunner(settings, triton_backend(BackendOptions(torch.bfloat16), device))
    workspaces = {name: len(made) for name, made in runner.runtime.workspaces.items()}
    graphs = GraphRunner(runner, [16], counters)
    at_capture = device.runs[1]  # Four rows of four tokens. Eight rows of two came before.
    for drafts in ([3, 3, 3, 3], [3, 1, 2], [0, 2]):
        graphs.start(
            SchedulerOutput.of([*map(drafting, range(1, 5), [4000, 15, 700, 64], drafts)], 16)
        )
        assert device.runs[-1] == at_capture
    assert counters.eager_steps == 0
    assert workspaces == {name: len(made) for name, made in runner.runtime.workspaces.items()}


def test_uneven_drafts_get_transformers_scores(tmp_path):
    folder = write_checkpoint(
        tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )
    oracle, bias = Oracle(folder), 7
    options = {"capture_sizes": (6,), "speculative_tokens": 2, "async_scheduling": True}
    options |= {"max_model_len": 24, "max_num_batched_tokens": 17}
    engine = Stepper(engine_settings(folder, Capacity(8, 8, 2), backend="triton", **options))
    requests = [([bias] * 14, 7), ([1, 2, 3], 3)]
    answers = engine.generate(requests, logit_bias=((bias, 50.0),), logprobs=0)
    assert engine.counters.spec_accepted_tokens > 2 and engine.counters.eager_steps == 0
    for (prompt, count), answer, tokens in zip(requests, answers, engine.tokens, strict=True):
        assert answer == [bias] * count
        expected = oracle.logprobs(prompt + answer)[len(prompt) - 1 : -1, bias].tolist()
        assert [token.logprob.value for token in tokens] == pytest.approx(expected, abs=2e-4)
