"""Whether a step's time follows the chosen experts or all of them, on one core with dummy weights.

Usage: python benchmarks/experts.py
"""

import functools
import os
import statistics
import time
from collections.abc import Callable

import torch

from decode.graphs import GraphRunner
from engine.config import EngineSettings
from engine.models.spec import ArchitectureFlags, ExpertSpec, ModelSpec, RopeSpec, Routing
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput

LAYERS, ROUNDS, STEPS = 4, 5, 12
SHAPES = ((16, 8), (64, 8), (128, 8), (128, 2), (128, 4), (128, 16))  # Experts, and chosen ones.


def model(count: int, chosen: int) -> ModelSpec:
    """Layers of half the width of Qwen3-30B-A3B's."""
    return ModelSpec(
        *("qwen3_moe", "", None, "bfloat16"),
        vocab_size=4096,
        hidden_size=1024,
        intermediate_size=0,
        layers=LAYERS,
        heads=8,
        kv_heads=2,
        head_size=128,
        norm_epsilon=1e-6,
        max_positions=64,
        tied_embeddings=True,
        rope=RopeSpec(1e6),
        traits=ArchitectureFlags(qk_norm=True),
        experts=ExpertSpec(tuple(range(LAYERS)), count, chosen, 768, Routing(normalises=True)),
    )


def one_row_step(spec: ModelSpec) -> Callable[[int], object]:
    settings = EngineSettings(spec, "cpu", Capacity(4, 16, 1), 64, 16)
    graphs = GraphRunner(ModelRunner(settings), [1], Counters())
    row = functools.partial(Row, AttemptId(""), 0, blocks=(1,), is_prefill=False, samples=0)
    return lambda token: graphs.start(SchedulerOutput((row([token], params=SamplingParams(1)),)))()


def main() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    steps = {shape: one_row_step(model(*shape)) for shape in SHAPES}
    times_ms: dict[tuple[int, int], list[float]] = {shape: [] for shape in SHAPES}
    for turn in range(ROUNDS):  # In turns, so that a noisy neighbour hits all alike.
        for shape, step in steps.items():
            for token in range(turn * STEPS, (turn + 1) * STEPS):  # Each chooses other experts.
                started = time.perf_counter()
                step(token)
                times_ms[shape].append(1000 * (time.perf_counter() - started))
    print("experts  chosen  weights MB  read MB  step ms")
    for (count, chosen), times in times_ms.items():
        held, read = (model(n, chosen).weight_bytes / 1e6 for n in (count, chosen))
        print(f"{count:7} {chosen:7} {held:11.0f} {read:8.0f} {statistics.median(times):8.1f}")


if __name__ == "__main__":
    main()
