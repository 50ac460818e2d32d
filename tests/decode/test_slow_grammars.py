"""A grammar that is slow on a worker delays only its own request."""

import queue
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from engine.protocol.messages import AttemptId, Capacity, ResumeRecord, Returned, SamplingParams
from engine.sampling.grammar import Grammars
from engine.scheduling.events import CompileGrammar
from engine.worker.grammar_endpoint import GrammarEndpoint
from engine.worker.loop_queue import LoopQueue
from engine.worker.rank import ignore
from tests.support.models import engine_settings, random_prompt, tokenizer_source
from tests.support.stepping import Stepper

LETTERS = "start: /[a-z]{40}/"


def stall(matcher, position):
    """Has this position's mask spin until the returned event is set."""
    released, mask = threading.Event(), matcher.mask

    def slow_mask(at, previous_id):
        while at == position and not released.is_set():
            pass
        return mask(at, previous_id)

    matcher.mask = slow_mask
    return released


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_step_leaves_a_slow_mask_behind_and_its_row_resumes(tiny, async_scheduling):
    engine = Stepper(engine_settings(tiny, Capacity(64, 16, 4), async_scheduling=async_scheduling))
    requests = [(random_prompt(9, "slow"), 12)]
    expected, make, stalls = engine.generate(requests, grammar=LETTERS), engine.grammars.matcher, []

    def matcher(grammar, output_ids):
        made = make(grammar, output_ids)
        if not output_ids:
            stalls.append(stall(made, 5))
        return made

    engine.grammars.matcher = matcher
    try:
        assert engine.generate(requests, grammar=LETTERS) == expected
    finally:
        stalls[0].set()


def test_other_rows_finish_while_a_mask_does_not(tiny):
    engine, released = Stepper(engine_settings(tiny, Capacity(64, 16, 4))), None
    for name, grammar in (("quick", LETTERS), ("slow", LETTERS), ("plain", "")):
        record = ResumeRecord((1, 2), SamplingParams(9, grammar=grammar))
        sequence = engine.scheduler.add(AttemptId(name), record, False)
        if grammar:
            sequence.use_grammar(engine.grammars.matcher(grammar))
        if name == "slow":
            released, sequence.matcher.mask_s = stall(sequence.matcher, 1), 0.01
    engine.scheduler.admit()
    try:
        while plan := engine.scheduler.schedule():
            engine.scheduler.record(engine.graphs.start(plan)())
    finally:
        released.set()
    news = engine.scheduler.drain()
    assert [n for n in news if isinstance(n, Returned)] == [
        Returned(AttemptId("slow"), "preempted")
    ]
    tokens = Counter(n.key.request_id for n in news if not isinstance(n, Returned))
    assert tokens == {"quick": 9, "slow": 1, "plain": 9}


def test_a_small_grammar_is_compiled_while_a_slow_one_is(monkeypatch):
    released, done, make = threading.Event(), queue.SimpleQueue(), Grammars.matcher

    def matcher(self, grammar, output_ids):
        if grammar != LETTERS:
            released.wait()
        done.put(grammar)
        return make(self, grammar, output_ids)

    monkeypatch.setattr(Grammars, "matcher", matcher)
    settings = SimpleNamespace(tokenizer=tokenizer_source())
    rank = SimpleNamespace(settings=settings, loop_queue=LoopQueue())
    endpoint = GrammarEndpoint(rank)
    for op in (
        CompileGrammar('start: "slow"', (), True),
        CompileGrammar('start: "resumed"', (0,), False),
        CompileGrammar(LETTERS, (), False),
    ):
        endpoint.operations[CompileGrammar](op, ignore)
    try:
        assert done.get(timeout=30) == LETTERS
    finally:
        released.set()
        endpoint.close()
        rank.loop_queue.close()
    assert done.qsize() == 2
