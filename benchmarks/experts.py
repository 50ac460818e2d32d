"""Whether a step's time follows the chosen experts or all of them, on one core with dummy weights.

Usage: python -m benchmarks.experts
"""

import os
import statistics
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from decode.graphs import GraphRunner
from engine.config import EngineSettings
from engine.models.spec import MlpSpec, ModelSpec, MoeSpec, Routing
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.shapes import dummy_model, layer, qwen_attention

LAYERS, ROUNDS, STEPS = 4, 5, 12
SHAPES = ((16, 8), (64, 8), (128, 8), (128, 2), (128, 4), (128, 16))  # Experts, and chosen ones.


def model(count: int, chosen: int) -> ModelSpec:
    """The layers have half the width of Qwen3-30B-A3B's."""
    moe = MoeSpec("mlp", count, chosen, MlpSpec("experts", 768), Routing(normalises=True))
    layers = [layer(qwen_attention(8, 2, 128), moe)] * LAYERS
    return replace(dummy_model("qwen3_moe", 4096, 1024, layers), tied_embeddings=True)


def one_row_step(spec: ModelSpec) -> Callable[[int], object]:
    settings = EngineSettings(spec, "cpu", Capacity(4, 16, 1), 64, 16)
    graphs = GraphRunner(ModelRunner(settings), [1], Counters())

    def step(token: int) -> object:
        row = Row(AttemptId(""), 0, [token], (1,), False, SamplingParams(1), 0, request_row=1)
        return graphs.start(SchedulerOutput.of([row], 16))()

    return step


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
