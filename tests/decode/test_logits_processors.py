"""Biases, grammars and log-probabilities on the real model and graphs, through preemption."""

import re

import pytest
import torch

from engine.backends.reference import gumbel_noise
from engine.protocol.messages import AttemptId, Capacity, ResumeRecord, SamplingParams
from engine.runner.input_batch import noise_key
from tests.support.models import (
    EOS,
    SECOND_EOS,
    VOCAB,
    byte_tokenizer,
    engine_settings,
    random_prompt,
)
from tests.support.stepping import Stepper

REQUESTS = [(random_prompt(20 + i, "steer"), 30) for i in range(4)]


@pytest.fixture(params=["cpu", "cpu, overlapped", "reference"])
def engine(request, tiny):
    """Its pool is too small for all the requests."""
    backend, _, overlaps = request.param.partition(",")
    options = {"capture_sizes": (1, 4), "async_scheduling": bool(overlaps), "backend": backend}
    engine = Stepper(engine_settings(tiny, Capacity(9, 16, 4), **options))
    yield engine
    assert engine.counters.eager_steps == 0 or backend == "reference"


def follow(oracle, prompt, count, choose):
    output = []
    while len(output) < count:
        output.append(choose(oracle.logits(prompt + output)[-1].clone(), len(output)))
    return output


def test_logit_bias(engine, oracle):
    biases = {oracle.greedy(REQUESTS[0][0], 1)[0]: -100.0, 7: 3.5, VOCAB - 1: 2.5}

    def choose(logits, position):
        logits[list(biases)] += torch.tensor(list(biases.values()))
        return int(logits.argmax())

    outputs = engine.generate(REQUESTS, logit_bias=tuple(biases.items()))
    assert outputs == [follow(oracle, *request, choose) for request in REQUESTS]
    assert 7 in outputs[0] and engine.counters.preemptions


def test_min_p_counts_after_temperature(engine, oracle):
    def choose(logits, position, min_p=0.2):
        chances = (logits / 2).softmax(0)
        noise = gumbel_noise(torch.tensor(noise_key(3, 0, position)), VOCAB)
        return int((logits / 2 + noise).masked_fill(chances < min_p * chances.max(), -1e9).argmax())

    outputs = engine.generate(REQUESTS, temperature=2.0, min_p=0.2, seed=3)
    assert outputs == [follow(oracle, *request, choose) for request in REQUESTS]
    assert outputs != engine.generate(REQUESTS, temperature=2.0, seed=3)


def test_min_tokens_holds_off_every_stop_token_until_then(engine):
    eager = {"logit_bias": ((5, 100.0), (6, 90.0)), "stop_token_ids": (5, 6)}
    for least in (0, 1, 25):
        for output in engine.generate(REQUESTS, min_tokens=least, **eager):
            assert (len(output), output[-1]) == (least + 1, 5)


def test_logprobs_are_the_models_own_whatever_changes_the_choice(engine, oracle):
    processed = {"temperature": 1.5, "frequency_penalty": 1.0, "logit_bias": ((9, 4.0),)}
    outputs = engine.generate(REQUESTS, logprobs=3, prompt_logprobs=2, **processed)
    assert engine.counters.preemptions
    for (prompt, _), output, tokens in zip(REQUESTS, outputs, engine.tokens, strict=True):
        assert [token.prompt_logprobs is None for token in tokens] == [False] + [True] * 29
        scores = tokens[0].prompt_logprobs + [token.logprob for token in tokens]
        sequence = prompt + output
        rows = zip(oracle.logprobs(sequence[:-1]), sequence[1:], scores, strict=True)
        for index, (expected, token_id, score) in enumerate(rows):
            top = expected.topk(2 if index < len(prompt) - 1 else 3)
            assert score.top_ids == top.indices.tolist()
            wanted = [float(expected[token_id]), *top.values.tolist()]
            assert [score.value, *score.top_values] == pytest.approx(wanted, abs=2e-4)


def test_a_prompt_scores_the_same_cold_and_warm(engine):
    request = [(random_prompt(100, "warm"), 1)]
    engine.generate(request, prompt_logprobs=1)
    [[cold]] = engine.tokens
    engine.generate(request)
    assert engine.tokens[0][0].cached_tokens == 96
    engine.generate(request, prompt_logprobs=1)
    [[warm]] = engine.tokens
    assert (len(warm.prompt_logprobs), warm.cached_tokens) == (99, 0)
    assert warm.prompt_logprobs == cold.prompt_logprobs


def test_a_grammar_goes_on_where_preemption_left_it(engine):
    pattern = "[a-z]{9}-(yes|no)-[0-9]{12}é"
    sampling = {"grammar": f"start: /{pattern}/", "temperature": 1.0}
    sampling |= {"stop_token_ids": (EOS, SECOND_EOS), "min_tokens": 30}  # The grammar's end wins.
    requests = [(prompt, 40) for prompt, _ in REQUESTS]
    together = engine.generate(requests, **sampling)
    assert engine.counters.preemptions
    assert together == [engine.generate([request], **sampling)[0] for request in requests]
    for *text, last in together:
        assert re.fullmatch(pattern, byte_tokenizer().decode(text)) and last in (EOS, SECOND_EOS)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 100.0, "top_p": 0.9, "min_p": 0.1}])
def test_min_tokens_gives_way_where_a_grammar_allows_only_stop_tokens(engine, sampling):
    a, b, c = byte_tokenizer().convert_tokens_to_ids(list("abc"))
    early = {"grammar": "start: /[ab]b[ab]c/", "stop_token_ids": (b, c, EOS), "min_tokens": 9}
    outputs = engine.generate(REQUESTS, repetition_penalty=0.01, **early, **sampling)
    assert outputs == [[a, b]] * len(REQUESTS)


def test_a_grammar_that_leads_nowhere_fails_its_own_row_alone(engine, oracle):
    grammar = 'start: "ab" loop\nloop: loop'
    for name, params in (("lost", SamplingParams(9, grammar=grammar)), ("ok", SamplingParams(9))):
        sequence = engine.scheduler.add(AttemptId(name), ResumeRecord((1, 2), params), False)
        if params.grammar:
            sequence.use_grammar(engine.grammars.matcher(grammar))
    engine.scheduler.admit()
    while plan := engine.scheduler.schedule():
        engine.scheduler.record(engine.graphs.start(plan)())
    news = engine.scheduler.drain()
    assert [n.token_id for n in news if n.key.request_id == "ok"] == oracle.greedy([1, 2], 9)
    last = [n for n in news if n.key.request_id == "lost"][-1]
    assert (last.cause, last.detail) == ("grammar", "nothing can match it from here on")


def test_choices_share_their_prompt_but_nothing_else_does_with_prefix_caching_off(tiny):
    engine = Stepper(engine_settings(tiny, Capacity(64, 16, 4), enable_prefix_caching=False))
    cached = []
    for index, group in enumerate(["a", "a", "b", "", ""]):
        record = ResumeRecord(tuple(range(40)), SamplingParams(1), choice_group=group)
        engine.scheduler.add(AttemptId(str(index)), record, False)
        engine.scheduler.admit()
        while plan := engine.scheduler.schedule():
            engine.scheduler.record(engine.graphs.start(plan)())
        cached += [token.cached_tokens for token in engine.scheduler.drain()]
    assert cached == [0, 32, 0, 0, 0]
