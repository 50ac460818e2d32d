"""A drafter's model drafts as far as it pays, by step times that a script makes up."""

import math
import random

import pytest
from msgspec.structs import replace

from decode.policy import DecodePolicy
from decode.speculation.costs import SpeculationCosts
from decode.speculation.model_drafter import Acceptance
from engine.models.spec import DrafterSpec
from engine.protocol.messages import AttemptId, Capacity, Counters, ResumeRecord, SamplingParams
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.output import Draft, StepResult
from engine.scheduling.scheduler import Scheduler
from tests.support.models import engine_settings, write_checkpoint


class Scripted:
    """The token at each position is that position. A draft token is right with some chance."""

    def __init__(self, tiny, rows, method="draft_model", **options):
        options |= {"max_model_len": 4096, "max_num_batched_tokens": 256, "speculative_tokens": 5}
        settings = engine_settings(tiny, Capacity(4096, 16, 64), **options)
        model = replace(settings.model, drafter=DrafterSpec(method, settings.model))
        settings = replace(settings, model=model, speculative_method=method)
        self.scheduler = Scheduler(settings, BlockPool(4096), Counters(), DecodePolicy(settings))
        for row in range(rows):
            self.scheduler.add(
                AttemptId(str(row)), ResumeRecord((0, 1), SamplingParams(4000)), False
            )
        self.scheduler.admit()
        self._random = random.Random(0)

    def run(self, steps, chance=0.8, free_tokens=3.5, pass_share=0.05):
        """Returns what each step had the drafter do."""
        draftings = []
        for _ in range(steps):
            output = self.scheduler.schedule()
            draftings.append(drafting := output.model_input.drafting)
            passes = drafting.passes if drafting else 0
            draft_s = passes * pass_share * math.hypot(free_tokens, len(output.rows))
            elapsed_s = math.hypot(free_tokens, output.tokens) + draft_s
            self.scheduler.on_step_timed(output, elapsed_s, draft_s)
            samples = [
                row.end - row.drafted + at for row in output.rows for at in range(row.sample_count)
            ]
            drafts = [self._draft(row, passes, chance) for row in output.rows if passes]
            self.scheduler.record(StepResult(samples, drafts=drafts))
        return draftings

    def _draft(self, row, passes, chance):
        accepted = [*row.draft, 0].index(0)
        first = row.start + accepted + 2
        tokens = [
            at if self._random.random() < chance else 0 for at in range(first, first + passes)
        ]
        return Draft(accepted, tokens, [0.6] * passes)


def mean_passes(draftings):
    return sum(drafting.passes for drafting in draftings if drafting) / len(draftings)


@pytest.mark.parametrize(
    ("script", "least", "most"),
    [
        ({"chance": 0.95, "free_tokens": 20}, 4.8, 5),
        ({"chance": 0.7}, 1.5, 3.2),
        ({"chance": 0.95, "pass_share": 1.0}, 0, 0),
        ({"chance": 0.0}, 0, 0.1),
    ],
    ids=["cheap and right", "middling", "as slow as the model", "always wrong"],
)
def test_the_passes_follow_the_measured_costs_and_acceptance(tiny, script, least, most):
    assert least <= mean_passes(Scripted(tiny, 1).run(400, **script)[200:]) <= most


def test_drafting_starts_again_once_the_drafts_are_right(tiny):
    worker = Scripted(tiny, 1)
    worker.run(200, chance=0.0)
    assert mean_passes(worker.run(150, chance=0.95)[100:]) >= 3


def test_a_drafter_that_was_too_slow_is_timed_again_much_later(tiny):
    worker = Scripted(tiny, 1, "mtp")
    worker.run(20, pass_share=2.0)
    draftings = worker.run(2100, pass_share=0.05)
    assert mean_passes(draftings[:1900]) == 0 and mean_passes(draftings[2050:]) > 1


@pytest.mark.parametrize(("free_tokens", "least", "most"), [(40, 1, 1), (2, 0, 0)])
def test_experts_are_timed_with_drafts_although_the_hint_rules_them_out(
    tmp_path, free_tokens, least, most
):
    worker = Scripted(write_checkpoint(tmp_path, "mixtral"), 16, "mtp")
    assert least <= mean_passes(worker.run(200, free_tokens=free_tokens)[100:]) <= most


@pytest.mark.parametrize(("other_rows", "drafts"), [(7, True), (8, False)])
def test_a_group_drafts_only_if_the_other_groups_fit_the_same_graph(tiny, other_rows, drafts):
    worker = Scripted(tiny, 1, capture_sizes=(1, 8, 16))
    worker.scheduler.other_rows = other_rows
    worker.run(20)
    assert bool(worker.scheduler.counters.spec_draft_tokens) == drafts


def test_a_draft_model_sits_a_full_batch_out_and_then_catches_up_a_little_in_each_step(tiny):
    worker = Scripted(tiny, 64)
    assert worker.run(200) == [None] * 200
    for key in list(worker.scheduler.running)[1:]:
        worker.scheduler.end(key)
    draftings = worker.run(10)
    caught_up = [len(drafting.catch_up.token_ids) for drafting in draftings if drafting.catch_up]
    assert caught_up == [73, 73, 57]  # The row has gone on by two tokens meanwhile.
    assert draftings[-1].passes and not draftings[-1].catch_up


def test_mtp_keeps_its_kv_current_in_a_full_batch(tiny):
    assert all(drafting and not drafting.passes for drafting in Scripted(tiny, 64, "mtp").run(5))


@pytest.mark.parametrize(("rows", "overlaps"), [(1, False), (64, True)])
def test_steps_overlap_only_while_none_drafts(tiny, rows, overlaps):
    worker = Scripted(tiny, rows, async_scheduling=True)
    worker.run(3)
    assert worker.scheduler.schedule()
    assert bool(worker.scheduler.schedule()) == overlaps


@pytest.mark.parametrize("free_tokens", [1.5, 12])
def test_the_cost_of_a_token_is_learnt_through_noise_and_a_growing_context(free_tokens):
    costs, noise = SpeculationCosts(3.5), random.Random(0)
    for step in range(300):
        tokens, slowdown = noise.randint(1, 5), (1 + step / 100) * noise.uniform(0.97, 1.03)
        slowdown *= 5 if step % 50 == 0 else 1
        costs.add_step(1, tokens, math.hypot(free_tokens, tokens) * slowdown)
    expected = math.hypot(free_tokens, 4) / math.hypot(free_tokens, 1)
    assert costs.step(4) / costs.step(1) == pytest.approx(expected, rel=0.08)


def test_a_drafters_probabilities_are_corrected_by_what_became_of_its_tokens():
    acceptance = Acceptance()
    for _ in range(30):
        acceptance.add(0.1, is_greedy=True, is_right=True)
        acceptance.add(0.99, is_greedy=True, is_right=False)
    assert (
        acceptance.chance(0.1, is_greedy=True) > 0.9 > 0.1 > acceptance.chance(0.99, is_greedy=True)
    )
    assert acceptance.chance(0.99, is_greedy=False) > 0.9
