"""A scaled trace on caches too small for it, with each policy, and the simulator beside it."""

import statistics
from collections.abc import Sequence

import uvloop
from msgspec.structs import replace

from cluster.bench.results import Run
from cluster.bench.suites.bench import Bench
from cluster.bench.suites.trial import plain, plan_here, probing, trial_cluster
from cluster.bench.turn import Turn
from cluster.bench.workloads import Request, Workload, scaled_to_fit, whole_conversations
from cluster.config import ClusterConfig
from cluster.machine import Machine
from cluster.plan import make_outline
from cluster.sizing.blocks import block_hashes, single_cache_hits
from cluster.sizing.costs import Costs
from cluster.sizing.simulation import Layout, Simulation
from cluster.state import State
from engine.errors import ConfigError
from router.settings import RoutingSettings

_REQUESTS = 250
_WORKERS = 2
_CACHED_SHARE = 0.125  # Of the trace's distinct blocks, on all prefill workers together.
_LOAD = 0.4  # The share of the time that each prefill worker would need with no cache.


def measure_routing(bench: Bench) -> None:
    settings, costs, machine = bench.result.settings, bench.costs, Machine.probe()
    rows = whole_conversations(bench.trace, settings.requests or _REQUESTS)
    workload = scaled_to_fit(rows, settings, costs.longest_tokens)
    mean_s = statistics.mean(costs.prefill.prompt_s(0, r.prompt_tokens) for r in workload.requests)
    workload = workload.at_rate(settings.rates[0] if settings.rates else _LOAD * _WORKERS / mean_s)
    block_size = costs.prefill.block_size
    blocks = _cache_blocks(workload.requests, block_size)
    if not (most := single_cache_hits(workload.requests, _WORKERS * blocks, block_size)):
        raise ConfigError("these requests of the trace share no blocks. Raise --requests")
    prompt_tokens = sum(request.prompt_tokens for request in workload.requests)
    endless = single_cache_hits(workload.requests, prompt_tokens, block_size)
    for cache, tokens in (("an endless cache", endless), ("one cache of the total size", most)):
        bench.note(f"{cache} would hit", 100 * tokens / prompt_tokens, "% of prompt tokens")

    base = _with_caches(plain(bench.config), blocks)
    layout = Layout(_WORKERS, base.decode.replicas, _seats(base, machine, costs))
    for policy in ("cache_aware", "round_robin"):
        with trial_cluster(replace(base, router=replace(base.router, policy=policy))) as state:
            run, busiest, decode_blocks = uvloop.run(_replay(bench, state, workload, policy))
        is_ours = policy == "cache_aware"
        hits = 100 * (run.figures.cached_tokens or 0) / most
        bench.note(f"{policy}: hits", hits, "% of those", at_least=90 if is_ours else None)
        most_work = 65 if is_ours else None
        bench.note(f"{policy}: busiest worker", 100 * busiest, "% of prefill", at_most=most_work)

        as_run = replace(
            costs,
            prefill=replace(costs.prefill, blocks=blocks),
            decode=replace(costs.decode, blocks=decode_blocks),
        )
        routing = RoutingSettings(policy, local_prefill_steps=0)
        simulated = Simulation(as_run, routing, layout, workload.requests, settings).run().figures
        for name, live, paper in (
            ("first token", run.figures.ttft_s, simulated.ttft_s),
            ("gap", run.figures.gap_s, simulated.gap_s),
        ):
            if live and paper and live.p50:
                bench.note(f"{policy}: median {name}", 1000 * paper.p50, "ms", is_simulated=True)
                error = 100 * abs(paper.p50 / live.p50 - 1)
                bench.note(f"  off the live {1000 * live.p50:.4g} ms by", error, "%", at_most=20)


async def _replay(
    bench: Bench, state: State, workload: Workload, policy: str
) -> tuple[Run, float, int]:
    """With the busiest prefill worker's share of the work, and a decode worker's blocks."""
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
    """Of each worker. It has to hold the longest request."""
    distinct = {name for i, r in enumerate(requests) for name in block_hashes(r, i, block_size)}
    longest = max(request.prompt_tokens + request.output_tokens for request in requests)
    return max(int(_CACHED_SHARE * len(distinct) / _WORKERS), -(-longest // block_size))


def _with_caches(config: ClusterConfig, blocks: int) -> ClusterConfig:
    config = replace(config, prefill=replace(config.prefill, replicas=_WORKERS))
    engine = plan_here(config).workers[0].engine
    size_bytes = blocks * engine.capacity.block_size * engine.own_model.kv_token_bytes
    return replace(config, prefill=replace(config.prefill, kv_cache_memory_bytes=size_bytes))


def _seats(config: ClusterConfig, machine: Machine, costs: Costs) -> tuple[tuple[str, float], ...]:
    """Which workers take turns on the same cores or card."""
    outline = make_outline(config, machine)
    if outline.gpus:
        own = [costs.prefill.units] * _WORKERS + [costs.decode.units] * config.decode.replicas
        return tuple(
            (seat.card.id if units == 1 else str(-index - 1), units)
            for index, (seat, units) in enumerate(zip(outline.gpus.seats, own, strict=True))
        )
    if outline.cores.warning or outline.seats[0].spare_cpus:
        return (("all", len(machine.cores)),) * len(outline.seats)
    return tuple(
        (str(seat.cpus), sum(core[0] in seat.cpus for core in machine.cores))
        for seat in outline.seats
    )
