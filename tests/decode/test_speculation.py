"""Speculation on the real model and graphs, with every free block poisoned: no answer changes."""

import asyncio
import functools

import pytest
import torch

from decode.speculation import budget
from engine.backends.base import BackendOptions
from engine.protocol.messages import Capacity
from engine.sampling.grammar import GrammarError, Grammars
from tests.support.engine_client import connected_client, generate
from tests.support.lagging import lagging_backend
from tests.support.models import (
    EOS,
    SECOND_EOS,
    byte_tokenizer,
    engine_settings,
    random_prompt,
    tokenizer_source,
)
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper

ROOMY, TIGHT = Capacity(128, 4, 4), Capacity(22, 4, 4)
REQUESTS = [(random_prompt(9 + 2 * i, "guess"), 34 - i) for i in range(3)]
STOPS = {"stop_token_ids": (EOS, SECOND_EOS)}


class Seer:
    """Stands in for the suffix match, as a random model repeats nothing.

    It knows the answers, and is sure of itself, but has every seventh token wrong.
    """

    chance = 0.97

    def __init__(self, texts, tokens):
        self._tokens = tokens
        self._text = next((text for text in texts if text[:9] == tokens[:9]), tokens)

    def index(self, most):
        return 0

    def catch_up(self):
        return True

    def propose(self, count):
        places = range(len(self._tokens), len(self._tokens) + count)
        text = self._text + [0] * (count + 2)
        return [text[at] ^ (at % 7 == 0) for at in places], [self.chance] * count


def foresee(monkeypatch, prompts, answers):
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    monkeypatch.setattr(budget, "DRAFTERS", {"suffix": functools.partial(Seer, texts)})
    monkeypatch.setattr(budget, "_free_tokens", lambda settings: 64)
    return texts


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def compare(request, tiny, monkeypatch):
    """Answers without speculation and then with it. Returns the second engine, if they agree."""

    def run(sampling=None, requests=REQUESTS, capacity=ROOMY, folder=tiny, device=None, **options):
        options = {"capture_sizes": (1, 2, 4, 8, 16), "async_scheduling": request.param} | options
        plain = Stepper(engine_settings(folder, ROOMY, **options))
        answers = plain.generate(requests, **sampling or {})
        texts = foresee(monkeypatch, [prompt for prompt, _ in requests], answers)
        options = {"speculative_tokens": 3} | options
        engine = Stepper(engine_settings(folder, capacity, **options), device)
        assert engine.generate(requests, **sampling or {}) == answers
        assert 0 < engine.counters.spec_accepted_tokens < engine.counters.spec_draft_tokens
        engine.plain, engine.texts = plain, texts
        return engine

    return run


def scores(engine):
    return [[(t.position, t.finish_reason, t.logprob) for t in of] for of in engine.tokens]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 3},
        {"temperature": 2.0, "min_p": 0.2, "logit_bias": ((7, 3.0),)},
        {"repetition_penalty": 0.6, "logprobs": 2},
        {"frequency_penalty": -0.3, "presence_penalty": 1.0, "temperature": 0.7},
        *({"logit_bias": ((5, 99.0),), "stop_token_ids": (5,), "min_tokens": n} for n in (17, 18)),
    ],
    ids=lambda sampling: " ".join(sampling) or "greedy",
)
def test_every_sample_and_score_is_the_same_to_the_bit(compare, sampling):
    engine = compare(sampling, dtype="bfloat16")
    assert scores(engine) == scores(engine.plain)
    assert engine.counters.eager_steps == 0
    assert engine.counters.graph_steps < 0.8 * engine.plain.counters.graph_steps


@pytest.mark.parametrize(
    "options",
    [
        {"capture_sizes": ()},
        {"backend": "reference"},
        {"capture_sizes": (4,), "requests": REQUESTS[:1]},
        {"speculative_tokens": 1, "threads": 2},
        {"speculative_tokens": 15, "capture_sizes": (4, 32), "max_model_len": 45},
    ],
    ids=lambda options: " ".join(options),
)
def test_so_is_the_answer_whatever_runs_the_step(compare, options):
    counters = compare(**options).counters
    is_eager = options in ({"capture_sizes": ()}, {"backend": "reference"})
    assert (counters.eager_steps > 0, counters.graph_steps > 0) == (is_eager, not is_eager)


