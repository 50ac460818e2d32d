"""The `pool` suite times long prompts, first computed and then fetched from the KV store."""

import asyncio
import statistics

import uvloop
from msgspec.structs import replace

from cluster.bench.suites.bench import Bench
from cluster.bench.suites.trial import baseline_config, plan_here, probing, trial_cluster
from cluster.bench.workloads import Request
from cluster.config.schema import ClusterConfig
from cluster.supervisor import control
from cluster.supervisor.state import State
from engine.errors import ConfigError

_REQUEST = Request(0, 2048, 2)
_PROMPTS = 3
_LEAST_STORE_BYTES = 256 << 20


def kv_store_config(config: ClusterConfig) -> ClusterConfig:
    base = baseline_config(config)
    prefill, decode = replace(base.prefill, replicas=1), replace(base.decode, replicas=1)
    base = replace(base, prefill=prefill, decode=decode)
    engines = [worker.engine_settings() for worker in plan_here(base).workers]
    limit = min(min(engine.max_model_len, engine.capacity.tokens) for engine in engines)
    if limit < (needed := _REQUEST.prompt_tokens + _REQUEST.output_tokens):
        raise ConfigError(
            f"max_model_len: the pool suite needs {needed} tokens, and it or a KV cache allows"
            f" only {limit}"
        )
    model = engines[0].model
    each_bytes = needed * model.kv_token_bytes + 3 * model.state_bytes  # It has a few checkpoints.
    size = max(2 * _PROMPTS * each_bytes, _LEAST_STORE_BYTES)
    return replace(base, kv_pool=replace(config.kv_pool, size=size))


def measure_kv_store(bench: Bench) -> None:
    bench.progress.step("computing prompts, and fetching them from the pool")
    with trial_cluster(kv_store_config(bench.config)) as state:
        computed_s, fetched_s, hit_tokens = uvloop.run(_measure(bench, state))
    bench.note(f"first token of {_REQUEST.prompt_tokens:,}, computed", 1000 * computed_s, "ms")
    bench.note("and when only the pool has them", 1000 * fetched_s, "ms")
    bench.note("tokens that came from the pool", hit_tokens / _PROMPTS, "a prompt")
    bench.note("sooner by", computed_s / fetched_s, "times", at_least=5)


async def _measure(bench: Bench, state: State) -> tuple[float, float, float]:
    async with probing(state, bench.result.settings) as probe:
        bodies = [probe.body(_REQUEST, index) for index in range(_PROMPTS)]
        computed = []
        for body in bodies:
            computed.append(await probe.ask(body))
            async with probe.timeout():
                while any((await probe.settled("prefill", "pool_pending_blocks"))[0].values()):
                    pass
        for worker in state.workers:
            await asyncio.to_thread(control.ask, state, control.Drain(worker.engine_id))
        await probe.totals("prefill", "pool_up", at_least=1)
        await probe.client.warm_up(_REQUEST)
        fetched = [await probe.ask(body) for body in bodies]
        [hits] = await probe.settled("prefill", "prefix_hit_tokens_total=pool")
    computed_s, fetched_s = (
        statistics.median(reply.first_token_s for reply in replies)
        for replies in (computed, fetched)
    )
    return computed_s, fetched_s, sum(hits.values())
