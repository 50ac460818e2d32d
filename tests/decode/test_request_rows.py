"""A request's row on the device: a step sends only differences, and a batch is sampled once."""

import pytest

from engine.protocol.messages import AttemptId, Capacity, ResumeRecord, SamplingParams
from tests.support.models import engine_settings, random_prompt
from tests.support.stepping import Stepper

PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.3}


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def make_engine(request, tiny):
    def make(rows=4, **options):
        options |= {"capture_sizes": (1, 4), "async_scheduling": request.param}
        return Stepper(engine_settings(tiny, Capacity(64, 16, rows), **options))

    return make


def test_each_block_and_each_counted_token_is_sent_once(make_engine, monkeypatch):
    engine, prompt, outputs = make_engine(), random_prompt(100, "sent once"), []
    start = engine.graphs.start
    monkeypatch.setattr(engine.graphs, "start", lambda o: outputs.append(o) or start(o))
    [answer] = engine.generate([(prompt, 40)], **PENALTIES)
    rows = [output.rows[0] for output in outputs]
    updates = [update for output in outputs for update in output.model_input.block_updates]
    assert [block for update in updates for block in update.blocks] == list(rows[-1].blocks)
    assert [token for row in rows for token in row.history] == prompt + answer[:-2]
    assert max(len(row.history) for row in rows if not row.is_prefill) == 1


def test_a_row_keeps_nothing_of_its_last_owner(make_engine):
    requests = [(random_prompt(size, "owners"), 12) for size in (60, 5, 30)]
    rules = [PENALTIES, {"temperature": 1.0, "min_p": 0.2, "top_k": 5}, {}, PENALTIES]
    engine = make_engine(rows=1)
    for sampling, request in zip(rules, [*requests, requests[1]], strict=True):
        fresh = make_engine(rows=1).generate([request], **sampling)
        assert engine.generate([request], **sampling) == fresh


def test_rows_keep_their_own_parameters_as_the_batch_shrinks(make_engine):
    rules = [PENALTIES, {"logit_bias": ((7, 3.0),)}, {"temperature": 1.0}, PENALTIES]
    requests = [(random_prompt(10 + i, "mixed"), count) for i, count in enumerate([5, 9, 30, 25])]
    engine, answers = make_engine(), [[] for _ in rules]
    for index, ((prompt, count), sampling) in enumerate(zip(requests, rules, strict=True)):
        record = ResumeRecord(tuple(prompt), SamplingParams(count, **sampling))
        engine.scheduler.add(AttemptId(str(index)), record, remote_kv=False)
    engine.scheduler.admit()
    while output := engine.scheduler.schedule():
        engine.scheduler.record(engine.graphs.start(output)())
    for token in engine.scheduler.drain():
        answers[int(token.key.request_id)].append(token.token_id)
    alone = [
        engine.generate([r], **sampling)[0] for r, sampling in zip(requests, rules, strict=True)
    ]
    assert answers == alone


@pytest.mark.parametrize("sampling", [{}, PENALTIES, {"logit_bias": ((7, 3.0),)}, {"logprobs": 1}])
def test_the_graph_draws_a_token_unless_the_host_is_going_to(make_engine, sampling, monkeypatch):
    engine, drawn_by_graph = make_engine(), []
    runner, finish = engine.runner, engine.runner.finish

    def watch(output, *rest):
        drawn_by_graph.append(int(runner._sampled[0]) != -5)
        return finish(output, *rest)

    monkeypatch.setattr(runner, "finish", watch)
    record = ResumeRecord((1, 2), SamplingParams(3, **sampling))
    engine.scheduler.add(AttemptId("a"), record, remote_kv=False)
    engine.scheduler.admit()
    while output := engine.scheduler.schedule():
        runner._sampled.fill_(-5)
        engine.scheduler.record(engine.graphs.start(output)())
    assert drawn_by_graph == [sampling in ({}, PENALTIES)] * 3
    assert engine.counters.graph_steps == 2
