"""`chunked_scan` and `expand_latents` against the usual kernels, and against transformers."""

import dataclasses

import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from engine.backends.arguments import ScanWeights, StateCache
from engine.backends.base import BackendOptions
from engine.backends.loader import create_backend
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.models.layers import chunked_scan as scanning
from engine.models.layers import expanded_latents as expanding
from engine.models.prefill_options import with_prefill_options
from engine.models.spec import StateSpec
from engine.protocol.messages import AttemptId, Capacity, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.op_kernels import state_batch
from gpucheck.paged import ints
from gpucheck.shapes import DEEPSEEK_V3, MAMBA2, QWEN3_8B, SPARSE_MLA, layer
from tests.kvtransfer.test_ranks import LONGER, PROMPTS, answers
from tests.support import models
from tests.support.models import engine_settings, in_block_fp8, random_prompt
from tests.support.ranks import workers_of
from tests.support.stepping import logits_at

ARCHITECTURES = ["mamba2", "qwen3_next", "deepseek_v3"]
STATE = StateSpec(2, 6, 16, 32, 4)
PROMPT = random_prompt(250, "options")


def with_option(model):
    is_latent = "mla" in model.features
    return with_prefill_options(model, not is_latent, is_latent)


def settings_of(folder, has_option=True, **options):
    settings = engine_settings(folder, Capacity(24, 16, 3), max_num_batched_tokens=256, **options)
    return replace(settings, model=with_option(settings.model)) if has_option else settings


@pytest.fixture(autouse=True)
def small_spans(monkeypatch):
    """Tiny prompts then cross several spans and blocks, whose edges do not line up."""
    monkeypatch.setattr(expanding, "SPAN", 48)
    monkeypatch.setattr(expanding, "QUERY_BLOCK", 20)


