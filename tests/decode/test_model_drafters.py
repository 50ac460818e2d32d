"""No drafter's model changes an answer, with every free block poisoned.

A random drafter is hardly ever right about a greedy token. At a high temperature the noise decides
most tokens, and a drafter gets the same noise.
"""

import random

import pytest
import torch

from decode.speculation.model_drafter import Acceptance
from engine.backends.base import BackendOptions
from engine.protocol.messages import Capacity
from tests.support.drafters import patterned_text, with_method
from tests.support.lagging import lagging_backend
from tests.support.models import EOS, SECOND_EOS, Oracle, engine_settings, random_prompt
from tests.support.stepping import Stepper

pytestmark = pytest.mark.usefixtures("drafts_always")
METHODS = ["mtp", "eagle3", "draft_model"]
ROOMY, TIGHT = Capacity(128, 4, 4), Capacity(22, 4, 4)
REQUESTS = [(patterned_text(9 + 13 * i, i), 34 - i) for i in range(3)]
HOT = {"temperature": 4.0, "seed": 5}


def compare(
    folder, *drafter, sampling=None, requests=REQUESTS, capacity=ROOMY, device=None, **options
):
    """Answers without a drafter and then with it. Returns the second engine, if they agree."""
    options = {"capture_sizes": (1, 2, 4, 8, 16)} | options
    plain = Stepper(engine_settings(folder, ROOMY, **options))
    answers = plain.generate(requests, **sampling or {})
    engine = Stepper(with_method(engine_settings(folder, capacity, **options), *drafter), device)
    assert engine.generate(requests, **sampling or {}) == answers
    assert engine.tokens == plain.tokens or engine.counters.preemptions
    assert engine.counters.spec_accepted_tokens > 0
    return engine


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.0, "seed": 3, "top_k": 8, "top_p": 0.9},
        {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logprobs": 2},
    ],
    ids=["greedy", "seeded", "penalties and logprobs"],
)
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_answers_are_the_same_and_every_pass_replays_a_graph(
    trained, method, sampling, overlaps
):
    engine = compare(*trained(method), sampling=sampling, async_scheduling=overlaps)
    assert engine.counters.eager_steps == 0
    eager = engine.runner._recorded._recordings
    assert all(key.shape.has_prompts for key in eager if hasattr(key, "kind"))


@pytest.mark.parametrize("method", METHODS)
def test_a_grammar_holds_for_every_draft_token(trained, method):
    sampling = HOT | {"grammar": "start: /[a-z]{25}[0-9]/", "stop_token_ids": (EOS, SECOND_EOS)}
    engine = compare(*trained(method), sampling=sampling | {"temperature": 0.7})
    assert all(len(tokens) == 27 for tokens in engine.tokens)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_preempted_answer_resumes_with_the_same_tokens(trained, method, overlaps):
    engine = compare(*trained(method), sampling=HOT, capacity=TIGHT, async_scheduling=overlaps)
    assert engine.counters.preemptions


@pytest.mark.parametrize("method", METHODS)
def test_blocks_kept_for_a_draft_are_given_up_before_anyone_is_preempted(trained, method):
    """The answers need every block in the end."""
    requests = [(patterned_text(9, seed), 24) for seed in range(2)]
    engine = compare(*trained(method), requests=requests, capacity=Capacity(16, 4, 2))
    assert not engine.counters.preemptions


