"""Searches for the fewest workers that meet the limits, assuming that more never do harm."""

import bisect
import math
from collections.abc import Callable

from cluster.bench.sweep import TARGET_PERCENT
from cluster.sizing.costs import Costs
from cluster.sizing.simulation import Layout, Outcome

MOST_WORKERS = 512  # A cluster file allows this many workers of a role.
_FRUITLESS_TRADES = 2

Simulate = Callable[[Layout], Outcome]


def passes(outcome: Outcome) -> bool:
    return outcome.is_whole and 100 * outcome.figures.attainment >= TARGET_PERCENT - 1e-9


def smallest(simulate: Simulate, costs: Costs, is_split: bool) -> Layout:
    """Returns the smallest layout that passes, or else the largest that was worth trying."""
    count = 1
    while not passes(outcome := simulate(layout := Layout(count if is_split else 0, count))):
        if count >= min(outcome.most_live, MOST_WORKERS):  # No request had to share a worker.
            return layout
        count *= 2

    def least(counts: range, layout_of: Callable[[int], Layout]) -> int:
        """Returns the least count that passes. `counts.stop` is known to pass."""
        place = bisect.bisect_left(counts, True, key=lambda n: passes(simulate(layout_of(n))))
        return counts.start + place

    def with_least_prefill(prefill: int, decode: int) -> Layout:
        return Layout(least(range(1, prefill), lambda n: Layout(n, decode)), decode)

    if not is_split:
        return Layout(0, least(range(count // 2 + 1, count), lambda n: Layout(0, n)))
    best = with_least_prefill(count, least(range(1, count), lambda n: Layout(count, n)))
    # Both roles' misses count against one allowance, so more decode can make up for less prefill.
    decode = best.decode
    while (decode := decode + 1) <= min(best.decode + _FRUITLESS_TRADES, MOST_WORKERS):
        spare = best.units(costs) - decode * costs.decode.units
        prefill = math.ceil(spare / costs.prefill.units) - 1
        if prefill > 0 and passes(simulate(Layout(prefill, decode))):
            best = with_least_prefill(prefill, decode)
    return best
