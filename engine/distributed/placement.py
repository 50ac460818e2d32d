"""Decides which expert each slot holds, and how experts get there. Everything here is pure.

A slot is room for one expert of one layer. Slots are numbered through the ranks, which have equally
many. Every rank calls these functions with the same numbers, and so needs to be told nothing.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

# It has each slot's expert.
Placement = tuple[int, ...]

# Moving weights holds a step up, so the busiest rank must be relieved of this share of its load.
_LEAST_GAIN = 0.03
_EVEN_ENOUGH = 1.01


class Move(NamedTuple):
    """The slot `to` gets the expert that the slot `source` held before any move."""

    source: int
    to: int


def first_placement(experts: int, slots: int) -> Placement:
    return tuple(slot % experts for slot in range(slots))


def placement_problem(placement: Placement, experts: int, slots: int) -> str | None:
    if len(placement) != slots:
        return f"it fills {len(placement)} slots of {slots}"
    if wrong := set(placement) ^ set(range(experts)):
        expert = min(wrong)
        return (
            f"there is no expert {expert}" if expert in placement else f"it lacks expert {expert}"
        )
    return None


def rank_loads(placement: Placement, loads: Sequence[int], ranks: int) -> list[float]:
    """`loads` has each expert's tokens, which its copies share equally."""
    copies = Counter(placement)
    return [sum(loads[e] / copies[e] for e in held) for held in _by_rank(placement, ranks)]


def balanced_placement(current: Placement, loads: Sequence[int], ranks: int) -> Placement:
    """Returns a placement that evens the ranks' loads out, or `current` if little is to be won."""
    busiest = max(rank_loads(current, loads, ranks))
    if sum(loads) / ranks >= (1 - _LEAST_GAIN) * busiest:
        return current
    copies = _count_copies(loads, len(current), ranks)
    shares = [load / count for load, count in zip(loads, copies, strict=True)]
    packs = _pack(shares, copies, ranks)
    for _ in range(ranks):
        if not _relieve_busiest(packs, shares):
            break
    placement = _nearest(packs, _by_rank(current, ranks))
    is_better = max(rank_loads(placement, loads, ranks)) < (1 - _LEAST_GAIN) * busiest
    return placement if is_better else current


def plan_moves(old: Placement, new: Placement, ranks: int) -> list[list[Move]]:
    """Returns rounds of moves. In a round, a rank sends at most one expert and gets at most one."""
    size, holders = len(old) // ranks, slots_by_expert(old)
    sending: list[set[int]] = [set() for _ in range(ranks)]  # Each rank's rounds.
    getting: list[set[int]] = [set() for _ in range(ranks)]
    rounds: dict[int, list[Move]] = {}
    for to, expert in enumerate(new):
        if expert == old[to]:
            continue
        # A rank's own copy needs no network. Failing that, the least busy holder sends it.
        *_, source = min(
            (slot // size != to // size, len(sending[slot // size]), slot)
            for slot in holders[expert]
        )
        sent, got = sending[source // size], getting[to // size]
        free = next(at for at in itertools.count() if at not in sent and at not in got)
        sent.add(free)
        got.add(free)
        rounds.setdefault(free, []).append(Move(source, to))
    return list(rounds.values())


def slots_by_expert(placement: Placement) -> list[list[int]]:
    slots: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for slot, expert in enumerate(placement):
        slots[expert].append(slot)
    return slots


def _by_rank(placement: Placement, ranks: int) -> list[Placement]:
    size = len(placement) // ranks
    return [placement[first : first + size] for first in range(0, len(placement), size)]


def _count_copies(loads: Sequence[int], slots: int, ranks: int) -> list[int]:
    """Each spare slot goes to the expert whose copies are busiest, unless every rank has it."""
    copies = [1] * len(loads)
    busiest = sorted((-float(load), expert) for expert, load in enumerate(loads))
    for _ in range(slots - len(loads)):
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        if copies[expert] < ranks:
            heapq.heappush(busiest, (-loads[expert] / copies[expert], expert))
    return copies


def _pack(shares: Sequence[float], copies: Sequence[int], ranks: int) -> list[list[int]]:
    """From the busiest expert down, its copies go to the least loaded packs that have room."""
    size = sum(copies) // ranks
    packs: list[list[int]] = [[] for _ in range(ranks)]
    with_room = [(0.0, index) for index in range(ranks)]
    for expert in sorted(range(len(shares)), key=lambda expert: -shares[expert]):
        left = copies[expert]
        while left:  # A pack gets two copies only if too few others have room.
            for load, index in [heapq.heappop(with_room) for _ in with_room[:left]]:
                packs[index].append(expert)
                left -= 1
                if len(packs[index]) < size:
                    heapq.heappush(with_room, (load + shares[expert], index))
    return packs


def _relieve_busiest(packs: list[list[int]], shares: Sequence[float]) -> bool:
    """Swaps one of the busiest pack's experts for a lighter one, and returns whether it could."""
    totals = [sum(shares[expert] for expert in pack) for pack in packs]
    *others, (most, busiest) = sorted(zip(totals, packs, strict=True))
    if most <= _EVEN_ENOUGH * sum(totals) / len(packs):
        return False
    for total, other in others:
        half_gap = (most - total) / 2
        pairs = itertools.product(set(busiest) - set(other), set(other) - set(busiest))
        swaps = [(abs(shares[out] - shares[into] - half_gap), out, into) for out, into in pairs]
        miss, out, into = min(swaps, default=(half_gap, 0, 0))
        if miss < half_gap:
            busiest[busiest.index(out)], other[other.index(into)] = into, out
            return True
    return False


def _nearest(packs: Sequence[list[int]], held: Sequence[Placement]) -> Placement:
    """Gives each pack to a rank that has much of it, and leaves those experts in their slots."""
    holders: dict[int, list[int]] = {}
    for rank, experts in enumerate(held):
        for expert in experts:
            holders.setdefault(expert, []).append(rank)
    shared = Counter(
        (rank, at) for at, pack in enumerate(packs) for e in pack for rank in holders[e]
    )
    pack_of: dict[int, int] = {}
    unused = dict.fromkeys(range(len(packs)))
    for (rank, at), _ in shared.most_common():
        if rank not in pack_of and at in unused:
            pack_of[rank] = at
            del unused[at]
    placement: list[int] = []
    for rank, experts in enumerate(held):
        coming = list(packs[pack_of[rank] if rank in pack_of else unused.popitem()[0]])
        staying = set()
        for slot, expert in enumerate(experts):
            if expert in coming:
                coming.remove(expert)
                staying.add(slot)
        placement += [e if slot in staying else coming.pop() for slot, e in enumerate(experts)]
    return tuple(placement)
