import random

import pytest
from msgspec.structs import replace

from benchmarks import swing
from cluster.bench.prompts import make_prompt
from cluster.bench.results import Settings
from cluster.bench.workloads import Request, scaled_to_fit, whole_conversations
from cluster.sizing.blocks import block_hashes, single_cache_hits
from cluster.sizing.simulation import Elasticity, Layout, Simulation
from cluster.sizing.worker import Worker
from decode.policy import DecodePolicy
from engine.protocol.messages import AttemptId, Capacity, Counters, ResumeRecord, SamplingParams
from engine.scheduling.kv.block_pool import BlockPool, block_keys
from engine.scheduling.output import StepResult
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.step_time import LinearTime, StepCurve
from prefill.policy import PrefillPolicy
from router.config import RoutingSettings
from tests.support.models import engine_settings

ONE_EACH = Layout(1, 1)


def simulate(costs, requests, layout=ONE_EACH, policy="cache_aware", local_steps=0):
    routing = RoutingSettings(policy, local_prefill_steps=local_steps)
    return Simulation(costs, routing, layout, requests, Settings()).run()


def near(value):
    return pytest.approx(value, abs=2e-6)


def chats(count, per_s=1):
    """Each turn repeats the one before, and all start with the same block."""
    chance, requests = random.Random(0), []
    for chat in range(count):
        at_s, ids = chance.uniform(0, count / per_s), [0]
        for _ in range(4):
            ids += [1000 * (chat + 1) + len(ids) + n for n in range(chance.randrange(2, 12))]
            requests.append(Request(at_s, 16 * len(ids) + 5, 9, "both", tuple(ids), 16))
            at_s += chance.uniform(2, 6)
    return sorted(requests, key=lambda request: request.arrival_s)


def test_one_request_takes_the_sum_of_its_costs(costs):
    figures = simulate(costs, [Request(0, 200, 101)]).figures
    assert figures.ttft_s.p50 == near(0.005 + 0.2)
    assert (figures.gap_s.p50, figures.gap_s.max) == (near(0.010), near(0.002 + 0.010))
    assert figures.tokens_per_s == pytest.approx(101 / (0.205 + 0.002 + 1))


def test_attention_and_a_slow_link_add_their_time(costs):
    prefill = replace(costs.prefill, curve=StepCurve(costs.prefill.curve.steps_s, 1e-5))
    decode = replace(costs.decode, curve=StepCurve(costs.decode.curve.steps_s, 1e-4))
    slow = replace(costs, prefill=prefill, decode=decode, transfer=LinearTime(0, 0.01))
    figures = simulate(slow, [Request(0, 100, 2)]).figures
    prefill_s = 0.1 + 1e-5 * 36 * 64
    assert figures.ttft_s.p50 == near(0.005 + prefill_s)
    assert figures.gap_s.p50 == near(1 - prefill_s + 0.010 + 1e-4 * 101)


def test_a_request_joins_at_the_end_of_the_step_under_way(costs):
    first = Request(0, 10, 200, "first_token")
    gaps = simulate(costs, [first, Request(0.104, 10, 3, "gaps")]).figures.gap_s
    # Steps end at 27, 37, ... ms. Its first token is at 119, and its KV lands at 121.
    assert (gaps.p50, gaps.max) == (near(0.011), near(0.127 + 0.011 - 0.119))


def test_a_colocated_prefill_stalls_the_answers_and_a_split_one_does_not(costs):
    requests = [Request(0, 10, 100, "gaps"), Request(0.2, 500, 1, "first_token")]
    assert simulate(costs, requests, Layout(0, 1)).figures.gap_s.max == near(0.064)
    assert simulate(costs, requests).figures.gap_s.max == near(0.012)


@pytest.mark.parametrize(("seats", "first_s"), [((), 0.64), ((("core", 1),) * 3, 1.28)])
def test_workers_on_one_core_slow_each_other(costs, seats, first_s):
    figures = simulate(costs, [Request(0, 640, 1)] * 2, Layout(2, 1, seats)).figures
    assert figures.ttft_s.p50 == near(0.005 + first_s)


def test_prefill_gets_only_what_decode_leaves_of_a_shared_core(costs):
    requests = [Request(0, 1, 101, "gaps"), Request(0.1, 64, 1, "first_token")]
    figures = simulate(costs, requests, Layout(1, 1, (("core", 1),) * 2)).figures
    assert figures.gap_s.p50 == near(0.010)
    assert 0.9 < figures.ttft_s.p50 < 1


@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(0, 2)])
@pytest.mark.parametrize("seed", range(5))
def test_every_request_ends_whole_through_full_pools(costs, layout, seed):
    chance = random.Random(seed)
    tight = replace(
        costs, prefill=replace(costs.prefill, blocks=20), decode=replace(costs.decode, blocks=24)
    )
    requests = [
        Request(n / 50, chance.randint(1, 200), chance.choice([1, 2, 120]), "both", (n % 3,), 64)
        for n in range(60)
    ]
    outcome = simulate(tight, requests, layout, local_steps=5)
    assert (outcome.is_whole, outcome.figures.errors) == (True, {})
    assert outcome.figures.output_tokens == sum(r.output_tokens for r in requests)
    assert outcome.figures.gap_s.max > 0.2  # Some were preempted.


