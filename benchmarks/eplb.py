"""How evenly EPLB spreads skewed routing over a replica's ranks, which are threads here.

The weights are dummies, and tokens follow Zipf's law, so the real router prefers some experts.
Every step has new tokens, so a window's figure is for traffic that its placement was not made from.

Usage: python -m benchmarks.eplb
"""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

from engine.config import EngineSettings, EplbConfig, Replica, Shard
from engine.models.divided_experts import divide_experts
from engine.models.spec import MlpSpec, MoeSpec, Routing
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck.shapes import dummy_model, layer, qwen_attention

RANKS, EXPERTS, CHOSEN, LAYERS, VOCAB = 8, 64, 4, 4, 1024
ROWS, WINDOW_STEPS, WINDOWS = 32, 50, 4
ZIPF_EXPONENT = 1.2


def serve(group: int, redundant: int, rendezvous_file: str) -> list[Counters]:
    """Runs one rank, and returns its counters at the end of each window."""
    torch.set_num_threads(1)
    moe = MoeSpec("mlp", EXPERTS, CHOSEN, MlpSpec("experts", 64), Routing(normalises=True))
    whole = dummy_model("qwen3_moe", VOCAB, 128, [layer(qwen_attention(2, 1, 64), moe)] * LAYERS)
    eplb = EplbConfig(WINDOW_STEPS, WINDOW_STEPS, redundant)
    settings = EngineSettings(
        divide_experts(whole, RANKS, redundant),
        "cpu",
        Capacity(ROWS, 16, ROWS),
        max_model_len=16,
        max_num_batched_tokens=ROWS,
        shard=Shard(rendezvous_file=rendezvous_file),
        replica=Replica(group, RANKS, divides_experts=True, eplb=eplb),
    )
    runner, chance, readings = ModelRunner(settings), random.Random(group), []
    assert runner.loaded.experts is not None
    frequencies = [place**-ZIPF_EXPONENT for place in range(1, VOCAB + 1)]
    for step in range(WINDOWS * WINDOW_STEPS + 2):
        rows = [
            Row(AttemptId(""), 0, [token], (at,), False, SamplingParams(1), 0, request_row=at)
            for at, token in enumerate(chance.choices(range(VOCAB), frequencies, k=ROWS), 1)
        ]
        runner.start(SchedulerOutput.of(rows, 16))()
        if step > WINDOW_STEPS and step % WINDOW_STEPS == 1:  # The counts are read a step later.
            readings.append(Counters())
            runner.loaded.experts.report(readings[-1])
    return readings


def main() -> None:
    print(f"redundant  the busiest rank's tokens over the mean, by window of {WINDOW_STEPS} steps")
    for redundant in (0, 8, 16):
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(RANKS) as pool:
            file = f"{scratch}/rendezvous"
            ranks = [pool.submit(serve, group, redundant, file) for group in range(RANKS)]
            readings = ranks[0].result()
        figures = "  ".join(f"{each.expert_load_imbalance:.2f}" for each in readings)
        print(f"{redundant:9}  {figures}  (rebalances: {readings[-1].expert_rebalances})")


if __name__ == "__main__":
    main()
