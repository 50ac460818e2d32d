"""Continuous batching on the real model and graphs, with every free block poisoned."""

import pytest

from engine.backends.cpu import _kernels
from engine.protocol.messages import AttemptId, Capacity, ResumeRecord, Returned, SamplingParams
from tests.support.models import engine_settings, random_prompt
from tests.support.stepping import Stepper

ROOMY = Capacity(64, 16, 12)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def stepper(request, tiny):
    def make(capacity=ROOMY, **overrides):
        options = {"capture_sizes": (1, 4, 8), "async_scheduling": request.param} | overrides
        return Stepper(engine_settings(tiny, capacity, **options))

    return make


def add(engine, prompt, max_tokens, name="a", is_bulk=False):
    record = ResumeRecord(tuple(prompt), SamplingParams(max_tokens), is_bulk=is_bulk)
    engine.scheduler.add(AttemptId(name), record, remote_kv=False)
    engine.scheduler.admit()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_batch_shrinks_through_every_bucket(stepper, oracle, backend):
    requests = [(random_prompt(3 + i, 1), 10 + 3 * i) for i in range(10)]
    engine = stepper(backend=backend)
    assert engine.generate(requests) == [oracle.greedy(*request) for request in requests]
    assert engine.counters.eager_steps > 0  # Ten rows are more than the largest bucket.
    replayed = (engine.counters.graph_steps > 0, engine.counters.padding_rows > 0)
    assert replayed == (backend == "cpu", backend == "cpu")


def test_padding_rows_spare_a_pool_that_is_full_to_its_last_block(stepper, oracle):
    requests = [(random_prompt(16, i), 16 - i) for i in range(5)]
    engine = stepper(Capacity(10, 16, 8), max_num_batched_tokens=128)
    assert engine.generate(requests) == [oracle.greedy(*request) for request in requests]
    assert engine.counters.preemptions == 0


@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.1, "min_p": 0.05}])
def test_a_one_token_prompt_is_prefill_and_a_decode_step_is_one_native_call(
    stepper, monkeypatch, more
):
    engine, calls, run = stepper(), [], _kernels.run
    monkeypatch.setattr(_kernels, "run", lambda *arguments: calls.append(run(*arguments)))
    engine.generate([([5], 1)], temperature=0.8, top_k=20, top_p=0.9, **more)
    eager_calls = len(calls)
    assert (engine.counters.graph_steps, engine.counters.eager_steps) == (0, 0)
    engine.generate([([5], 7)], temperature=0.8, top_k=20, top_p=0.9, **more)
    assert (engine.counters.graph_steps, len(calls)) == (6, 2 * eager_calls + 6)


def test_a_full_pool_sends_back_a_bulk_requests_choice_before_a_younger_chat(stepper):
    engine = stepper(Capacity(4, 16, 8))
    for name in ("oldest", "older", "young"):
        add(engine, random_prompt(2, name), 30, name, is_bulk=True)
    add(engine, random_prompt(14, 0), 30, "chat")
    news = []
    while plan := engine.scheduler.schedule():
        engine.scheduler.record(engine.graphs.start(plan)())
        news += engine.scheduler.drain()
    returned = [item.key.request_id for item in news if isinstance(item, Returned)]
    assert returned == ["young", "older", "chat"]


@pytest.mark.parametrize(("is_bulk", "tokens"), [(False, 31), (True, 14)])
def test_a_bulk_requests_prompt_adds_only_a_few_tokens_to_a_chats_step(tiny, is_bulk, tokens):
    engine = Stepper(engine_settings(tiny, Capacity(64, 16, 8)))
    add(engine, [1], 30, "chat")
    engine.scheduler.record(engine.graphs.start(engine.scheduler.schedule())())
    add(engine, random_prompt(60, 0), 30, is_bulk=is_bulk)
    assert [row.end - row.start for row in engine.scheduler.schedule().rows] == [1, tokens]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_preemption_and_neighbours_change_no_seeded_answer(stepper, dtype):
    requests, sampling = (
        [(random_prompt(20, i), 60) for i in range(6)],
        {"temperature": 1.0, "seed": 7},
    )
    alone = stepper(dtype=dtype, capture_sizes=(), max_num_batched_tokens=7)
    tight = stepper(Capacity(10, 16, 8), dtype=dtype, threads=2)
    expected = [alone.generate([request], **sampling)[0] for request in requests]
    assert tight.generate(requests, **sampling) == expected
    assert tight.counters.preemptions > 0
    assert alone.generate(requests[:1], temperature=1.0, seed=8)[0] != expected[0]