@pytest.mark.parametrize("colocated", [False, True])
def test_simulated_workers_take_the_steps_that_the_schedulers_would(
    costs, tiny, colocated, monkeypatch
):
    sizes = [(300, ()), (20, ()), (5, ()), (7, ()), (150, (1,)), (170, (1,)), (64, ())]
    requests = [Request(0, size, 1 + 3 * colocated, "both", ids, 128) for size, ids in sizes]
    simulated, chunks = [], Worker._chunks

    def noting(worker, rows):
        if chosen := chunks(worker, rows):
            simulated.append([(attempt.key.request_id, count) for attempt, count in chosen])
        return chosen

    monkeypatch.setattr(Worker, "_chunks", noting)
    simulate(costs, requests, Layout(1 - colocated, 1))

    settings = engine_settings(tiny, Capacity(400, 16, 16), max_num_batched_tokens=64)
    policy = DecodePolicy if colocated else PrefillPolicy
    scheduler = Scheduler(settings, BlockPool(400), Counters(), policy(settings))
    real, plan = [], None
    for index, request in enumerate(requests):
        prompt = tuple(make_prompt(request, "", index, as_text=False))
        record = ResumeRecord(prompt, SamplingParams(request.output_tokens))
        scheduler.add(AttemptId(str(index)), record, remote_kv=False)
        if colocated:
            scheduler.admit()
        plan = plan or scheduler.schedule()  # The first has begun when the others come.
    while plan:
        real.append([(r.key.request_id, len(r.token_ids)) for r in plan.rows if r.is_prefill])
        scheduler.record(StepResult([0] * sum(row.samples is not None for row in plan.rows)))
        plan = scheduler.schedule()
    assert simulated == list(filter(None, real))
    assert len(simulated) > 10


@pytest.mark.parametrize("block_tokens", [16, 12.8, 51.2])
def test_blocks_are_equal_on_paper_where_the_benchmarks_prompts_are(block_tokens):
    chains = [(1, 2, 3, 4), (1, 2, 5), (1, 2, 3, 4), (6, 2, 3), ()]
    requests = [Request(0, 250, 1, "both", ids, block_tokens) for ids in chains]
    paper = [block_hashes(request, index, 16) for index, request in enumerate(requests)]
    real = [block_keys(b"", make_prompt(r, "", i, False), 16) for i, r in enumerate(requests)]

    def shared(names):
        return [[len(set(one) & set(other)) for other in names] for one in names]

    assert shared(paper) == shared(real)
    assert shared(paper)[0][2] >= 3


def test_one_cache_forgets_the_least_recently_used():
    requests = [Request(0, 33, 1, "both", (n,), 32) for n in (1, 2, 1, 3, 1, 2)]
    assert [single_cache_hits(requests, blocks, 16) for blocks in (3, 5, 100)] == [0, 64, 96]


# Each of the eight holds only two or three prompts, so much of its cache is in use.
@pytest.mark.parametrize(("workers", "share"), [(2, 0.9), (8, 0.85)])
def test_routing_by_cache_nearly_equals_one_cache_and_round_robin_does_not(costs, workers, share):
    requests, layout = chats(150, per_s=2), Layout(workers, 2)
    small = replace(costs, prefill=replace(costs.prefill, blocks=640 // workers))
    most = single_cache_hits(requests, 640, 16)
    assert most < single_cache_hits(requests, 10**5, 16)
    aware, blind = (simulate(small, requests, layout, p) for p in ("cache_aware", "round_robin"))
    assert aware.figures.cached_tokens > share * most > 1.2 * blind.figures.cached_tokens
    assert aware.busiest_share < 1.3 / workers
    assert aware.figures.ttft_s.p50 < blind.figures.ttft_s.p50


def test_without_prefix_caching_nothing_is_cached(costs):
    outcome = simulate(replace(costs, reuses_prefixes=False), chats(5), Layout(2, 1))
    assert outcome.figures.cached_tokens == 0


def test_a_sample_of_a_trace_keeps_every_turn_of_its_conversations():
    rows = chats(50)
    sample = whole_conversations(rows, 21, seed=0)
    kept = {row.hash_ids[1] for row in sample}
    assert sample == [row for row in rows if row.hash_ids[1] in kept]
    assert len(sample) == 24
    assert whole_conversations(rows, 21, seed=1) != sample


def test_lengths_are_halved_until_they_fit():
    workload = scaled_to_fit([Request(0, 9000, 200), Request(1, 800, 8)], Settings(), 2048)
    assert [(r.prompt_tokens, r.block_tokens) for r in workload.requests] == [(1125, 64), (100, 64)]


def test_an_elastic_cluster_follows_a_load_that_swings():
    requests = swing.swinging_load(4, phase_s=150, phases=2)
    elastic, fixed = (swing.simulate(4, requests, is_elastic) for is_elastic in (True, False))
    assert (elastic.role_switches, fixed.role_switches, fixed.offloaded_share) == (3, 0, 0)
    assert elastic.offloaded_share > 0
    assert elastic.figures.attainment > 0.75 > 0.3 > fixed.figures.attainment


def test_a_lone_prompt_is_faster_on_borrowed_cores(costs):
    lending = Elasticity(lends_cores=True)
    simulation = Simulation(
        costs, RoutingSettings(), ONE_EACH, [Request(0, 180, 2)], Settings(), lending
    )
    assert simulation.run().figures.ttft_s.p50 == near(0.005 + 0.1)
