"""Times the handoff alone, between two workers whose steps compute nothing.

Run as a module, it is one of those workers.
"""

import random
import statistics
import time
from dataclasses import asdict, dataclass
from typing import Any

import psutil
from msgspec.structs import replace

from decode.__main__ import start_rank as start_decode
from engine.config import EngineSettings, WorkerSettings
from engine.models.spec import AttentionSpec, ModelSpec
from engine.protocol.messages import Capacity
from engine.runner.model_runner import LoadedModel, PendingResult
from engine.runner.recorded_steps import OnLayerCached
from engine.scheduling.output import SchedulerOutput, StepResult
from engine.worker.worker import Worker, run_as_process
from gpucheck.shapes import BLOCK_SIZE, Shapes, dummy_model, layer
from gpucheck.workers import WorkerPair, worker_pair
from prefill.__main__ import start_rank as start_prefill

_TARGET_GB_PER_S = 50


@dataclass(frozen=True)
class HandoffTime:
    size_bytes: int
    elapsed_s: float  # This is the median, from sending the request to its second token.
    # These are means, over all of a worker's threads.
    prefill_cpu_s: float
    decode_cpu_s: float

    @property
    def gb_per_s(self) -> float:
        return self.size_bytes / self.elapsed_s / 1e9


def cache_only(model: ModelSpec, backend: str, tokens: int) -> EngineSettings:
    """Returns workers for one prompt, with the model's KV cache and next to no weights."""
    mixer = model.layers[0].mixer
    assert isinstance(mixer, AttentionSpec)
    layers = [layer(replace(mixer, heads=mixer.kv_heads), None)] * model.num_layers
    longest = tokens + BLOCK_SIZE
    return EngineSettings(
        dummy_model("qwen3", 64, 64, layers),
        backend,
        Capacity(-(-longest // BLOCK_SIZE), BLOCK_SIZE, 1),
        max_model_len=longest,
        max_num_batched_tokens=tokens,
        enable_prefix_caching=False,
    )


def time_handoffs(pair: WorkerPair, engine: EngineSettings, repeats: int) -> HandoffTime:
    tokens = engine.max_num_batched_tokens
    prompt = tuple(random.choices(range(engine.model.vocab_size), k=tokens))
    processes = [psutil.Process(worker.process.pid) for worker in (pair.prefill, pair.decode)]

    def hand_off() -> float:
        started = time.perf_counter()
        pair.generate(random.randbytes(8).hex(), [prompt], 2)
        return time.perf_counter() - started

    hand_off()  # This one connects the workers.
    before = [sum(process.cpu_times()[:2]) for process in processes]
    elapsed_s = statistics.median(hand_off() for _ in range(repeats))
    after = [sum(process.cpu_times()[:2]) for process in processes]
    cpu_s = ((end - start) / repeats for start, end in zip(before, after, strict=True))
    return HandoffTime(tokens * engine.model.kv_token_bytes, elapsed_s, *cpu_s)


def time_handoff(shapes: Shapes) -> dict[str, Any]:
    engine, times = cache_only(shapes.model, "triton", shapes.prompt_tokens), {}
    for transport in ("ipc", "zmq"):
        with worker_pair(engine, transport, __name__) as pair:
            times[transport] = time_handoffs(pair, engine, shapes.repeats)
    speed = times["ipc"].gb_per_s
    target = {
        "figure": "a handoff over IPC in GB/s",
        "measured": speed,
        "target": f"at least {_TARGET_GB_PER_S}",
        "met": speed >= _TARGET_GB_PER_S,
    }
    return {name: asdict(each) for name, each in times.items()} | {"targets": [target]}


def start_idle_rank(settings: WorkerSettings, loaded: LoadedModel | None = None) -> Worker:
    worker = (start_prefill if settings.role == "prefill" else start_decode)(settings, loaded)
    if settings.role == "prefill":
        worker.rank.runner.cache.fill(1)  # Untouched pages would all be the same page of zeros.

    def start_step(output: SchedulerOutput, layer_cached: OnLayerCached) -> PendingResult:
        for number in range(settings.engine.model.num_layers):
            layer_cached(number)
        return lambda: StepResult([0] * sum(row.sample_count for row in output.rows))

    worker.rank.start_step = start_step
    return worker


if __name__ == "__main__":
    run_as_process(start_idle_rank)
