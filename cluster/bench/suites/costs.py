"""Times one prefill and one decode worker of a cluster file, for the simulator."""

import asyncio
import hashlib
import importlib.metadata
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import msgspec
import uvloop
from msgspec.structs import replace

from cluster.bench.figures import gaps
from cluster.bench.host import describe_host
from cluster.bench.results import Settings
from cluster.bench.servers.stream import Stream
from cluster.bench.suites.trial import Probe, Reply, baseline_config, probing, trial_cluster
from cluster.bench.workloads import Request
from cluster.config.schema import ClusterConfig
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node.slots import ROLES
from cluster.sizing.costs import Costs, WorkerCosts
from cluster.supervisor.state import State, state_root
from engine.config import EngineSettings
from engine.errors import ConfigError
from engine.scheduling.step_time import LinearTime, StepCurve

_REPEATS = 3
_TIMED_STEPS = 16
_SHORT_TOKENS = 8
_LONG_CHUNKS = 8
_LONG_ROWS = 4
_LEAST_TOKENS = 128


class Calibration:
    def __init__(self, config: ClusterConfig) -> None:
        require_one_group(config)
        machine = Machine.probe()
        self._config = _one_of_each(baseline_config(config), machine)
        self._resources = plan_resources(self._config, machine)
        self._workers = plan_deployment(self._resources).workers
        self._engines = [worker.engine_settings() for worker in self._workers]
        gpu = self._workers[0].assignment.gpu
        self._hardware = gpu.gpu.name if gpu else describe_host().cpu
        version = importlib.metadata.version("kvbaton")
        facts = self._engines, self._resources.transport, self._hardware, version
        key = hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:16]
        self._path: Path = state_root() / ".costs" / f"{key}.json"

    def saved(self) -> Costs | None:
        """Returns the costs from the last measurement of the same workers on this machine."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Costs)
        except (OSError, msgspec.DecodeError):
            return None

    def measure(self, settings: Settings) -> Costs:
        with trial_cluster(self._config) as state:
            costs = uvloop.run(self._measure(state, settings))
        self._path.parent.mkdir(exist_ok=True)
        self._path.write_bytes(msgspec.json.encode(costs))
        return costs

    async def _measure(self, state: State, settings: Settings) -> Costs:
        async with probing(state, settings) as probe:
            prefill, decode = [
                replace(engine, capacity=replace(engine.capacity, blocks=int(blocks)))
                for role, engine in zip(("prefill", "decode"), self._engines, strict=True)
                for blocks in await probe.totals(role, "kv_blocks")
            ]
            timings = await time_workers(probe, prefill, decode)
        prefill_curve, decode_curve, intake, transfer = timings
        return Costs(
            model=self._config.served_model_name[0],
            hardware=self._hardware,
            unit="card" if self._resources.on_gpu else "core",
            max_model_len=decode.max_model_len,
            reuses_prefixes=decode.can_cache_prefixes,
            prefill=self._worker(0, prefill, prefill_curve),
            decode=self._worker(1, decode, decode_curve),
            intake=intake,
            transfer=transfer,
        )

    def _worker(self, index: int, engine: EngineSettings, curve: StepCurve) -> WorkerCosts:
        capacity, blocks = engine.capacity, engine.capacity.blocks
        cpu, gpu = self._workers[index].assignment.cpu, self._workers[index].assignment.gpu
        # The timed steps had the GPU to themselves, so the worker gets all of its memory too.
        if gpu and engine.kv_budget and engine.cache_sizes.token_bytes:
            block_bytes = capacity.block_size * engine.cache_sizes.token_bytes
            rest = engine.kv_budget.gpu_share * (1 / gpu.share - 1)
            blocks += int(rest * gpu.gpu.memory_bytes) // block_bytes
        return WorkerCosts(
            units=engine.shard.ranks if gpu else cpu.threads,
            blocks=blocks,
            block_size=capacity.block_size,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=engine.max_num_batched_tokens,
            curve=curve,
        )


def require_one_group(config: ClusterConfig) -> None:
    for role in ROLES:
        if config.section(role).data_parallel_size > 1:
            raise ConfigError(
                f"{role}.data_parallel_size: step costs and their simulation describe workers that"
                " step alone. Measure this cluster with `cluster bench` instead"
            )


def _one_of_each(config: ClusterConfig, machine: Machine) -> ClusterConfig:
    """Returns one worker of each role, with the threads that the file would give it."""
    resources, prefill, decode = plan_resources(config, machine), config.prefill, config.decode
    if not prefill.replicas:
        prefill = replace(prefill, tensor_parallel_size=decode.tensor_parallel_size)
    if not resources.on_gpu:
        prefill = replace(prefill, threads=resources.assignments[0].cpu.threads)
        decode = replace(decode, threads=resources.assignments[-1].cpu.threads)
    return replace(
        config,
        prefill=replace(prefill, replicas=1, gpus=None),
        decode=replace(decode, replicas=1, gpus=None),
    )


async def time_workers(
    probe: Probe, prefill: EngineSettings, decode: EngineSettings
) -> tuple[StepCurve, StepCurve, LinearTime, LinearTime]:
    """Returns the times of prefill steps, decode steps, a request's intake and its transfer."""
    limit = min(decode.max_model_len, prefill.capacity.tokens, decode.capacity.tokens)
    if limit < _LEAST_TOKENS:
        raise ConfigError(
            f"max_model_len: steps are timed on {_LEAST_TOKENS} tokens or more, and it or a KV"
            f" cache allows only {limit}"
        )
    timer = _Timer(probe, limit)
    chunk = min(prefill.max_num_batched_tokens, limit - 2)
    long = min(_LONG_CHUNKS * chunk, limit // 2, decode.capacity.tokens // 2 // _LONG_ROWS)

    most_rows = min(decode.capacity.max_num_seqs, max(decode.capacity.tokens // 256, 1))
    steps = StepCurve(
        tuple([(n, await timer.decode_s(n, _SHORT_TOKENS)) for n in _sizes_up_to(most_rows, 2)])
    )
    rows = min(_LONG_ROWS, most_rows)
    extra_s = await timer.decode_s(rows, long) - steps.at(rows)
    decode_curve = StepCurve(steps.steps_s, max(extra_s, 0) / (rows * long))

    sizes = {
        size: [await timer.prefill(Request(0, size, 2)) for _ in range(_REPEATS)]
        for size in _sizes_up_to(chunk, 4)
    }
    curve = StepCurve(
        tuple((n, statistics.median(s for s, _ in tries)) for n, tries in sizes.items())
    )
    intake_s = statistics.median(reply.first_token_s - s for s, reply in sizes[1])
    handoff_s = statistics.median(_first_gap_s(reply) for _, reply in sizes[1])

    # Only the prefill worker gets this prefix, so the next request has to send all of it.
    shared = Request(0, long, 1, hash_ids=(0,), block_tokens=long)
    await timer.prefill(shared)
    step_s, whole = await timer.prefill(replace(shared, prompt_tokens=long + 1, output_tokens=2))
    longer = replace(shared, prompt_tokens=min(long + chunk, limit - 2), output_tokens=2)
    tries = [await timer.prefill(longer) for _ in range(_REPEATS)]
    chunks = [
        (at, min(chunk, longer.prompt_tokens - at))
        for at in range(tries[0][1].cached_tokens, longer.prompt_tokens, chunk)
    ]
    extra_s = statistics.median(s for s, _ in tries) - sum(curve.at(size) for _, size in chunks)
    pairs = max(sum(at * size for at, size in chunks), 1)
    return (
        StepCurve(curve.steps_s, max(extra_s, 0) / pairs),
        decode_curve,
        _linear_time(intake_s, whole.first_token_s - step_s, long),
        _linear_time(handoff_s - steps.at(1), _first_gap_s(whole) - steps.at(1), long),
    )


class _Timer:
    def __init__(self, probe: Probe, longest_tokens: int) -> None:
        self._probe, self._longest_tokens = probe, longest_tokens
        self._indices = itertools.count()
        self._totals: list[float] = []

    async def decode_s(self, rows: int, context_tokens: int) -> float:
        """Times a step as a client sees it, which includes the worker's loop around it."""
        request = Request(0, context_tokens, self._longest_tokens - context_tokens)
        streams, client = [Stream() for _ in range(rows)], self._probe.client
        tasks = [
            asyncio.create_task(client.complete(self._probe.body(request, index), stream))
            for stream, index in zip(streams, self._indices, strict=False)
        ]

        async def until(tokens: int) -> None:
            while any(len(s.times_s) < tokens and not t.done() for s, t in pairs):
                await asyncio.sleep(0.02)
            for task in filter(asyncio.Task.done, tasks):
                task.result()

        pairs = list(zip(streams, tasks, strict=True))
        try:
            async with self._probe.timeout():
                await until(2 + _TIMED_STEPS)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        last = max(streams, key=lambda stream: stream.times_s[1])
        return max(statistics.median(gaps(last.times_s[1 : 2 + _TIMED_STEPS])), 1e-6)

    async def prefill(self, request: Request) -> tuple[float, Reply]:
        """Returns the time spent in steps, by the worker's own clock, and the reply."""
        names = "prefill_tokens_total", "step_seconds_total"
        if not self._totals:
            settled = await self._probe.settled("prefill", *names)
            self._totals = [sum(each.values()) for each in settled]
        tokens, before_s = self._totals
        reply = await self._probe.ask(self._probe.body(request, next(self._indices)))
        tokens += request.prompt_tokens - reply.cached_tokens
        self._totals = await self._probe.totals("prefill", *names, at_least=tokens)
        return self._totals[1] - before_s, reply


def _sizes_up_to(top: int, factor: int) -> Iterator[int]:
    yield from itertools.takewhile(top.__gt__, (factor**power for power in itertools.count()))
    yield top


def _first_gap_s(reply: Reply) -> float:
    return reply.times_s[-1] - reply.times_s[0]


def _linear_time(short_s: float, long_s: float, tokens: int) -> LinearTime:
    fixed_s = max(short_s, 0)
    return LinearTime(fixed_s, max(long_s - fixed_s, 0) / tokens)
