"""What the scheduler drafts, and when it does not, with a script in the model's place."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.config.schema import DecodeConfig, SpeculativeConfig
from cluster.planning.model.graphs import capture_sizes, speculative_tokens
from decode.buckets import Buckets
from decode.policy import DecodePolicy
from decode.speculation.suffix import SuffixDrafter
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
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
from tests.support.models import engine_settings

PASSAGE = list(range(1000, 1200))
NOISE = list(range(5000, 5200))
SUFFIX = SpeculativeConfig("suffix")


class Scripted:
    """Each answer is given. A row that is fed a wrong token samples nonsense."""

    def __init__(self, tiny, capacity=None, **options):
        options = {"speculative_tokens": 3, "max_num_batched_tokens": 1 << 16} | options
        self.settings = engine_settings(tiny, capacity or Capacity(8192, 16, 256), **options)
        self.counters, self.pool = Counters(), BlockPool(self.settings.capacity.blocks)
        self.scheduler = Scheduler(
            self.settings, self.pool, self.counters, DecodePolicy(self.settings)
        )
        self.steps, self.overlaps = [], []  # Of decode rows alone.
        self._texts, self._outputs, self._plans = {}, {}, deque()

    def add(self, prompt, answer):
        key = AttemptId(str(len(self._texts)))
        self._texts[key], self._outputs[key] = (prompt, answer), []
        self.scheduler.add(key, ResumeRecord(tuple(prompt), SamplingParams(len(answer))), False)
        return self

    def plan(self):
        self.scheduler.admit()
        while len(self._plans) <= self.settings.async_scheduling and (
            plan := self.scheduler.schedule()
        ):
            if plan.decode_only:
                self.steps.append(plan)
                self.overlaps.append(bool(self._plans))
            self._plans.append(plan)
        return bool(self._plans)

    def samples(self):
        """Ends the oldest step in flight."""
        return [token for row in self._plans.popleft().rows for token in self._sample(row)]

    def record(self):
        self.scheduler.record(StepResult(self.samples()))
        for token in self.scheduler.drain():
            self._outputs[token.key].append(token.token_id)

    def run(self):
        while self.plan():
            self.record()
        assert self._outputs == {key: answer for key, (_, answer) in self._texts.items()}
        assert self.pool.held == 0 and not self.scheduler.policy.speculation._drafters
        return self

    def _sample(self, row):
        answer, first = self._texts[row.key][1], row.samples
        is_sound = not row.assumes or row.assumes == answer[: first - 1][-len(row.assumes) :]
        for ahead in range(row.sample_count):
            holds = is_sound and row.draft[:ahead] == answer[first : first + ahead]
            yield answer[first + ahead] if holds else 0


def draft_after(tokens, count=3):
    drafter = SuffixDrafter(tokens)
    drafter.index(len(tokens))
    assert drafter.catch_up()
    return drafter.propose(count)[0]


def test_the_longest_match_wins_and_then_the_latest():
    assert draft_after([1, 2, 3, 10, 11, 12, 2, 3, 20, 21, 22, 1, 2, 3]) == [10, 11, 12]
    assert draft_after([1, 2, 3, 10, 11, 12, 2, 3, 20, 21, 22, 2, 3]) == [20, 21, 22]
    assert draft_after([9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert draft_after([1, 2, 3, 2]) == draft_after([7]) == []


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_copy_with_edits_takes_a_third_of_the_steps(tiny, overlaps):
    edited = [token + 5000 * (token % 50 == 49) for token in PASSAGE]
    engine = Scripted(tiny, async_scheduling=overlaps).add(PASSAGE, edited).run()
    assert len(engine.steps) < 200 * (0.4 if overlaps else 1 / 3)
    assert 0 < engine.counters.spec_draft_tokens - engine.counters.spec_accepted_tokens < 30
    if not overlaps:
        assert 1 + len(engine.steps) + engine.counters.spec_accepted_tokens == 200


@pytest.mark.parametrize("answer", [PASSAGE, NOISE], ids=["a copy", "no repeats"])
def test_on_a_gpu_every_step_is_planned_while_another_runs(tiny, answer):
    engine = Scripted(tiny, async_scheduling=True, backend="triton").add(PASSAGE, answer).run()
    assert all(engine.overlaps)
    assert (engine.counters.spec_draft_tokens > 130) == (answer is PASSAGE)


def test_it_backs_off_while_matches_mislead_and_comes_back_when_they_hold(tiny):
    # Each pair of tokens matches the prompt, and then goes another way.
    teasing = [token for at in range(0, 200, 5) for token in (*PASSAGE[at : at + 2], 7000 + at)]
    engine = Scripted(tiny).add(PASSAGE, teasing + PASSAGE).run()
    drafted = [(row.samples, row.drafted) for plan in engine.steps for row in plan.rows]
    assert any(count for at, count in drafted if at < 30)
    assert not any(count for at, count in drafted if 60 < at < len(teasing))
    assert engine.counters.spec_accepted_tokens > 140


def test_drafts_thin_out_as_the_batch_grows_and_a_full_one_has_none(tiny):
    def share_drafted(rows, **options):
        engine = Scripted(tiny, **options)
        for _ in range(rows):
            engine.add(PASSAGE, PASSAGE[:60])
        return engine.run().counters.spec_draft_tokens / (rows * 60)

    assert share_drafted(1) > share_drafted(6) > share_drafted(16) == 0
    assert share_drafted(32, backend="triton") > 0.5
    assert share_drafted(256, backend="triton") == 0


def test_a_long_prompt_is_indexed_a_part_at_a_time(tiny):
    prompt = list(range(10_000, 40_000))
    engine = Scripted(tiny).add(prompt, prompt[:80]).run()
    first_draft = next(at for at, plan in enumerate(engine.steps) if plan.rows[0].drafted)
    assert first_draft == len(prompt) // 1024


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_waits_for_borrowed_blocks_and_is_not_sent_back(tiny, overlaps):
    engine = Scripted(tiny, Capacity(64, 1, 4), async_scheduling=overlaps)
    engine.add(PASSAGE[:20] + PASSAGE[:14], [PASSAGE[14], *NOISE[:9]])
    while engine.plan() and not engine.counters.spec_draft_tokens:
        engine.record()
    assert engine.pool.held > 36
    # With its first token, it needs one block more than is free.
    engine.add(NOISE[: 64 - engine.pool.held], [1]).plan()
    assert len(engine.scheduler.waiting) == 1
    while engine.scheduler.waiting:
        engine.record()
        engine.plan()
    assert (len(engine.scheduler.running), engine.counters.preemptions) == (2, 0)


def drafting(tiny, answer, capacity=None):
    """With the first draft of three in flight, behind the prompt's step."""
    engine = Scripted(tiny, capacity, async_scheduling=True)
    engine.add(PASSAGE[:100] + PASSAGE[:20], answer).plan()
    assert engine.steps[0].rows[0].draft == PASSAGE[21:24]
    return engine


