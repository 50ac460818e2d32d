"""A one-row decode step against transformers' eager step and the memory's limit, on one core.

It also times a batch at two lengths of context, which shows how fast attention reads the KV cache.

Usage: python -m benchmarks.decode_step [MODEL]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from decode.graphs import GraphRunner
from engine.backends.cpu.memory import HugePageArena
from engine.backends.cpu.native import choose_instruction_set
from engine.config import EngineSettings
from engine.models.hf_config import describe_model
from engine.models.hub import fetch_weights, find_model
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput

PROMPT = list(range(100, 356))
ROUNDS, STEPS = 5, 12
ROWS, CONTEXTS = 16, (16, 2032)


def our_step(name: str) -> tuple[Callable[[], object], int]:
    folder = find_model(name, None)
    fetch_weights(name, folder)
    spec = describe_model(folder, "bfloat16")
    settings = EngineSettings(spec, "cpu", Capacity(32, 16, 1), 512, len(PROMPT))
    graphs = GraphRunner(ModelRunner(settings), [1], Counters())
    tokens, blocks = list(PROMPT), tuple(range(1, 33))

    def step(start: int = -1) -> None:
        start %= len(tokens)
        row = Row(AttemptId(""), start, tokens[start:], blocks, start == 0, SamplingParams(1), 0, 1)
        tokens.extend(graphs.start(SchedulerOutput.of([row], 16))().token_ids)

    step(0)
    return step, spec.weight_bytes


def attention_bytes_per_s(name: str) -> float:
    spec, blocks = describe_model(find_model(name, None), "bfloat16"), CONTEXTS[1] // 16 + 1
    runner = ModelRunner(EngineSettings(spec, "cpu", Capacity(ROWS * blocks, 16, ROWS), 2048, ROWS))
    runner.cache.fill(0.1)
    graphs = GraphRunner(runner, [ROWS], Counters())

    def step_s(context: int) -> float:
        tables = {row: range(1 + row * blocks, 1 + (row + 1) * blocks) for row in range(ROWS)}
        rows = [
            Row(AttemptId(""), context, [0], table, False, SamplingParams(1), 0, 1 + row)
            for row, table in tables.items()
        ]
        output, started = SchedulerOutput.of(rows, 16), time.perf_counter()
        graphs.start(output)()
        return time.perf_counter() - started

    added_s = statistics.median(step_s(CONTEXTS[1]) - step_s(CONTEXTS[0]) for _ in range(3 * STEPS))
    return ROWS * (CONTEXTS[1] - CONTEXTS[0]) * spec.kv_token_bytes / added_s


def transformers_step(name: str) -> Callable[[], object]:
    model = AutoModelForCausalLM.from_pretrained(find_model(name, None), dtype=torch.bfloat16)
    output = model(torch.tensor([PROMPT]))

    def step() -> None:
        nonlocal output
        token = output.logits[:, -1:].argmax(-1)
        output = model(token, past_key_values=output.past_key_values)

    return step


def memory_reads(size_bytes: int) -> dict[str, Callable[[], object]]:
    """Returns ways to read that many bytes from huge pages. The best differs between CPUs."""
    memory = HugePageArena().zeros((size_bytes // 4 // 8192, 8192), torch.float32).fill_(1)
    halves, vector = memory.view(2, -1), torch.ones(8192)
    return {
        "reading the weights' bytes: one stream (torch.sum)": memory.sum,
        "reading the weights' bytes: two streams (torch.dot)": lambda: halves[0] @ halves[1],
        "reading the weights' bytes: several streams (torch.mv)": lambda: memory @ vector,
    }


def median_times_ms(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    times_ms: dict[str, list[float]] = {label: [] for label in steps}
    for _ in range(ROUNDS):  # They take turns, so that a noisy neighbour hits all alike.
        for label, step in steps.items():
            for _ in range(STEPS):
                started = time.perf_counter()
                step()
                times_ms[label].append(1000 * (time.perf_counter() - started))
    return {label: statistics.median(times) for label, times in times_ms.items()}


@torch.inference_mode()
def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    ours, weight_bytes = our_step(name)
    steps: dict[str, Callable[[], object]] = {
        f"kvbaton ({choose_instruction_set()})": ours,
        "transformers": transformers_step(name),
        **memory_reads(weight_bytes),
    }
    medians = median_times_ms(steps)
    for label, median in medians.items():
        print(f"{median:7.1f} ms  {median / next(iter(medians.values())):5.2f}x  {label}")
    least_s = min(median for label, median in medians.items() if "reading" in label) / 1000
    attention, memory = attention_bytes_per_s(name) / 1e9, weight_bytes / least_s / 1e9
    print(f"attention reads {attention:.1f} GB/s, and the memory's limit is {memory:.1f} GB/s")


if __name__ == "__main__":
    main()
