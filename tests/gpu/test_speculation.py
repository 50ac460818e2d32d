"""Steps with drafts on the Triton kernels: what a CUDA graph demands, and the tokens."""

import pytest
import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Drafting, Row, SchedulerOutput
from gpucheck.shapes import DEEPSEEK_V3, REHEARSAL, toy, with_layers
from tests.support.capturing import WatchedDevice
from tests.support.drafters import add_mtp, always_draft, random_eagle3, with_method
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


@pytest.mark.parametrize("method", ["mtp", "eagle3", "draft_model"])
def test_so_do_a_drafters_passes(tiny, tmp_path, method):
    folder, draft = tiny, tiny
    if method == "mtp":
        folder, draft = write_checkpoint(tmp_path / "model", "deepseek_v3"), None
        add_mtp(folder, tmp_path / "block", "deepseek_v3")
    elif method == "eagle3":
        draft = random_eagle3().save(tmp_path)
    settings = engine_settings(
        folder, Capacity(256, 16, 4), "bfloat16", "triton", max_model_len=4096
    )
    device = WatchedDevice()
    backend = triton_backend(BackendOptions(torch.bfloat16), device)
    runner = ModelRunner(with_method(settings, method, draft), backend)
    workspaces = {name: len(made) for name, made in device.workspaces.items()}
    graphs = GraphRunner(runner, [16], Counters())
    at_capture = device.runs.copy()
    for drafts, passes in (([3, 3, 3, 3], 3), ([3, 1, 2], 2), ([0, 2], 1)):
        rows = [*map(drafting, range(1, 5), [4000, 15, 700, 64], drafts)]
        plan = Drafting([0] * len(rows), passes, [row.end + passes for row in rows])
        device.runs.clear()
        graphs.start(SchedulerOutput.of(rows, 16).with_input(drafting=plan))
        assert len(device.runs) == 1 + passes
        assert all(names(run) in map(names, at_capture) for run in device.runs)
    assert workspaces == {name: len(made) for name, made in device.workspaces.items()}


def names(launches):
    """torch's temporary tensors have other addresses in each run, though not in a graph's pool."""
    return [launch[0] if launch[0].startswith("aten.") else launch for launch in launches]


def test_a_draft_model_on_the_triton_kernels_foresees_its_twin(tmp_path, monkeypatch):
    always_draft(monkeypatch)
    folder = write_checkpoint(
        tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1
    )
    options = {"capture_sizes": (3,), "max_model_len": 12, "max_num_batched_tokens": 4}
    settings = engine_settings(folder, Capacity(4, 8, 1), backend="triton", **options)
    engine = Stepper(with_method(settings, "draft_model", folder, tokens=2))
    assert engine.generate([([1, 2, 3], 7)]) == [Oracle(folder).greedy([1, 2, 3], 7)]
    assert engine.counters.spec_accepted_tokens == engine.counters.spec_draft_tokens == 3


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