def test_a_run_of_drafts_does_not_keep_a_request_waiting_for_blocks_that_never_come(tiny):
    engine = drafting(tiny, PASSAGE[20:100], Capacity(2, 256, 4))
    engine.add(NOISE * 2, [1])
    news = []
    for _ in range(4):
        engine.scheduler.record(StepResult(engine.samples()))
        engine.plan()
        news += engine.scheduler.drain()
    assert Returned(AttemptId("1"), "preempted") in news


def test_no_row_is_planned_on_a_draft_that_has_lost_its_match(tiny):
    engine = drafting(tiny, NOISE[:9]).run()
    assert not any(row.assumes for plan in engine.steps for row in plan.rows)


def test_a_sample_that_fails_after_a_draft_token_is_drawn_again(tiny):
    engine = drafting(tiny, PASSAGE[20:100])
    engine.record()
    engine.plan()
    samples = engine.samples()
    engine.scheduler.record(StepResult([*samples[:2], -1, samples[3]]))
    engine.run()
    assert [plan.rows[0].samples for plan in engine.steps[:3]] == [1, 5, 3]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(seed=st.integers(), overlaps=st.booleans(), longest=st.integers(1, 15))
def test_any_batch_gets_its_answers_within_the_graphs_and_the_blocks_it_needs(
    tiny, seed, overlaps, longest
):
    chance, texts = random.Random(seed), []
    for _ in range(chance.randint(1, 6)):
        prompt = PASSAGE[: chance.randint(3, 30)]
        answer = [
            t if chance.random() < 0.85 else 1 for t in (prompt * 20)[: chance.randint(1, 50)]
        ]
        texts.append((prompt, answer))
    size, sizes = chance.choice([1, 4, 16]), (6, *chance.sample(range(1, 40), 3))
    blocks = sum(-(-(len(prompt) + len(answer)) // size) for prompt, answer in texts)
    options = {"async_scheduling": overlaps, "speculative_tokens": longest, "capture_sizes": sizes}
    engine = Scripted(tiny, Capacity(blocks, size, 6), backend="triton", **options)
    for text in texts:
        engine.add(*text)
    buckets = Buckets(engine.settings, sizes)
    assert all(buckets.holding((len(plan.rows), plan.tokens)) for plan in engine.run().steps)


def test_capture_sizes_count_tokens(tiny):
    settings = engine_settings(tiny, Capacity(9, 16, 4), speculative_tokens=3)
    sizes = capture_sizes(DecodeConfig(speculative_config=SUFFIX), settings.model, max_num_seqs=4)
    assert sizes == (1, 2, 4, 8, 16)
    buckets = Buckets(settings, sizes)
    assert [buckets.holding(step) for step in [(3, 3), (1, 4), (2, 8), (2, 5), (4, 15)]] == [
        *((4, 1), (1, 4), (2, 4)),
        (4, 2),  # Its padding needs rows of its own.
        None,
    ]


def test_a_recurrent_model_may_speculate_but_not_in_graphs_of_one_token(tiny, checkpoint):
    recurrent = describe_model(checkpoint("mamba2")[0], None)
    assert speculative_tokens(DecodeConfig(), recurrent) == 0
    assert speculative_tokens(DecodeConfig(speculative_config=SUFFIX), recurrent) == 3
    narrow = DecodeConfig(speculative_config=SUFFIX, cudagraph_capture_sizes=(1,))
    with pytest.raises(ConfigError, match=r"decode\.cudagraph_capture_sizes: .* Add 4"):
        speculative_tokens(narrow, describe_model(tiny, None))