@pytest.mark.parametrize("penalties", [(1.7, 0, 0), (1, 0.4, 0), (1, 0, -1.5), (0.8, 2, 0.5)])
def test_penalties_follow_the_ids_through_chunks_graphs_and_preemption(stepper, oracle, penalties):
    repetition, frequency, presence = penalties

    def expected(prompt, count):
        output = []
        while len(output) < count:
            logits = oracle.logits(prompt + output)[-1].clone()
            for token in set(prompt + output):
                logits[token] *= repetition if logits[token] < 0 else 1 / repetition
                logits[token] -= frequency * output.count(token) + presence * (token in output)
            output.append(int(logits.argmax()))
        return output

    requests = [(random_prompt(size, "penalty"), 30) for size in (40, 1, 20)]
    engine = stepper(Capacity(7, 16, 8))
    answers = engine.generate(
        requests,
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
    )
    assert answers == [expected(*request) for request in requests]
    assert answers != [oracle.greedy(*request) for request in requests]
    assert (engine.counters.preemptions > 0, engine.counters.eager_steps) == (True, 0)


def test_the_longest_sequence_fits_the_captured_block_table(stepper, oracle):
    request = (random_prompt(62, 0), 2)
    assert stepper(Capacity(4, 16, 2), max_model_len=64, capture_sizes=(2,)).generate(
        [request]
    ) == [oracle.greedy(*request)]


@pytest.mark.parametrize(("caching", "hits"), [(True, 48), (False, 0)])
def test_a_chats_next_turn_reuses_the_generated_blocks(stepper, oracle, caching, hits):
    engine, prompt = stepper(enable_prefix_caching=caching), random_prompt(20, 0)
    next_turn = [*prompt, *engine.generate([(prompt, 30)])[0], 1, 2, 3]
    assert engine.generate([(next_turn, 5)]) == [oracle.greedy(next_turn, 5)]
    assert engine.counters.prefix_hit_tokens == hits
    assert engine.counters.prefill_tokens == 20 + 53 - hits


def test_a_stop_token_ends_a_sequence_whose_next_step_is_already_planned(stepper, oracle):
    prompt = random_prompt(9, 3)
    expected = oracle.greedy(prompt, 20)
    stopped = stepper().generate([(prompt, 20)], stop_token_ids=(expected[6],))
    assert stopped == [expected[: expected.index(expected[6]) + 1]]


def test_cancelled_blocks_stay_held_while_a_step_names_them(stepper):
    engine = stepper()
    add(engine, range(20), 5)
    plan = engine.scheduler.schedule()
    engine.scheduler.end(AttemptId("a"))
    assert engine.pool.held == 2
    engine.scheduler.record(engine.graphs.start(plan)())
    assert (engine.pool.held, engine.scheduler.drain()) == (0, [])


def test_reading_a_poisoned_block_is_an_error_and_not_a_token(stepper):
    engine = stepper()
    add(engine, range(20), 5)
    first = engine.scheduler.schedule()
    engine.scheduler.record(engine.graphs.start(first)())
    engine.runner.cache.poison(first.rows[0].blocks[0])
    engine.scheduler.record(engine.graphs.start(engine.scheduler.schedule())())
    assert engine.scheduler.drain()[1:] == [
        Returned(AttemptId("a"), "error", "the model's logits are not finite")
    ]


def test_a_short_prompt_passes_a_long_one_that_a_decode_worker_prefills(stepper):
    engine = stepper()
    add(engine, range(100), 5, "long")
    add(engine, range(100, 110), 5, "short")
    rows = engine.scheduler.schedule().rows
    assert [(r.key.request_id, len(r.token_ids)) for r in rows] == [("short", 10), ("long", 22)]


def test_a_long_prompt_is_chunked_around_the_decoding_rows(stepper):
    engine = stepper()
    add(engine, [1], 50)
    engine.scheduler.record(engine.graphs.start(engine.scheduler.schedule())())
    add(engine, range(100), 5, "b")
    plan = engine.scheduler.schedule()
    assert [(len(row.token_ids), row.samples) for row in plan.rows] == [(1, 1), (31, None)]
    assert not plan.decode_only
