import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.simulator import planted
from tests.simulator.dispatcher import watch_local_prefills
from tests.simulator.faults import SPELLS, Faults
from tests.simulator.run import SeedFailed, run_seed
from tests.simulator.shape import Shape

SEEDS = range(330)
FIRST_SEEDS = {
    planted.half_a_window_block_is_cached: 230,
    planted.a_suspect_is_kept_apart_by_group_alone: 190,
    planted.the_old_model_leaves_before_its_answers_end: 260,
    planted.no_choice_is_preempted_for_another_request: 145,
}
KINDS = {
    "mishaps": {*SPELLS, "poisoning"},
    "outcomes": {
        "answered",
        "hung up",
        "its leader failed",
        "its router died",
        "429, queue full",
        "429, tenant's requests",
        "429, tenant's tokens",
        "500, logits not finite",
        "500, lost two workers",
        "500, poison",
        "503, no decode worker in time",
        "503, no decode worker to wait for",
        "503, no dispatcher in time",
        "503, no vision tower",
    },
    "returned": {
        "error",
        "fair_share",
        "gap_limit",
        "handoff",
        "paused",
        "preempted",
        "priority",
        "submitted again",
    },
    "rollouts": {
        "all at once",
        "step by step",
        "without a surge",
        "to another model",
        "rolled back",
    },
    "adapters": {"loaded", "replaced"},
    "images": {"encoded", "killed a worker"},
    "lockstep": {"dummy steps"},
    "elastic": {"offloaded", "prefill switched", "decode switched"},
    "autoscale": {"prefill added", "prefill removed", "decode added", "decode removed"},
}


def test_every_promise_holds_under_every_kind_of_fault(monkeypatch):
    verdicts = watch_local_prefills(monkeypatch)
    totals = sum(map(run_seed, SEEDS), Counter())
    # A kind that is no longer reached would pass unnoticed.
    kinds = KINDS | {"faults": set(Faults(Mock(), Mock()).kinds)}
    wanted = {(group, name) for group, names in kinds.items() for name in names}
    for seed in range(SEEDS.stop, 2000):  # The rarest kinds need a seed whose roles may change.
        if wanted - totals.keys() and Shape(random.Random(seed)).role_limits:
            totals += run_seed(seed)
    assert {(group, name) for group, name in totals if group in kinds} == wanted
    assert totals["outcomes", "answered"] > 10 * len(SEEDS)
    assert verdicts.count(True) > 20


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (planted.copies_do_not_hold_blocks, "wrong token"),
        (planted.a_cancel_waits_for_the_handoff, "has blocks left"),
        (planted.a_damaged_request_is_ignored, "hangs"),
        (planted.a_rejected_draft_stays_in_the_state, "wrong token"),
        (planted.half_a_window_block_is_cached, "wrong token"),
        (planted.a_suspect_is_kept_apart_by_group_alone, "unfair error"),
        (planted.nothing_passes_the_head_of_the_queue, "although there is room"),
        (planted.whatever_fits_passes_the_head_of_the_queue, "starves"),
        (planted.no_choice_is_preempted_for_another_request, "further choices"),
        (planted.priority_preempts_nothing, "lower priority"),
        (planted.adapters_share_cached_blocks, "wrong token"),
        (planted.a_step_does_not_wait_for_its_adapter, "wrong token"),
        (planted.an_answer_moves_to_the_new_model, "wrong token"),
        (planted.the_old_model_leaves_before_its_answers_end, "No decode worker"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_replays_it(plant, symptom, monkeypatch):
    plant(monkeypatch)
    # A seed that hangs is slow, so the search starts where these bugs soon show.
    first = FIRST_SEEDS.get(plant, 90)
    failures = ((seed, failure_of(seed)) for seed in (*SEEDS[first:], *SEEDS[:first]))
    seed, failure = next(((seed, text) for seed, text in failures if symptom in text), (None, ""))
    assert f"python -m tests.simulator --seed {seed} --trace" in failure
    assert failure_of(seed) == failure
    monkeypatch.undo()
    assert failure_of(seed) == ""


def test_a_planted_autoscaling_bug_is_caught(monkeypatch):
    planted.an_absent_worker_counts_as_capacity(monkeypatch)
    seeds = (seed for seed in SEEDS[150:] if Shape(random.Random(seed)).scaling_limits)
    assert any("worker is closed" in failure_of(seed) for seed in seeds)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (planted.images_share_cached_blocks, "wrong token"),
        (planted.a_chunk_ends_inside_a_bidirectional_image, "ends inside an image"),
        (planted.an_image_falls_back_to_decode, "it has no vision tower"),
    ],
)
def test_a_planted_bug_with_images_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    seeds = (seed for seed in SEEDS if Shape(random.Random(seed)).images)
    assert any(symptom in failure_of(seed) for seed in seeds)


def failure_of(seed):
    try:
        run_seed(seed)
    except SeedFailed as failure:
        return str(failure)
    return ""


def test_a_trace_is_the_same_in_any_process():
    first, second = (
        subprocess.run(
            [sys.executable, "-m", "tests.simulator", "--seeds", "12", "--trace"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        ).stdout.splitlines()
        for hash_seed in ("1", "2")
    )
    assert len(first) > 1000
    assert first == second
