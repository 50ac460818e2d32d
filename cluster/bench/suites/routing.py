"""The `routing` suite replays a trace on small caches with each policy, live and simulated."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import uvloop
from msgspec.structs import replace

from cluster.bench.results import Figures, Run, Settings
from cluster.bench.suites.bench import Bench
from cluster.bench.suites.trial import baseline_config, plan_here, probing, trial_cluster
from cluster.bench.turn import Turn
from cluster.bench.workloads import Request, Workload, scaled_to_fit, whole_conversations
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_resources
from cluster.sizing.blocks import block_hashes, single_cache_hits
from cluster.sizing.costs import Costs
from cluster.sizing.simulation import Layout, Simulation
from cluster.supervisor.state import State
from engine.errors import ConfigError
from engine.runner.kv_sizing import block_bytes
from router.config import RoutingSettings

_REQUESTS = 250
_SAMPLES = 10
_WORKERS = 2
_OF_ONE = "% of that one's"
_CACHED_SHARE = 0.125  # All prefill workers together hold this share of the distinct blocks.
_LOAD = 0.4  # With no cache, each prefill worker would be busy for this share of the time.


@dataclass(frozen=True)
class _Sample:
    workload: Workload
    blocks: int  # Each prefill worker has this many blocks.
    single_hits: int  # One cache as large as all of theirs would hit this many tokens.

    @classmethod
    def of(cls, rows: Sequence[Request], costs: Costs, settings: Settings) -> "_Sample":
        workload = scaled_to_fit(rows, settings, costs.longest_tokens)
        requests, block_size = workload.requests, costs.prefill.block_size
        rate_per_s = costs.prefill.rate_for(_LOAD * _WORKERS, (r.prompt_tokens for r in requests))
        blocks = _cache_blocks(requests, block_size)
        return cls(
            workload.at_rate(settings.rates[0] if settings.rates else rate_per_s),
            blocks,
            single_cache_hits(requests, _WORKERS * blocks, block_size),
        )

    def simulate(self, costs: Costs, policy: str, layout: Layout, settings: Settings) -> Figures:
        costs = replace(costs, prefill=replace(costs.prefill, blocks=self.blocks))
        routing = RoutingSettings(policy, local_prefill_steps=0)
        return Simulation(costs, routing, layout, self.workload.requests, settings).run().figures

    def percent_hit(self, figures: Figures) -> float:
        return 100 * (figures.cached_tokens or 0) / max(self.single_hits, 1)


def measure_routing(bench: Bench) -> None:
    settings, costs = bench.result.settings, bench.costs
    count, seeds = settings.requests or _REQUESTS, range(settings.seed, settings.seed + _SAMPLES)
    sample, *others = (
        _Sample.of(whole_conversations(bench.trace, count, seed), costs, settings) for seed in seeds
    )
    if not sample.single_hits:
        raise ConfigError("these requests of the trace share no blocks. Raise --requests")
    requests = sample.workload.requests
    prompt_tokens = sum(request.prompt_tokens for request in requests)
    endless = single_cache_hits(requests, prompt_tokens, costs.prefill.block_size)
    for cache, tokens in (("an endless", endless), ("one as large as both", sample.single_hits)):
        bench.note(f"hits of a cache: {cache}", 100 * tokens / prompt_tokens, "% of prompt tokens")

    base = _with_caches(baseline_config(bench.config), sample.blocks)
    layout = Layout(_WORKERS, base.decode.replicas, _shared_hardware(base, costs))
    whole = _Sample.of(bench.trace, costs, settings)
    for policy, least_hits, most_work in (("cache_aware", 90, 65), ("round_robin", None, None)):
        with trial_cluster(replace(base, router=replace(base.router, policy=policy))) as state:
            run, busiest, decode_blocks = uvloop.run(_replay(bench, state, sample.workload, policy))
        bench.note(f"{policy}: hits", sample.percent_hit(run.figures), _OF_ONE, at_least=least_hits)
        bench.note(f"{policy}: busiest worker", 100 * busiest, "% of prefill", at_most=most_work)

        bench.progress.step(f"simulating {policy}")
        as_run = replace(costs, decode=replace(costs.decode, blocks=decode_blocks))
        _compare(bench, policy, run.figures, sample.simulate(as_run, policy, layout, settings))
        # The hits of so few requests depend on the sample, so other samples are simulated too.
        *hits, of_whole = (
            each.percent_hit(each.simulate(as_run, policy, layout, settings))
            for each in (*others, whole)
        )
        for name, value in (
            (f"least of {len(hits)} other samples", min(hits)),
            ("their mean", statistics.mean(hits)),
            ("the whole trace", of_whole),
        ):
            bench.note(f"{policy}: hits, {name}", value, _OF_ONE, is_simulated=True)


def _compare(bench: Bench, policy: str, live: Figures, simulated: Figures) -> None:
    for name, real, modeled in (
        ("first token", live.ttft_s, simulated.ttft_s),
        ("gap", live.gap_s, simulated.gap_s),
    ):
        if real and modeled and real.p50:
            bench.note(f"{policy}: median {name}", 1000 * modeled.p50, "ms", is_simulated=True)
            error = 100 * abs(modeled.p50 / real.p50 - 1)
            bench.note(f"  off the live {1000 * real.p50:.4g} ms by", error, "%", at_most=20)


async def _replay(
    bench: Bench, state: State, workload: Workload, policy: str
) -> tuple[Run, float, int]:
    """Returns the run, the busiest prefill worker's share, and a decode worker's blocks."""
    settings, progress = bench.result.settings, bench.progress
    async with probing(state, settings, policy) as probe:
        bench.result.servers.append(probe.client.info)
        [before] = await probe.settled("prefill", "prefill_tokens_total")
        progress.begin_turn(policy, workload, 0)
        run = await Turn(probe.client, workload, settings, "").run(0, None, progress.update)
        progress.end_turn(run)
        bench.result.runs.append(run)
        [after] = await probe.settled("prefill", "prefill_tokens_total")
        [blocks] = await probe.metrics("decode", "kv_blocks")
    work = [tokens - before.get(name, 0) for name, tokens in after.items()]
    return run, max(work) / max(sum(work), 1), int(min(blocks.values()))


def _cache_blocks(requests: Sequence[Request], block_size: int) -> int:
    """Returns the blocks for each prefill worker, which must hold the longest request."""
    distinct = {name for i, r in enumerate(requests) for name in block_hashes(r, i, block_size)}
    longest = max(request.prompt_tokens + request.output_tokens for request in requests)
    return max(int(_CACHED_SHARE * len(distinct) / _WORKERS), -(-longest // block_size))


def _with_caches(config: ClusterConfig, blocks: int) -> ClusterConfig:
    config = replace(config, prefill=replace(config.prefill, replicas=_WORKERS))
    engine = plan_here(config).workers[0].engine_settings()
    size_bytes = block_bytes(engine, blocks) or None
    return replace(config, prefill=replace(config.prefill, kv_cache_memory_bytes=size_bytes))


def _shared_hardware(config: ClusterConfig, costs: Costs) -> tuple[tuple[str, float], ...]:
    """Names each worker's cores or GPU, with their number. Workers with one name take turns."""
    resources = plan_resources(config, machine := Machine.probe())
    if gpus := [each.gpu for each in resources.assignments if each.gpu]:
        own = [costs.prefill.units] * _WORKERS + [costs.decode.units] * config.decode.replicas
        return tuple(
            (assigned.gpu.id if units == 1 else str(-index - 1), units)
            for index, (assigned, units) in enumerate(zip(gpus, own, strict=True))
        )
    affinities = [each.cpu for each in resources.assignments]
    if resources.layout and resources.layout.cores.warning:
        return (("all", len(machine.cores)),) * len(affinities)
    return tuple(
        (str(affinity.cpus), sum(core[0] in affinity.cpus for core in machine.cores))
        for affinity in affinities
    )
