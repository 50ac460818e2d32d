"""How much of a decode worker's steps prompts get. Steps take made-up times, and no model runs."""

import math

import pytest

from decode.gap_budget import GapBudget
from decode.policy import DecodePolicy
from engine.config import Slo
from engine.protocol.messages import (
    AttemptId,
    Capacity,
    Counters,
    ResumeRecord,
    Returned,
    SamplingParams,
)
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.output import StepResult
from engine.scheduling.scheduler import Scheduler
from tests.support.models import engine_settings, random_prompt

LONE_S, ROW_S, TOKEN_S = 0.010, 0.001, 0.0005


class Worker:
    """It has served one answer alone, as a real worker has served its canary."""

    def __init__(self, model, slo=Slo(), eager_s=0.001):
        options = {"max_num_batched_tokens": 256, "max_model_len": 4096, "slo": slo}
        settings = engine_settings(model, Capacity(2000, 16, 64), **options)
        self.scheduler = Scheduler(settings, BlockPool(2000), Counters(), DecodePolicy(settings))
        self._eager_s, self.returned = eager_s, []
        self.add("canary", 1, max_tokens=4)
        self.run(4)

    def add(self, name, size, max_tokens=3000, handoff_s=None, remote_kv=False):
        record = ResumeRecord(tuple(random_prompt(size, name)), SamplingParams(max_tokens))
        self.scheduler.add(AttemptId(name), record, remote_kv).handoff_s = handoff_s

    def add_answers(self, count):
        for _ in range(count):
            self.add(f"answer {len(self.scheduler.running) + len(self.scheduler.waiting)}", 1)
        self.run(count + 20)

    def run(self, steps):
        """Returns each step's prompt tokens and time."""
        taken = []
        for _ in range(steps):
            self.scheduler.admit()
            if not (plan := self.scheduler.schedule()):
                break
            tokens = plan.prompt_tokens
            elapsed_s = LONE_S + ROW_S * (plan.tokens - tokens - 1)
            elapsed_s += (self._eager_s + TOKEN_S * tokens) if tokens else 0
            self.scheduler.on_step_timed(plan, elapsed_s)
            self.scheduler.record(StepResult([0] * sum(plan.model_input.sample_counts)))
            self.returned += [each for each in self.scheduler.drain() if isinstance(each, Returned)]
            taken.append((tokens, elapsed_s))
        return taken

    @property
    def headroom(self):
        return self.scheduler.policy.headroom(self.scheduler)


def test_an_idle_worker_takes_whole_chunks_unless_an_answer_is_on_its_way(tiny):
    worker = Worker(tiny)
    assert worker.headroom.prompt_tokens_per_s == math.inf
    worker.add("offloaded", 600, handoff_s=60)
    assert worker.run(1)[0][0] == 256
    worker.add("handed off", 100, remote_kv=True)
    assert max(elapsed_s for _, elapsed_s in worker.run(20)) <= 2 * LONE_S
    assert worker.scheduler.counters.offloaded_tokens > 256 + 20


@pytest.mark.parametrize(("slo", "limit_s"), [(Slo(), 2 * LONE_S), (Slo(itl=0.05), 0.05)])
@pytest.mark.parametrize("rows", [1, 4])
def test_steps_beside_answers_fill_the_gap_limit_and_never_pass_it(tiny, slo, limit_s, rows):
    worker = Worker(tiny, slo)
    worker.add_answers(rows)
    worker.add("offloaded", 3000, handoff_s=600)
    times_s = [elapsed_s for _, elapsed_s in worker.run(40)]
    assert 0.8 * limit_s < times_s[-1] and max(times_s) <= limit_s
    assert (worker.headroom.gap_limit_s, worker.returned) == (pytest.approx(limit_s), [])


def test_where_any_mixed_step_is_too_long_the_prompt_goes_back(tiny):
    worker = Worker(tiny, eager_s=0.03)
    worker.add_answers(1)
    worker.add("offloaded", 300, handoff_s=2)
    # The answer's own prompt has shown what a step with prompt tokens costs.
    assert max(elapsed_s for _, elapsed_s in worker.run(200)) == LONE_S
    assert [each.cause for each in worker.returned] == ["gap_limit"]


def test_a_prompt_goes_back_at_once_if_it_has_not_begun_and_later_if_it_has(tiny):
    worker = Worker(tiny)
    worker.add_answers(1)
    worker.add("begun", 200, handoff_s=3)
    worker.run(12)
    for index in range(12):
        worker.add(f"more {index}", 1)
    worker.run(25)
    assert (worker.headroom.prompt_tokens_per_s, worker.headroom.gap_load > 1) == (0, True)
    worker.add("new", 200, handoff_s=3)
    worker.run(1)
    assert [each.key.request_id for each in worker.returned] == ["new"]
    worker.run(150)
    assert [each.key.request_id for each in worker.returned] == ["new", "begun"]


def test_a_prompt_with_no_other_place_is_cut_only_by_slo_itl_and_always_advances(tiny):
    firsts = []
    for slo in (Slo(), Slo(itl=0.02)):
        worker = Worker(tiny, slo)
        worker.add_answers(15)
        worker.add("local", 100)
        firsts.append([tokens for tokens, _ in worker.run(2)])
        assert worker.returned == []
    assert firsts == [[100, 0], [3, 3]]


def test_the_answers_of_another_group_in_lockstep_limit_a_prompt_too(tiny):
    worker = Worker(tiny, Slo(itl=0.02))
    worker.scheduler.other_rows = 1
    worker.add("local", 200)
    steps = worker.run(100)
    assert sum(tokens for tokens, _ in steps) == 200
    assert max(elapsed_s for _, elapsed_s in steps) <= 0.02


def test_slow_first_steps_do_not_raise_the_limit_of_a_worker_that_is_never_alone_again():
    budget = GapBudget(None, free_tokens=3.5)
    budget.add_step(1, 200, 0.3)
    budget.add_step(1, 0, 0.08)
    for _ in range(5):
        budget.add_step(4, 0, 0.013)
    assert budget.limit_s == 0.026
