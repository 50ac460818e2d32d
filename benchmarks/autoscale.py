"""Simulates a day of a trace's requests, with `autoscale` and on the smallest fixed cluster.

Usage: python -m benchmarks.autoscale TRACE [--swing 5] [--start-s 30] [--fixed P D]

The requests keep their lengths, their order and their bursts. Their times are stretched and
squeezed so that the rate also follows one period of a cosine, from a trough through a peak that is
`--swing` times as high. That day lasts as long as the trace does, while a worker's start and the
autoscaler's delays keep their real lengths. Both kinds of cluster are elastic.

The search for the smallest fixed cluster goes down from the workers that `--fixed` gives each role.
Each replay takes most of a minute, so that should be a close guess.
"""

import argparse
import bisect
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from benchmarks.swing import COSTS, ITL_S, TTFT_S
from cluster.bench.results import Settings
from cluster.bench.traces.formats import read_trace
from cluster.bench.workloads import Request, cut_to_fit, replay
from cluster.sizing.simulation import Elasticity, Layout, Outcome, Simulation
from engine.config import Slo
from router.config import RoutingSettings, ScalingLimits

ATTAINMENT = 0.95
_MOST_REQUESTS, _MAX_WORKERS = 1_000_000, 32
_STEPS = 1 << 24  # The day's times are found to one part in so many.


def with_daily_swing(requests: Sequence[Request], swing: float) -> list[Request]:
    day_s, amplitude = requests[-1].arrival_s, (swing - 1) / (swing + 1)

    def arrived_share(step: int) -> float:
        return step / _STEPS - amplitude * math.sin(math.tau * step / _STEPS) / math.tau

    steps = (bisect.bisect(range(_STEPS), r.arrival_s / day_s, key=arrived_share) for r in requests)
    pairs = zip(requests, steps, strict=True)
    return [replace(request, arrival_s=day_s * step / _STEPS) for request, step in pairs]


def simulate(requests: list[Request], layout: Layout, autoscale: ScalingLimits | None) -> Outcome:
    """A fixed cluster's replay ends as soon as it cannot reach the attainment."""
    routing = RoutingSettings(offloads=True, ttft_s=TTFT_S)
    elasticity = Elasticity(Slo(TTFT_S, ITL_S), switches_roles=True, autoscale=autoscale)
    limits = Settings(ttft_s=TTFT_S, itl_s=ITL_S)
    simulation = Simulation(COSTS, routing, layout, requests, limits, elasticity)
    return simulation.run(None if autoscale else int((1 - ATTAINMENT) * len(requests)))


def smallest_fixed(requests: list[Request], guess: Layout) -> Outcome:
    """Takes workers away from a cluster that passes, until neither role can spare another."""

    def passing(layout: Layout) -> Outcome | None:
        show(f"fixed {layout}", outcome := simulate(requests, layout, None))
        return outcome if outcome.is_whole and outcome.figures.attainment >= ATTAINMENT else None

    if not (best := passing(guess)):
        raise SystemExit("--fixed: give a cluster that passes")
    while True:
        prefill, decode = best.layout.prefill, best.layout.decode
        smaller = (Layout(prefill - 1, decode), Layout(prefill, decode - 1))
        outcomes = (passing(layout) for layout in smaller if layout.prefill and layout.decode)
        if not (better := next(filter(None, outcomes), None)):
            return best
        best = better


def show(name: str, outcome: Outcome) -> None:
    if not outcome.is_whole:
        print(f"{name:16}  under {ATTAINMENT:.0%}", flush=True)
        return
    print(
        f"{name:16}{outcome.figures.attainment:11.1%}{outcome.worker_s / 3600:14.2f}"
        f"{max(count for _, count in outcome.sizes):14}{len(outcome.sizes) - 1:10}"
        f"{outcome.role_switches:17}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--swing", type=float, default=5, help="the peak's rate over the trough's")
    parser.add_argument("--start-s", type=float, default=30, help="how long a worker starts")
    parser.add_argument(
        "--fixed", type=int, nargs=2, metavar=("P", "D"), help="where the search starts"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The dispatcher reports each worker that leaves.
    rows, _ = read_trace(options.trace, _MOST_REQUESTS)
    workload = cut_to_fit(replay(rows, Settings()), COSTS.longest_tokens)
    requests = with_daily_swing(workload.requests, options.swing)
    print(f"{len(requests)} requests in {workload.span_s / 60:.0f} minutes")
    print("cluster             in time  worker-hours  most workers  scalings  changes of role")
    scaled = simulate(requests, Layout(1, 1), ScalingLimits(2, _MAX_WORKERS, options.start_s))
    show("autoscale", scaled)
    if options.fixed:
        fixed = smallest_fixed(requests, Layout(*options.fixed))
        saved = 1 - scaled.worker_s / fixed.worker_s
        print(f"autoscale takes {saved:.1%} fewer worker-hours than {fixed.layout}")


if __name__ == "__main__":
    main()