@pytest.mark.parametrize("method", METHODS)
def test_an_answer_may_reach_the_last_position(trained, method):
    compare(*trained(method), requests=[(patterned_text(10, 0), 22)], max_model_len=32)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options", [{"capture_sizes": ()}, {"backend": "reference"}, {"quantization": "int8"}]
)
def test_drafts_need_no_graphs_or_kernels_and_may_be_quantised(trained, method, options):
    engine = compare(*trained(method), requests=REQUESTS[:2], **options)
    assert bool(engine.runner.settings.model.drafter.model.quantization) == (
        "quantization" in options
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_host_reads_nothing_before_a_lagging_device_has_written_it(trained, method):
    device = lagging_backend(BackendOptions(torch.float32))
    compare(*trained(method), sampling=HOT, device=device, async_scheduling=True)


@pytest.mark.parametrize("architecture", ["qwen3_5", "glm_moe_dsa"])
def test_mtp_serves_recurrent_layers_and_sparse_attention(with_mtp, architecture):
    counters = compare(with_mtp(architecture)[0], "mtp", sampling=HOT).counters
    assert counters.spec_accepted_tokens < counters.spec_draft_tokens


@pytest.mark.parametrize("architecture", ["mistral", "mamba2"])
def test_a_model_may_have_only_windows_or_only_states(checkpoint, architecture, eagle3, small):
    for drafter in (("eagle3", eagle3), ("draft_model", small)):
        counters = compare(checkpoint(architecture)[0], *drafter, sampling=HOT).counters
        assert counters.spec_accepted_tokens < counters.spec_draft_tokens


@pytest.mark.parametrize("method", METHODS)
def test_a_cached_prefix_brings_the_drafters_kv_with_it(trained, method):
    folder, *drafter = trained(method)
    warm, cold = (Stepper(with_method(engine_settings(folder, ROOMY), *drafter)) for _ in range(2))
    prompt = patterned_text(21, "first turn")
    (answer,) = warm.generate([(prompt, 20)], temperature=1.0)
    second_turn = [(prompt + answer[:17] + patterned_text(5, "second turn"), 12)]
    warm.drafts.clear()
    assert warm.generate(second_turn) == cold.generate(second_turn)
    assert warm.counters.prefix_hit_tokens == 36
    assert warm.drafts == cold.drafts != []


def test_a_draft_model_catches_up_on_the_steps_and_the_cached_blocks_that_it_missed(
    tiny, small, monkeypatch
):
    engine = Stepper(
        with_method(engine_settings(tiny, ROOMY, capture_sizes=(4,)), "draft_model", small)
    )
    prompt, oracle = random_prompt(50, "missed"), Oracle(small)
    with monkeypatch.context() as backed_off:
        backed_off.setattr(Acceptance, "rate", 0.0)
        (answer,) = engine.generate([(prompt, 20)])
    assert not engine.drafts
    engine.generate([(prompt + answer, 12)])
    assert engine.counters.prefix_hit_tokens == 68 and len(engine.drafts) > 5
    for tokens, draft in engine.drafts:
        assert draft.token_ids == oracle.greedy(tokens, len(draft.token_ids))


def test_a_drafter_whose_cache_holds_no_numbers_proposes_nothing(trained):
    folder, *drafter = trained("mtp")
    engine = Stepper(with_method(engine_settings(folder, ROOMY), *drafter))
    answers = engine.generate(REQUESTS[2:])
    engine.runner.cache.layers[-1].latents.fill_(torch.nan)
    engine.drafts.clear()
    assert engine.generate(REQUESTS[2:]) == answers
    assert engine.counters.prefix_hit_tokens and not engine.drafts


@pytest.mark.parametrize("seed", range(6))
def test_a_models_twin_is_never_wrong_however_drafting_starts_and_stops(tiny, monkeypatch, seed):
    """It would be, if any of its KV were missing or came from a rejected token."""
    chance = random.Random(seed)
    monkeypatch.setattr(Acceptance, "rate", property(lambda _: chance.choice((0.0, 0.5, 0.97))))
    monkeypatch.setattr(Acceptance, "chance", lambda *_: chance.choice((0.0, 0.97, 0.97)))
    shared = random_prompt(chance.randrange(20), seed)
    sizes = [(chance.randint(1, 15), chance.randint(10, 30)) for _ in range(6)]
    counters = compare(
        *(tiny, "draft_model", tiny, chance.randint(1, 5)),
        requests=[(shared + random_prompt(size, count), count) for size, count in sizes],
        sampling=chance.choice(({}, HOT | {"temperature": 1.0})),
        capacity=Capacity(chance.choice((20, 40, 128)), 4, 3),
        async_scheduling=bool(seed % 2),
    ).counters
    assert counters.spec_accepted_tokens == counters.spec_draft_tokens
