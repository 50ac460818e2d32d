"""A histogram for one thread. The library's takes two locks and a linear search for each value."""

import bisect
import itertools
import math
import operator
import time
from collections.abc import Iterable, Sequence

import msgspec
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

# Each bucket is cut into slices. Prometheus sees their sum, and the dashboard gets finer quantiles.
_SLICES = 8


class Observations(msgspec.Struct, frozen=True, array_like=True):
    counts: list[int]
    total: float


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.created_at = bounds, time.time()
        self._bounds = [
            high - (high - low) * left / _SLICES
            for low, high in itertools.pairwise([0, *bounds])
            for left in reversed(range(_SLICES))
        ]
        self.counts = [0] * (len(self._bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self._bounds, value)] += 1
        self.total += value

    def take(self) -> Observations | None:
        """Returns what it has observed, if anything, and starts afresh."""
        if not any(self.counts):
            return None
        taken = Observations(self.counts, self.total)
        self.counts, self.total = [0] * len(self.counts), 0.0
        return taken

    def add(self, observations: Observations | None) -> None:
        if observations:
            self.counts = list(map(operator.add, self.counts, observations.counts))
            self.total += observations.total

    def buckets(self) -> list[int]:
        """Returns the number of values up to each bound, and then that of all."""
        totals = list(itertools.accumulate(self.counts))
        return [*totals[_SLICES - 1 :: _SLICES], totals[-1]]

    def quantile(self, share: float, since: Sequence[int]) -> float | None:
        """Covers the values observed after `since`, an earlier copy of `counts`."""
        totals = list(
            itertools.accumulate(n - old for n, old in zip(self.counts, since, strict=True))
        )
        if not totals[-1]:
            return None
        index = min(bisect.bisect_left(totals, share * totals[-1]), len(self._bounds) - 1)
        return (self._bounds[index] + (self._bounds[index - 1] if index else 0)) / 2


def histogram_family(
    name: str, text: str, series: Iterable[tuple[dict[str, str], Histogram]]
) -> Metric:
    """Takes each histogram with its labels, and returns what the library's own would."""
    family = Metric(name, text, "histogram")
    for labels, histogram in series:
        buckets = histogram.buckets()
        for bound, count in zip([*histogram.bounds, math.inf], buckets, strict=True):
            upper = floatToGoString(bound)  # type: ignore[no-untyped-call]
            family.add_sample(f"{name}_bucket", labels | {"le": upper}, count)
        family.add_sample(f"{name}_count", labels, buckets[-1])
        family.add_sample(f"{name}_sum", labels, histogram.total)
        family.add_sample(f"{name}_created", labels, histogram.created_at)
    return family