def test_a_device_that_runs_behind_the_host_gets_its_tokens_fed_forward(compare):
    device = lagging_backend(BackendOptions(torch.float32))
    assert compare(backend="reference", device=device).counters.eager_steps == 0


@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_moe"])
def test_latent_attention_and_experts_verify_too(compare, checkpoint, architecture):
    assert compare(folder=checkpoint(architecture)[0]).counters.eager_steps == 0


def test_a_further_rank_follows_drafts_after_a_real_handoff(checkpoint, monkeypatch, tmp_path):
    folder, oracle = checkpoint("deepseek_v3")
    prompts = [prompt for prompt, _ in REQUESTS[:2]]
    answers = [oracle.greedy(prompt, 20) for prompt in prompts]
    foresee(monkeypatch, prompts, answers)

    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, prompt, 20) for prompt in prompts))

    options = {"speculative_tokens": 3, "capture_sizes": (2, 8), "async_scheduling": True}
    with workers_of(folder, (1, 2), tmp_path, **options) as workers:
        assert asyncio.run(ask(workers)) == answers
        leader, follower = (rank.counters for rank in workers[1])
    assert 0 < leader.spec_accepted_tokens < leader.spec_draft_tokens
    assert (follower.graph_steps, follower.eager_steps) == (leader.graph_steps, 0)


def test_an_answer_ends_at_its_stop_token_or_length_wherever_in_a_draft(compare, oracle):
    prompt = REQUESTS[0][0]
    answer = oracle.greedy(prompt, 20)
    for count in range(13, 17):
        compare(requests=[(prompt, count)], max_model_len=len(prompt) + count)
        compare({"stop_token_ids": (answer[count],)}, [(prompt, 20)])


def test_a_preempted_answer_resumes_the_same(compare):
    assert compare({"temperature": 1.0}, capacity=TIGHT).counters.preemptions


def test_the_prefix_cache_gets_no_rejected_draft(compare, oracle):
    engine = compare()
    engine.scheduler.policy.speculation = None
    turns = [([*text, 1], 3) for text in engine.texts]
    assert engine.generate(turns) == [oracle.greedy(*turn) for turn in turns]
    assert [tokens[0].cached_tokens for tokens in engine.tokens] == [40, 40, 44]


@pytest.mark.parametrize("min_tokens", [0, 40])
def test_a_grammar_is_followed_through_right_wrong_and_forbidden_drafts(compare, min_tokens):
    sampling = {"grammar": "start: /[a-z]{9}-(yes|no)-[0-9]{12}é/", "temperature": 1.0} | STOPS
    engine = compare(sampling | {"min_tokens": min_tokens}, capacity=TIGHT)
    assert all(tokens[-1].finish_reason == "stop" for tokens in engine.tokens)
    assert engine.counters.spec_accepted_tokens > 15


def test_a_grammar_that_cannot_be_rolled_back_goes_on_without_drafts(compare):
    grammar = 'start: word "!" /[0-9]{20}/\nword[max_tokens=9]: /[a-y]{4}/'
    engine = compare({"grammar": grammar} | STOPS)
    assert engine.counters.spec_draft_tokens <= 2 * 3 * len(REQUESTS)


def test_a_dead_end_fails_a_matcher_only_once_the_answer_gets_there():
    a, b, c = byte_tokenizer().convert_tokens_to_ids(list("abc"))
    grammars = Grammars(tokenizer_source())
    spared, lost = (grammars.matcher('start: "a" ("b" loop | "cc")\nloop: loop') for _ in range(2))
    for matcher in (spared, lost):
        matcher.mask(0, 0)
        assert len(matcher.look_ahead([a, b, c])) == 1
    assert int.from_bytes(spared.mask(2, c), "little") == 1 << c
    with pytest.raises(GrammarError, match="nothing can match it"):
        lost.mask(2, b)


def test_drafts_change_no_answer_of_a_quantised_model_with_an_fp8_cache(compare):
    assert compare(quantization="int4", has_fp8_cache=True).counters.graph_steps
