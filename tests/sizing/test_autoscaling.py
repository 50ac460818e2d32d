"""The autoscaler in front of simulated workers."""

import random

from msgspec.structs import replace

from benchmarks.autoscale import with_daily_swing
from cluster.bench.results import Settings
from cluster.bench.workloads import Request, poisson_arrivals_s
from cluster.sizing.simulation import Elasticity, Layout, Simulation
from engine.config import Slo
from router.config import RoutingSettings, ScalingLimits

SLO = Slo(ttft=10, itl=0.05)


def simulate(costs, requests, layout, autoscale=None):
    routing, limits = RoutingSettings(ttft_s=SLO.ttft), Settings(ttft_s=SLO.ttft, itl_s=SLO.itl)
    return Simulation(
        costs, routing, layout, requests, limits, Elasticity(SLO, autoscale=autoscale)
    ).run()


def test_a_swing_is_followed_up_and_down_and_served_in_time(costs):
    chance = random.Random(0)
    steady = [Request(at_s, chance.randint(1500, 2500), 8) for at_s in poisson_arrivals_s(700, 0)]
    requests = with_daily_swing(steady, 9)
    scaled = simulate(costs, requests, Layout(1, 1), ScalingLimits(2, 16, start_s=10))
    peak = max(count for _, count in scaled.sizes)
    assert scaled.figures.attainment > 0.95 and scaled.sizes[-1][1] <= peak / 2
    assert scaled.worker_s < 0.75 * peak * scaled.duration_s
    assert (scaled.figures.errors, scaled.figures.output_tokens) == ({}, 8 * len(requests))


def test_a_worker_costs_its_hours_from_its_start_and_serves_only_after_it(costs):
    requests = [Request(index / 2, 1000, 2) for index in range(120)]
    quick, slow = (
        simulate(costs, requests, Layout(1, 1), ScalingLimits(2, 3, start_s))
        for start_s in (1, 500)
    )
    fixed = simulate(costs, requests, Layout(1, 1))
    assert quick.figures.ttft_s.max < fixed.figures.ttft_s.max == slow.figures.ttft_s.max
    [_, (grown_at_s, _)] = slow.sizes
    assert abs(slow.worker_s - fixed.worker_s - (fixed.duration_s - grown_at_s)) < 1e-6


def test_a_batch_keeps_its_prefill_workers_until_it_is_done_and_adds_no_decode_worker(costs):
    requests = [Request(1, 3000, 2)] * 500
    roomy = replace(costs, decode=replace(costs.decode, blocks=40_000, max_num_seqs=256))
    outcome = simulate(roomy, requests, Layout(1, 1), ScalingLimits(2, 4, start_s=10))
    assert [count for _, count in outcome.sizes] == [2, 4]
    assert outcome.duration_s < 1.1 * 1500 / 3
