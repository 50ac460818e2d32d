"""The fewest workers that meet the limits. It assumes that a further worker never does harm."""

import bisect
from collections.abc import Callable

from cluster.bench.sweep import TARGET_PERCENT
from cluster.sizing.simulation import Layout, Outcome

MOST_WORKERS = 512  # Of a role, as in a cluster file.
_IDLE = 0.05  # Workers that are busy for less of the time gain nothing from having more company.

Simulate = Callable[[Layout], Outcome]


def passes(outcome: Outcome) -> bool:
    return outcome.is_whole and 100 * outcome.figures.attainment >= TARGET_PERCENT - 1e-9


def smallest(simulate: Simulate, is_split: bool) -> Layout:
    """If none passes, the largest that was worth trying."""
    count = 1
    while not passes(outcome := simulate(layout := Layout(count * is_split, count))):
        if count == MOST_WORKERS or outcome.utilisation < _IDLE:
            return layout
        count *= 2

    def least(low: int, layout_of: Callable[[int], Layout]) -> int:
        counts = range(low, count)
        return low + bisect.bisect_left(counts, True, key=lambda n: passes(simulate(layout_of(n))))

    if not is_split:
        return Layout(0, least(count // 2 + 1, lambda n: Layout(0, n)))
    decode = least(1, lambda n: Layout(count, n))
    return Layout(least(1, lambda n: Layout(n, decode)), decode)