class Scan:
    def __init__(self, is_mamba, backend="cpu"):
        torch.manual_seed(0)
        self.backend = create_backend(backend, BackendOptions(torch.float32))
        self.x = torch.randn(300, STATE.groups, STATE.channels // STATE.groups) / 2
        self.gates = 2 * torch.randn(300, STATE.heads * (1 if is_mamba else 2))
        self.gates[40], self.gates[50] = 1e4, -1e4
        rates = torch.logspace(-3, 1, STATE.heads)  # From heads that hardly forget to the opposite.
        skips, limits = (torch.randn(6), (0.01, 8.0)) if is_mamba else (None, (0.0, 1e30))
        self.weights = ScanWeights(rates, torch.randn(6), skips, limits)
        self.memories = torch.randn(12, STATE.heads, STATE.key_size, STATE.value_size)

    def run(self, is_chunked, batch, first=0, memories=None):
        tokens = slice(first, first + len(batch.positions))
        memories = self.memories.clone() if memories is None else memories
        out = torch.full((len(batch.positions), STATE.heads * STATE.value_size), torch.nan)
        cache = StateCache(STATE, torch.empty(0), memories)
        arguments = (out, self.x[tokens], self.gates[tokens], self.weights, cache, batch)
        if is_chunked:
            scanning.chunked_scan(self.backend, *arguments)
        else:
            self.backend.ops.scan(*arguments)
        return out, memories


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("is_mamba", [False, True])
def test_a_chunked_scan_starts_from_and_saves_the_same_states(is_mamba, at_once, monkeypatch):
    monkeypatch.setitem(scanning.CHUNKS_AT_ONCE, "cpu", at_once)
    scan, saved = Scan(is_mamba), torch.zeros(240, dtype=torch.int32)
    scan.memories[2] = torch.nan  # A row that starts at position 0 must not read its state.
    saved[[1, 31, 32, 133, 135, 239]] = ints([6, 7, 8, 9, 10, 11])
    batch = state_batch(scan.backend, [(9, 1), (0, 133), (7, 3), (45, 103)], [1, 2, 3, 4])
    batch = dataclasses.replace(batch, first_states=ints([1, 2, 5, 5]), saved_states=saved)
    (out, memories), (expected, expected_memories) = (scan.run(each, batch) for each in (1, 0))
    assert_close(out, expected, rtol=1e-4, atol=1e-4)
    assert_close(memories, expected_memories, rtol=1e-4, atol=1e-4)
    short_tokens, untouched_by_long_rows = [0, 134, 135, 136], [0, 1, 3, 5, 10]
    assert out[short_tokens].equal(expected[short_tokens]) and not out.equal(expected)
    assert memories[untouched_by_long_rows].equal(expected_memories[untouched_by_long_rows])


@pytest.mark.parametrize("is_mamba", [False, True])
def test_steps_that_end_where_chunks_do_change_no_bit(is_mamba):
    scan = Scan(is_mamba)
    whole, expected = scan.run(True, state_batch(scan.backend, [(0, 170)], [1]))
    first, memories = scan.run(True, state_batch(scan.backend, [(0, 64)], [1]))
    second, _ = scan.run(True, state_batch(scan.backend, [(64, 106)], [1]), 64, memories)
    assert torch.cat([first, second]).equal(whole) and memories.equal(expected)


def test_a_chunked_scan_shares_a_step_with_tritons_kernel():
    scan = Scan(is_mamba=False, backend="triton")
    batch = state_batch(scan.backend, [(3, 40), (9, 1)], [1, 2])
    assert_close(scan.run(True, batch), Scan(False).run(False, batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_logits_match_transformers(architecture, backend, checkpoint):
    (folder, oracle), ends = checkpoint(architecture), [37, 38, 150, 155, 250]
    usual, actual = (
        logits_at(settings_of(folder, has_option, backend=backend), PROMPT, ends)
        for has_option in (False, True)
    )
    assert_close(actual, oracle.logits(PROMPT)[[end - 1 for end in ends]], rtol=0, atol=5e-4)
    assert not actual.equal(usual)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_decode_rows_beside_a_prompt_keep_their_bits(architecture, checkpoint):
    """The last two steps have one shape, so the second replays the first's recording."""

    def row(number, start, end, is_prompt=True):
        blocks = tuple(range(8 * number - 7, 8 * number + 1))
        key, params = AttemptId(str(number)), SamplingParams(9)
        return Row(key, start, PROMPT[start:end], blocks, is_prompt, params, 0, number)

    steps = [
        [row(1, 0, 5), row(3, 0, 9)],
        [row(1, 5, 6, False), row(2, 0, 50), row(3, 9, 10, False)],
        [row(2, 0, 50), row(3, 10, 11, False), row(1, 6, 7, False)],
    ]

    def logits(has_option):
        runner, each = ModelRunner(settings_of(checkpoint(architecture)[0], has_option)), []
        for rows in steps:
            runner.start(SchedulerOutput.of(rows, 16))()
            each.append(runner.model.logits[: len(rows)].clone())
        return torch.cat(each)

    actual, usual = logits(True), logits(False)
    assert (actual == usual).all(1).tolist() == [True] * 3 + [False, True, False, True, True]
    assert_close(actual, usual, rtol=0, atol=5e-4)


@pytest.mark.parametrize("architecture", ["qwen3_next", "deepseek_v3"])
def test_greedy_tokens_match_through_a_handoff(architecture, checkpoint, tmp_path, monkeypatch):
    folder, oracle = checkpoint(architecture)
    described = with_option(describe_model(folder))
    monkeypatch.setattr(models, "describe_model", lambda *arguments, **keys: described)
    with workers_of(folder, (2, 1), tmp_path, max_num_batched_tokens=64) as workers:
        assert answers(workers) == [oracle.greedy(prompt, 8) for prompt in [*PROMPTS, LONGER]]
        counters = workers[1][0].counters
    assert counters.graph_steps and not (counters.eager_steps or counters.prefill_tokens)


def test_latents_are_expanded_by_fp8_weights_and_from_an_fp8_cache(checkpoint, tmp_path):
    quantised, _ = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path)
    # With one layer, no rounding to FP8 comes after the sums that differ.
    first_layer = describe_model(quantised, overrides={"num_hidden_layers": 1}, has_fp8_cache=True)
    usual, actual = (
        logits_at(replace(settings_of(quantised), model=model), PROMPT, [100, 250])
        for model in (first_layer, with_option(first_layer))
    )
    assert_close(actual, usual, rtol=0, atol=5e-4)
    assert not actual.equal(usual)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_16_bit_activations_lose_no_more_than_they_usually_do(architecture, checkpoint):
    folder, oracle = checkpoint(architecture)
    ends, options = [50, 150, 250], {"backend": "reference", "dtype": "float16"}
    usual, actual = (
        logits_at(settings_of(folder, has_option, **options), PROMPT, ends)
        - oracle.logits(PROMPT)[[end - 1 for end in ends]]
        for has_option in (False, True)
    )
    assert actual.abs().mean() < 2 * usual.abs().mean()


def test_only_rows_that_save_multiplications_are_expanded():
    mla = DEEPSEEK_V3.layers[0].mixer
    gaining = [(0, 32), (100_000, 172), (100, 128)]
    losing = [(0, 31), (100_000, 170), (5000, 128)]
    assert all(expanding.gains(mla, range(cached, cached + new)) for cached, new in gaining)
    assert not any(expanding.gains(mla, range(cached, cached + new)) for cached, new in losing)


def test_a_store_keeps_what_an_option_computed_apart():
    assert all(with_option(model).identity != model.identity for model in (MAMBA2, DEEPSEEK_V3))


def test_the_plan_counts_the_second_copy_of_the_expanding_matrix():
    added = with_option(DEEPSEEK_V3).weight_bytes - DEEPSEEK_V3.weight_bytes
    assert added == 2 * 16 * (128 + 128) * 512 * 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (QWEN3_8B, (True, False), "chunked_scan: this model has no"),
        (DEEPSEEK_V3, (True, True), "chunked_scan: this model has no"),
        (MAMBA2, (True, True), "expand_latents: this model has no"),
        (replace(DEEPSEEK_V3, layers=(layer(SPARSE_MLA, None),)), (False, True), "is sparse"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(model, options, message):
    assert with_prefill_options(model, False, False) == model
    with pytest.raises(ConfigError, match=message):
        with_prefill_options(model, *options)
