"""Each `quantization` beside bfloat16, on one core: steps, a prefill, and the KL from float32.

Usage: python -m benchmarks.quantization [MODEL [QUANTISED CHECKPOINT OF IT]...]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.decode_step import PROMPT, memory_reads
from decode.graphs import GraphRunner
from engine.backends.cpu.native import choose_instruction_set
from engine.config import EngineSettings
from engine.models.hf_config import describe_model
from engine.models.hub import fetch_weights, find_model
from engine.models.spec import ModelSpec
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput

TEXT = Path(__file__).with_name("english.txt")
RUNS, ROWS = 3, 16
_BLOCKS_EACH = len(PROMPT) // 16 + 1


class _Subject:
    def __init__(self, spec: ModelSpec) -> None:
        capacity = Capacity(ROWS * _BLOCKS_EACH, 16, ROWS)
        self._runner = ModelRunner(EngineSettings(spec, "cpu", capacity, 1024, 1024))
        self._runner.cache.fill(0.1)
        self._graphs = GraphRunner(self._runner, [1, ROWS], Counters())
        self.weight_bytes = spec.weight_bytes

    def step(self, rows: int, start: int, token_ids: list[int]) -> Callable[[], object]:
        """Returns a step in which each row has these tokens, from the position `start` on."""
        plan = self._plan(rows, start, token_ids, _BLOCKS_EACH)
        return lambda: self._graphs.start(plan)()

    def logprobs(self, token_ids: list[int]) -> Tensor:
        runner, states = self._runner, []
        batch = runner.inputs.batch(runner.fill(self._plan(1, 0, token_ids, 64)))
        runner.model.forward(
            batch, runner.cache.layers, lambda _: None, lambda x: states.append(x.clone())
        )
        return torch.cat([runner.model.head(x).log_softmax(1) for x in states[0].split(ROWS)])

    @staticmethod
    def _plan(rows: int, start: int, token_ids: list[int], blocks: int) -> SchedulerOutput:
        tables = (tuple(range(1 + row * blocks, 1 + (row + 1) * blocks)) for row in range(rows))
        params = SamplingParams(1)
        each = [Row(AttemptId(""), start, token_ids, t, start == 0, params, 0, 1) for t in tables]
        return SchedulerOutput.of(each, 16)


def _folder(name: str) -> Path:
    folder = find_model(name, None)
    fetch_weights(name, folder)
    return folder


def _time_ms(call: Callable[[], object], repeats: int) -> float:
    times_ms = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times_ms.append(1000 * (time.perf_counter() - started))
    return statistics.median(times_ms)


def _run(subject: _Subject) -> tuple[float, ...]:
    return (
        _time_ms(subject.step(1, len(PROMPT), PROMPT[:1]), 25),
        min(_time_ms(read, 7) for read in memory_reads(subject.weight_bytes).values()),
        _time_ms(subject.step(ROWS, len(PROMPT), PROMPT[:1]), 5),
        _time_ms(subject.step(1, 0, PROMPT), 1),
    )


@torch.inference_mode()
def main() -> None:
    name, *others = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"]
    folder = _folder(name)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(TEXT.read_text(encoding="utf-8"))
    exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = exact(torch.tensor([token_ids])).logits[0].log_softmax(1)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    specs = {
        "bfloat16": describe_model(folder, "bfloat16"),
        **{f: describe_model(folder, "bfloat16", quantization=f) for f in ("int8", "int4", "fp8")},
        "fp8 KV": describe_model(folder, "bfloat16", has_fp8_cache=True),
        **{Path(other).name: describe_model(_folder(other), "bfloat16") for other in others},
    }
    subjects = {label: _Subject(spec) for label, spec in specs.items()}
    # They take turns, so that a noisy neighbour hits all alike.
    runs = [{label: _run(subject) for label, subject in subjects.items()} for _ in range(RUNS)]
    print(f"{choose_instruction_set()} kernels, {len(token_ids)} tokens of English, times in ms")
    print(f"{'':12}     MiB  1 row  reading  {ROWS} rows  prefill  mean KL")
    for label, subject in subjects.items():
        one, reading, many, prefill = map(
            statistics.median, zip(*(r[label] for r in runs), strict=True)
        )
        distance = (expected.exp() * (expected - subject.logprobs(token_ids))).sum(1).mean()
        figures = f"{one:7.1f}{reading:9.1f}{many:9.1f}{prefill:9.0f}{distance:9.4f}"
        print(f"{label:12}{subject.weight_bytes / 2**20:8.0f}{figures}")


if __name__ == "__main__":
    main()
