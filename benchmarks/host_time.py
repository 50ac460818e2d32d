"""The host's time for a decode step: to schedule it, send its inputs and record its result.

The graph's replay is left out, since on a GPU that is the device's time. The figure is this
thread's CPU time, as the median over rounds of 32 steps. Usage: python -m benchmarks.host_time
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.config import EngineSettings
from engine.protocol.messages import (
    AttemptId,
    Capacity,
    Counters,
    ResumeRecord,
    SamplingParams,
    Token,
)
from engine.runner.model_runner import ModelRunner
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.scheduler import Scheduler
from gpucheck.shapes import dense_model

ROUNDS, STEPS, BLOCK_SIZE, VOCAB_SIZE = 25, 32, 16, 49_152
ROWS, CONTEXTS = (64, 256), (1024, 4096, 32_768)
PENALTIES = {"repetition_penalty": 1.05, "frequency_penalty": 0.5, "presence_penalty": 1.5}


def make_step(rows: int, context: int, penalties: dict[str, Any]) -> Callable[[], None]:
    """Returns one step of a worker whose requests have all had their KV cache handed over."""
    longest = context + (2 + ROUNDS) * STEPS
    capacity = Capacity(rows * -(-longest // BLOCK_SIZE), BLOCK_SIZE, rows)
    model = dense_model(1, VOCAB_SIZE, 1, 1, 32, "bfloat16")
    settings, counters = EngineSettings(model, "cpu", capacity, longest, rows), Counters()
    runner = ModelRunner(settings)
    graphs = GraphRunner(runner, [rows], counters)
    runner.runtime.replay = lambda graph, live_tokens: None  # type: ignore[method-assign]
    scheduler = Scheduler(settings, BlockPool(capacity.blocks), counters, DecodePolicy(settings))
    params = SamplingParams(longest, temperature=0.7, **penalties)
    for row in range(rows):
        # The lengths differ, so that some rows get a new block in each step.
        prompt = random.choices(range(VOCAB_SIZE), k=context - row % BLOCK_SIZE)
        key = AttemptId(str(row))
        scheduler.add(key, ResumeRecord(tuple(prompt), params), remote_kv=True)
        scheduler.admit()
        scheduler.start_decoding(key, Token(key, 0, 0))

    def step() -> None:
        scheduler.admit()
        output = scheduler.schedule()
        assert output and len(output.rows) == rows
        scheduler.record(graphs.start(output)())
        scheduler.drain()

    step()  # The first step sends the whole block tables and counts.
    return step


def main() -> None:
    torch.set_num_threads(1)
    for rows in ROWS:
        cases = list(itertools.product(CONTEXTS, (False, True)))
        steps = [make_step(rows, context, PENALTIES if has else {}) for context, has in cases]
        times_ms: list[list[float]] = [[] for _ in cases]
        for _ in range(ROUNDS):  # The cases take turns, so that a noisy neighbour hits all alike.
            for step, times in zip(steps, times_ms, strict=True):
                started = time.thread_time()
                for _ in range(STEPS):
                    step()
                times.append(1000 * (time.thread_time() - started) / STEPS)
        medians = [statistics.median(times) for times in times_ms]
        for (context, has_penalties), median in zip(cases, medians, strict=True):
            label = f"{rows:3} rows x {context:5} tokens, {'with' if has_penalties else 'no':4}"
            print(f"{label} penalties: {median:6.2f} ms  {median / min(medians):5.2f}x")


if __name__ == "__main__":
    main()
