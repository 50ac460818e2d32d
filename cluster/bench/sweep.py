"""The search for the highest rate that a server sustains. It chooses rates, and sends nothing."""

import math
from collections.abc import Sequence

from cluster.bench.figures import summarize
from cluster.bench.results import Run, Sweep, SweepOutcome

TARGET_PERCENT = 90
_RESOLUTION = 1.1
_MAX_HALVINGS = 3


def allowed_misses(requests: int) -> int:
    return requests * (100 - TARGET_PERCENT) // 100


class Search:
    """Doubles or halves until one rate passes and another fails, then bisects between them."""

    def __init__(self, start_per_s: float, ceiling_per_s: float, repeat: int) -> None:
        # This rate is tried next. It is None once the search is over.
        self.rate_per_s: float | None = start_per_s
        self._floor_per_s = start_per_s / 2**_MAX_HALVINGS
        self._ceiling_per_s = ceiling_per_s
        self._repeat = repeat
        self._runs: list[Run] = []  # These runs are at the rate being tried.
        self._best: Sequence[Run] = ()
        self._passed_per_s: float | None = None
        self._failed_per_s: float | None = None

    @property
    def repetition(self) -> int:
        return len(self._runs)

    def record(self, run: Run) -> None:
        """A rate passes when most of its repetitions do, and fails as soon as most cannot."""
        self._runs.append(run)
        failures = sum(
            each.stopped_early or each.figures.attainment < TARGET_PERCENT / 100
            for each in self._runs
        )
        if 2 * failures >= self._repeat:
            self._failed_per_s = self.rate_per_s
        elif len(self._runs) == self._repeat:
            self._passed_per_s, self._best = self.rate_per_s, self._runs
        else:
            return
        self._runs, self.rate_per_s = [], self._next_rate()

    def conclusion(self, server: str, workload: str) -> Sweep:
        return Sweep(
            server=server,
            workload=workload,
            outcome=self._outcome(),
            rate_per_s=self._passed_per_s,
            goodput_per_s=summarize(self._best)[0].figures.goodput_per_s if self._best else None,
        )

    def _outcome(self) -> SweepOutcome:
        if self.rate_per_s:
            return "unfinished"
        if not self._passed_per_s:
            return "never_met"
        return "found" if self._failed_per_s else "never_overloaded"

    def _next_rate(self) -> float | None:
        passed, failed = self._passed_per_s, self._failed_per_s
        if passed and failed:
            return math.sqrt(passed * failed) if failed / passed > _RESOLUTION else None
        if passed:
            return passed * 2 if passed < self._ceiling_per_s else None
        return failed / 2 if failed and failed > self._floor_per_s else None
