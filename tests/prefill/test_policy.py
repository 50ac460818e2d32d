"""The order in which a prefill worker computes its prompts. No model runs."""

import pytest

from engine.config import Slo
from engine.protocol.messages import AttemptId, Capacity, Counters, ResumeRecord, SamplingParams
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.output import StepResult
from engine.scheduling.scheduler import Scheduler
from prefill.policy import PrefillPolicy
from tests.support.models import engine_settings, random_prompt


class Worker:
    def __init__(self, model, blocks=200, slo=Slo(), **options):
        settings = engine_settings(
            model, Capacity(blocks, 16, 16), max_num_batched_tokens=64, slo=slo, **options
        )
        self.scheduler = Scheduler(settings, BlockPool(blocks), Counters(), PrefillPolicy(settings))

    def add(self, name, size, prefix=(), **fields):
        prompt = (*prefix, *random_prompt(size, name))
        record = ResumeRecord(prompt, SamplingParams(1), **fields)
        self.scheduler.add(AttemptId(name), record, remote_kv=False)

    def step(self):
        """The tokens that it computed of each prompt."""
        if not (plan := self.scheduler.schedule()):
            return {}
        self.scheduler.on_step_timed(plan, plan.tokens / 1000)
        self.scheduler.record(StepResult([0] * sum(r.samples is not None for r in plan.rows)))
        return {row.key.request_id: len(row.token_ids) for row in plan.rows}

    def steps(self):
        return list(iter(self.step, {}))


def test_a_short_prompt_interrupts_a_long_one_and_does_not_wait_for_its_chunk(tiny):
    worker = Worker(tiny)
    worker.add("long", 200)
    assert worker.step() == {"long": 64}
    worker.add("short", 20)
    assert worker.steps() == [{"short": 20}, {"long": 64}, {"long": 64}, {"long": 8}]


def test_a_prompt_that_is_nearly_done_is_not_interrupted(tiny):
    worker = Worker(tiny)
    worker.add("long", 150)
    worker.step()
    worker.step()
    worker.add("short", 30)
    assert worker.steps() == [{"long": 22}, {"short": 30}]


def test_equal_prompts_keep_their_order(tiny):
    worker = Worker(tiny)
    for name in "abc":
        worker.add(name, 40)
    assert worker.steps() == [{"a": 40}, {"b": 40}, {"c": 40}]


def test_tiny_prompts_share_a_step(tiny):
    worker = Worker(tiny)
    for name, size in {"long": 100, "a": 3, "b": 5}.items():
        worker.add(name, size)
    assert worker.step() == {"a": 3, "b": 5, "long": 8}


def test_endless_short_prompts_delay_a_long_one_by_at_most_four_times_its_length(tiny):
    worker, passed = Worker(tiny), 0
    worker.add("long", 320)
    for number in range(100):
        worker.add(str(number), 32)
        passed += worker.step().get(str(number), 0)
        if any(token.key.request_id == "long" for token in worker.scheduler.drain()):
            break
    assert 3 * 320 < passed <= 4 * 320


@pytest.mark.parametrize("blocks", [45, 400])
def test_a_short_prompt_waits_for_no_long_one_however_overdue(tiny, blocks):
    worker = Worker(tiny, blocks)
    for number in range(8):
        worker.add(f"long {number}", 640)
    for _ in range(62):
        worker.step()
    worker.add("short", 20)
    assert worker.step() == {"short": 20}


def test_a_short_prompt_passes_the_equally_short_ones_of_a_bulk_request(tiny):
    worker = Worker(tiny)
    for number in range(15):
        worker.add(str(number), 20, is_bulk=True)
    worker.step()
    worker.add("short", 30)
    assert worker.step() == {"short": 30}


