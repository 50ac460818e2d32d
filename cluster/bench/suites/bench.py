"""Holds what the suites of one run share: the config, the trace, the costs and the result."""

import functools
from dataclasses import dataclass, field

from cluster.bench.output.progress import Progress
from cluster.bench.results import Finding, Result
from cluster.bench.suites.costs import Calibration
from cluster.bench.workloads import Request
from cluster.config.schema import ClusterConfig
from cluster.sizing.costs import Costs


@dataclass
class Bench:
    config: ClusterConfig
    trace: list[Request]
    result: Result
    progress: Progress
    suite: str = field(init=False)  # This suite is running now.

    @functools.cached_property
    def costs(self) -> Costs:
        self.progress.step("timing one prefill and one decode worker")
        self.result.costs = Calibration(self.config).measure(self.result.settings)
        return self.result.costs

    def note(
        self,
        figure: str,
        value: float,
        unit: str,
        at_least: float | None = None,
        at_most: float | None = None,
        is_simulated: bool = False,
    ) -> None:
        finding = Finding(self.suite, figure, value, unit, at_least, at_most, is_simulated)
        self.result.findings.append(finding)
