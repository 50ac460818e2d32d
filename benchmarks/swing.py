"""Simulates a load that swings between long prompts and long answers, with and without `elastic`.

Usage: python -m benchmarks.swing [WORKERS]...

Each phase would fully load seven tenths of the workers in one role. No fixed split serves more
than all requests in time, so the share that is in time is a lower bound on the share of the goodput
of the best split for each phase.
"""

import random
import sys

from cluster.bench.results import Settings
from cluster.bench.workloads import Request
from cluster.sizing.costs import Costs, WorkerCosts
from cluster.sizing.simulation import Elasticity, Layout, Outcome, Simulation
from engine.config import Slo
from engine.scheduling.step_time import LinearTime, StepCurve
from router.config import RoutingSettings

# These are round figures for SmolLM2-135M on one core.
COSTS = Costs(
    model="135M",
    hardware="one core",
    unit="core",
    max_model_len=4096,
    reuses_prefixes=False,
    prefill=WorkerCosts(1, 546, 16, 16, 128, StepCurve(((1, 0.010), (16, 0.020), (128, 0.128)))),
    decode=WorkerCosts(1, 1456, 16, 64, 256, StepCurve(((1, 0.010), (16, 0.022), (64, 0.070)))),
    intake=LinearTime(0.003, 0),
    transfer=LinearTime(0.002, 1e-5),
)
TTFT_S, ITL_S = 10.0, 0.05
PHASE_S, PHASES = 300.0, 4
# Each has a prompt's mean tokens, an answer's mean tokens, and the requests a second per worker.
_SHAPES = (2048, 32, 0.33), (64, 512, 1.15)


def swinging_load(workers: int, phase_s: float = PHASE_S, phases: int = PHASES) -> list[Request]:
    chance, requests, at_s = random.Random(0), [], 0.0
    while (phase := int(at_s / phase_s)) < phases:
        *means, rate_per_s = _SHAPES[phase % 2]
        prompt, output = (round(mean * chance.uniform(0.5, 1.5)) for mean in means)
        requests.append(Request(at_s, prompt, output))
        at_s += chance.expovariate(rate_per_s * workers)
    return requests


def simulate(workers: int, requests: list[Request], is_elastic: bool) -> Outcome:
    """The cluster starts with half of its workers in each role."""
    routing = RoutingSettings(offloads=is_elastic, ttft_s=TTFT_S)
    elasticity = Elasticity(Slo(TTFT_S, ITL_S), switches_roles=is_elastic)
    layout, limits = Layout(workers // 2, workers // 2), Settings(ttft_s=TTFT_S, itl_s=ITL_S)
    return Simulation(COSTS, routing, layout, requests, limits, elasticity).run()


def main() -> None:
    print("workers  elastic  requests  in time  changes of role  offloaded")
    for workers in map(int, sys.argv[1:] or (8, 64)):
        requests = swinging_load(workers)
        for is_elastic in (True, False):
            outcome = simulate(workers, requests, is_elastic)
            print(
                f"{workers:7}{is_elastic!s:>9}{len(requests):10}{outcome.figures.attainment:9.1%}"
                f"{outcome.role_switches:17}{outcome.offloaded_share:11.1%}"
            )


if __name__ == "__main__":
    main()
