"""Times one real-sized mixer on a prompt's chunk, with its prefill option and without.

It runs on one core with dummy bfloat16 weights, and takes the least CPU time of a few rounds. The
mixer's projections are included, and the layer's MLP is not.

Usage: python -m benchmarks.prefill_options [BACKEND]
"""

import sys
import time
from collections.abc import Callable

import torch
from msgspec.structs import replace

from engine.config import EngineSettings
from engine.models.prefill_options import with_prefill_options
from engine.models.spec import MlaSpec, ModelSpec
from engine.protocol.messages import AttemptId, Capacity, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.shapes import BLOCK_SIZE, DEEPSEEK_V3, MAMBA2, QWEN3_NEXT

ROUNDS, CONTEXT = 3, 6144
# A step is a count of cached tokens, and one of new tokens. A scan does not depend on the first.
SCANNED = ((0, 128), (0, 2048))
ATTENDED = (*SCANNED, (4096, 128), (4096, 512), (4096, 2048))


def mixer_step(spec: ModelSpec, backend: str) -> Callable[[int, int], float]:
    """Returns what runs a step of the model's first mixer, and gives its CPU time."""
    alone = replace(spec, layers=(replace(spec.layers[0], mlp_norm=None, mlp=None),))
    blocks = tuple(range(1, CONTEXT // BLOCK_SIZE + 1))
    capacity = Capacity(len(blocks), BLOCK_SIZE, 1)
    runner = ModelRunner(EngineSettings(alone, backend, capacity, CONTEXT, 2048))
    runner.cache.fill(0.5)

    def step(cached: int, new: int) -> float:
        row = Row(AttemptId(""), cached, [*range(new)], blocks, True, SamplingParams(1), 0, 1)
        batch = runner.inputs.batch(runner.fill(SchedulerOutput.of([row], BLOCK_SIZE)))
        started = time.process_time()
        # A step that scores its prompt takes every token through the output projection.
        runner.model.forward(batch, runner.cache.layers, lambda layer: None, lambda states: None)
        return time.process_time() - started

    return step


def main() -> None:
    backend = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    torch.set_num_threads(1)
    print("model        cached   new  default ms  option ms  speed-up")
    for spec in (QWEN3_NEXT, MAMBA2, DEEPSEEK_V3):
        is_latent = isinstance(spec.layers[0].mixer, MlaSpec)
        changed = with_prefill_options(spec, not is_latent, is_latent)
        steps = [mixer_step(each, backend) for each in (spec, changed)]
        for cached, new in ATTENDED if is_latent else SCANNED:
            rounds = [[step(cached, new) for step in steps] for _ in range(ROUNDS)]
            default, option = (1000 * min(times) for times in zip(*rounds, strict=True))
            figures = f"{default:11.1f} {option:10.1f} {default / option:9.2f}"
            print(f"{spec.architecture:12} {cached:6} {new:5} {figures}")


if __name__ == "__main__":
    main()
