"""The `scale` suite times routing decisions and simulates a trace, for up to 128 workers."""

import random
import statistics
import time
from array import array

from cluster.bench.suites.bench import Bench
from cluster.bench.workloads import scaled_to_fit
from cluster.sizing.blocks import single_cache_hits
from cluster.sizing.simulation import Layout, Simulation
from engine.protocol.address import Address
from engine.protocol.messages import (
    CacheChanges,
    Capacity,
    Counters,
    Report,
    ResumeRecord,
    SamplingParams,
)
from router.config import RoutingSettings, WorkerEntry
from router.dispatch.dispatcher import Dispatcher
from router.routing.prefix_index import block_hasher
from router.routing.registry import WorkerRegistry
from router.routing.request import RoutingRequest

_SIZES = 8, 128
_LOAD = 0.5  # With no cache, each prefill worker would be busy for this share of the time.
_PROMPT_TOKENS = 16_000
_CAPACITY = Capacity(25_000, 16, 64)  # A GPU of 80 GB holds about this much.
_DECISIONS = 200


def measure_scale(bench: Bench) -> None:
    costs, settings = bench.costs, bench.result.settings
    bench.progress.step("timing routing decisions")
    decision_s, hashing_s = time_decisions(_SIZES[-1])
    figure = f"a decision for {_PROMPT_TOKENS:,} tokens and {_SIZES[-1]} workers"
    bench.note(figure, 1000 * decision_s, "ms", at_most=1)
    bench.note("  and hashing its prompt", 1000 * hashing_s, "ms")

    trace = scaled_to_fit(bench.trace[: settings.requests], settings, costs.longest_tokens)
    each_per_s = costs.prefill.rate_for(_LOAD, (r.prompt_tokens for r in trace.requests))
    for size in _SIZES:
        layout = Layout(size * 3 // 4, size // 4)
        requests = trace.at_rate(layout.prefill * each_per_s).requests
        for policy in ("cache_aware", "round_robin"):
            bench.progress.step(f"simulating {layout} with {policy}")
            routing = RoutingSettings(policy, local_prefill_steps=0)
            outcome = Simulation(costs, routing, layout, requests, settings).run()
            most = single_cache_hits(requests, outcome.cache_blocks, outcome.block_size)
            figures, name = outcome.figures, f"{layout}, {policy}"
            hits = 100 * (figures.cached_tokens or 0) / max(most, 1)
            bench.note(f"{name}: hits", hits, "% of one cache's", is_simulated=True)
            if figures.ttft_s:
                first_ms = 1000 * figures.ttft_s.p50
                bench.note(f"{name}: median first token", first_ms, "ms", is_simulated=True)


def time_decisions(workers: int) -> tuple[float, float]:
    """Returns the median times to dispatch a request and to hash its prompt.

    Every cache is full and has some of the prompt's start, and every worker has requests.
    """
    generator, size = random.Random(0), _CAPACITY.block_size
    start = [generator.getrandbits(64) for _ in range(_PROMPT_TOKENS // size)]
    keys: list[int] = []
    entries = [
        WorkerEntry(str(index), "decode" if index % 2 else "prefill", Address(str(index), 1))
        for index in range(workers)
    ]
    dispatcher = Dispatcher(WorkerRegistry(entries), workers * _DECISIONS, hasher=lambda *_: keys)
    for entry in entries:
        cached = array("Q", start[: generator.randrange(len(start))])
        cached.frombytes(generator.randbytes(8 * (_CAPACITY.blocks - len(cached))))
        report = Report(
            "",
            _CAPACITY,
            Counters(),
            cache=CacheChanges(cached.tobytes(), is_whole=True),
            prefill_steps=[(4096, 0.1)],
            decode_steps=[(8, 0.01)],
        )
        dispatcher.report(entry.engine_id, report)
    decisions_s, hashings_s = [], []
    for index in range(workers + _DECISIONS):
        record = ResumeRecord(tuple(generator.randbytes(_PROMPT_TOKENS)), SamplingParams(256))
        shared = start[: generator.randrange(len(start))]
        keys = shared + [generator.getrandbits(64) for _ in range(len(start) - 1 - len(shared))]
        started = time.perf_counter()
        block_hasher("")(RoutingRequest("", record), size)
        hashed = time.perf_counter()
        dispatcher.submit([str(index)], record)
        dispatcher.poll()
        decisions_s.append(time.perf_counter() - hashed)
        hashings_s.append(hashed - started)
    assert not dispatcher.queued, "a request found no worker, so its decision was not timed"
    return statistics.median(decisions_s[workers:]), statistics.median(hashings_s)
