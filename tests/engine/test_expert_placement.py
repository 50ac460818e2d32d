"""EPLB's policy, and the moves that carry a placement out."""

import random
from collections import Counter

import pytest

from engine.distributed.placement import (
    balanced_placement,
    first_placement,
    placement_problem,
    plan_moves,
    rank_loads,
)


def skewed(experts, power, seed=0):
    loads = [int(100_000 / place**power) for place in range(1, experts + 1)]
    random.Random(seed).shuffle(loads)
    return loads


def imbalance(placement, loads, ranks):
    return max(rank_loads(placement, loads, ranks)) * ranks / sum(loads)


@pytest.mark.parametrize(
    ("experts", "slots", "ranks"), [(256, 288, 32), (256, 272, 16), (64, 72, 8), (12, 16, 4)]
)
def test_skewed_loads_are_evened_out_and_then_left_alone(experts, slots, ranks):
    loads, first = skewed(experts, 1), first_placement(experts, slots)
    placement = balanced_placement(first, loads, ranks)
    assert imbalance(first, loads, ranks) > 1.5 and imbalance(placement, loads, ranks) < 1.02
    noisy = [load * random.Random(load).randint(98, 102) // 100 for load in loads]
    assert balanced_placement(placement, noisy, ranks) == placement


def test_spare_slots_go_to_the_busiest_experts_on_ranks_of_their_own():
    placement = balanced_placement(first_placement(5, 8), [9, 9, 9, 60, 32], 4)
    assert Counter(placement) == {0: 1, 1: 1, 2: 1, 3: 3, 4: 2}
    assert all(placement[slot] != placement[slot + 1] for slot in range(0, 8, 2))


def test_experts_that_stay_on_a_rank_keep_their_slots():
    placement = balanced_placement((0, 1, 2, 3), [50, 40, 2, 1], 2)
    assert {frozenset(placement[:2]), frozenset(placement[2:])} == {
        frozenset({0, 3}),
        frozenset({1, 2}),
    }
    assert sum(expert == slot for slot, expert in enumerate(placement)) == 2


@pytest.mark.parametrize("loads", [[0] * 8, [7] * 8, [100, 99, 100, 98, 97, 100, 99, 96]])
def test_nothing_moves_for_little_or_no_gain(loads):
    assert balanced_placement(first := first_placement(8, 8), loads, 4) is first


def test_any_loads_give_a_sound_placement_that_its_moves_reach():
    chance, changed = random.Random(0), 0
    for _ in range(400):
        ranks, size = chance.randint(2, 6), chance.randint(1, 6)
        experts = chance.randint(size, ranks * size)
        old = first_placement(experts, ranks * size)
        for _ in range(3):
            loads = [chance.choice([0, 1, chance.randrange(50), 10**9]) for _ in range(experts)]
            new = balanced_placement(old, loads, ranks)
            assert placement_problem(new, experts, ranks * size) is None
            assert max(rank_loads(new, loads, ranks)) <= max(rank_loads(old, loads, ranks))
            held = list(old)
            for moves in plan_moves(old, new, ranks):
                assert len({move.source // size for move in moves}) == len(moves)
                assert len({move.to // size for move in moves}) == len(moves)
                for source, to in moves:
                    assert held[to] != old[source]
                    held[to] = old[source]
            assert tuple(held) == new
            old, changed = new, changed + (new != old)
    assert changed > 400


def test_a_rank_copies_an_expert_that_it_holds_from_itself():
    assert plan_moves((0, 1, 2, 0, 3, 1), (0, 1, 2, 0, 3, 0), 2) == [[(3, 5)]]


@pytest.mark.parametrize(
    ("placement", "problem"),
    [
        ((0, 1, 2), "it fills 3 slots of 4"),
        ((0, 2, 2, 0), "it lacks expert 1"),
        ((0, 1, 2, -1), "there is no expert -1"),
        ((2, 1, 0, 1), None),
    ],
)
def test_a_wrong_placement_is_named(placement, problem):
    assert placement_problem(placement, 3, 4) == problem
