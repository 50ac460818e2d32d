"""A histogram for one thread. The library's takes two locks and a linear search for each value."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import prometheus_client
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

# Each bucket is cut into slices. Prometheus sees their sum, and the dashboard gets finer quantiles.
_SLICES = 8


class Histogram(Collector):
    def __init__(self, name: str, text: str, model: str, bounds: Sequence[float]) -> None:
        # This library histogram stays empty, and supplies the samples' names and labels.
        self._blank = prometheus_client.Histogram(
            name, text, ["model_name"], registry=None, buckets=bounds
        )
        self._blank.labels(model)
        self._bounds = [
            high - (high - low) * left / _SLICES
            for low, high in itertools.pairwise([0, *bounds])
            for left in reversed(range(_SLICES))
        ]
        self.counts = [0] * (len(self._bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def quantile(self, share: float, since: Sequence[int]) -> float | None:
        """Covers the values observed after `since`, an earlier copy of `counts`."""
        totals = list(
            itertools.accumulate(n - old for n, old in zip(self.counts, since, strict=True))
        )
        if not totals[-1]:
            return None
        index = min(bisect.bisect_left(totals, share * totals[-1]), len(self._bounds) - 1)
        return (self._bounds[index] + (self._bounds[index - 1] if index else 0)) / 2

    def collect(self) -> Iterator[Metric]:
        [metric] = self._blank.collect()
        totals = list(itertools.accumulate(self.counts))
        values: dict[str, Iterator[float]] = {
            f"{metric.name}_bucket": iter([*totals[_SLICES - 1 :: _SLICES], totals[-1]]),
            f"{metric.name}_count": iter([totals[-1]]),
            f"{metric.name}_sum": iter([self._sum]),
        }
        metric.samples = [
            sample._replace(value=next(values[sample.name])) if sample.name in values else sample
            for sample in metric.samples
        ]
        yield metric