def test_a_lower_priority_value_goes_first_but_only_within_its_tenant(tiny):
    worker = Worker(tiny)
    worker.add("short", 40, tenant="a")
    worker.add("urgent", 128, tenant="a", priority=-1)
    assert worker.step() == {"urgent": 64}
    worker.add("other", 64, tenant="b", priority=5)
    assert worker.steps() == [{"other": 64}, {"urgent": 64}, {"short": 40}]


def test_a_quiet_tenants_prompt_runs_at_once_and_busy_tenants_share_by_weight(tiny):
    worker = Worker(tiny, blocks=2000)
    for number in range(15):
        worker.add(f"flood {number}", 640, tenant="flood")
    worker.step()
    worker.add("quiet", 192, tenant="quiet")
    assert [worker.step() for _ in range(3)] == [{"quiet": 64}] * 3

    worker.add("heavy", 6400, tenant="heavy", tenant_weight=3)
    names = [name for _ in range(60) for name in worker.step()]
    assert names[20:].count("heavy") == 30


def test_prompts_that_come_one_at_a_time_get_only_one_head_start(tiny):
    worker, tokens = Worker(tiny, blocks=2000), 0
    worker.add("long", 6400, tenant="a")
    worker.step()
    for number in range(40):
        worker.add(str(number), 128, tenant="b")
        while worker.scheduler.has(AttemptId(str(number))):
            tokens += worker.step().get("long", 0)
        tokens += worker.step().get("long", 0)
    assert tokens == pytest.approx(40 * 128 - 8 * 64, abs=128)


def test_only_the_tokens_that_are_not_cached_count_as_length(tiny):
    worker, history = Worker(tiny), random_prompt(320, 0)
    worker.add("turn", 1, history)
    worker.steps()
    worker.add("other", 60)
    worker.add("next turn", 20, history)
    assert worker.steps() == [{"next turn": 20}, {"other": 60}]


def test_prompts_that_arrive_together_compute_their_common_prefix_once(tiny):
    worker, common = Worker(tiny), random_prompt(128, 0)
    worker.add("a", 30, common)
    worker.add("b", 30, common)
    assert worker.steps() == [{"a": 64}, {"a": 64}, {"a": 30}, {"b": 30}]


def test_a_short_prompt_without_blocks_lets_the_running_one_finish(tiny):
    worker = Worker(tiny, blocks=13)
    worker.add("long", 200)
    worker.step()
    worker.add("short", 20)
    assert worker.steps() == [{"long": 64}, {"long": 64}, {"long": 8}, {"short": 20}]


def test_a_prompt_that_is_late_anyway_lets_those_go_first_that_can_be_in_time(tiny):
    def order(slo):
        worker = Worker(tiny, slo=slo)
        worker.add("first", 256)
        worker.step()
        worker.add("late", 128)
        worker.scheduler.counters.prefill_tokens += 300  # It has waited 300 ms behind others.
        worker.scheduler.end(AttemptId("first"))
        worker.add("fresh", 128)
        return [name for step in worker.steps() for name in step]

    assert order(Slo()) == order(Slo(ttft=1)) == ["late", "late", "fresh", "fresh"]
    assert order(Slo(ttft=0.35)) == ["fresh", "fresh", "late", "late"]


def test_a_late_prompt_is_not_passed_for_ever(tiny):
    worker = Worker(tiny, slo=Slo(ttft=0.1))
    worker.add("late", 400)
    for turn in range(60):
        if len(worker.scheduler.waiting) < 1:
            worker.add(f"fresh {turn}", 64)
        worker.step()
    assert not worker.scheduler.has(AttemptId("late"))


def test_a_gpu_fills_its_step_with_prompts_where_a_cpu_stops_at_a_quarter(tiny):
    first_steps = []
    for backend in ("cpu", "triton"):
        worker = Worker(tiny, backend=backend)
        for name in "abc":
            worker.add(name, 25)
        first_steps.append(worker.step())
    assert first_steps == [{"a": 25}, {"a": 25, "b": 25, "c": 14}]
