"""The step of eight LoRA adapters and the base in one batch, against the base's step, on the CPU.

peft writes the adapters, at rank 16: for its default modules, and for every linear layer. A
prompt's chunk is timed too, and so are steps without an adapter on a worker that has slots.

Usage: python -m benchmarks.lora [MODEL] [--dtype DTYPE] [--threads N] [--rows N] [--context N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import peft
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from benchmarks.decode_step import median_times_ms
from decode.graphs import GraphRunner
from engine.config import EngineSettings
from engine.lora.files import find_adapter, read_adapter
from engine.models.hf_config import describe_model
from engine.models.hub import fetch_weights, find_model
from engine.models.spec import LoraSpec, ModelSpec
from engine.protocol.messages import AttemptId, Capacity, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import NO_ADAPTER, Row, SchedulerOutput

ADAPTERS, RANK, CHUNK, BLOCK_SIZE = 8, 16, 128, 16
TARGETS = {"peft's default modules": None, "every linear layer": "all-linear"}


class Worker:
    def __init__(self, spec: ModelSpec, options: argparse.Namespace) -> None:
        self._context, rows = options.context, options.rows
        blocks = max(self._context, CHUNK) // BLOCK_SIZE + 1
        capacity, length = Capacity(rows * blocks, BLOCK_SIZE, rows), blocks * BLOCK_SIZE
        runner = ModelRunner(EngineSettings(spec, "cpu", capacity, length, CHUNK, options.threads))
        runner.cache.fill(0.1)
        self._slots, self._graphs = runner.loaded.lora, GraphRunner(runner, [rows], Counters())
        self._tables = [range(1 + row * blocks, 1 + (row + 1) * blocks) for row in range(rows)]

    def load(self, slots: range, folder: Path) -> float:
        """Each slot gets a copy, so that a step reads all of them. Returns the time for one."""
        assert self._slots
        adapter, started = find_adapter("", str(folder), self._slots.targets), time.perf_counter()
        for slot in slots:
            self._slots.write(slot, self._slots.shard(read_adapter(adapter, self._slots.targets)))
        return (time.perf_counter() - started) / len(slots)

    def steps(self, slots: range = range(0)) -> dict[str, Callable[[], object]]:
        """Rows take these slots in turn, and then the base."""
        turn = [*slots, NO_ADAPTER]

        def step(start: int, tokens: int, count: int) -> Callable[[], object]:
            rows = [
                Row(AttemptId(""), start, [9] * tokens, table, not start, SamplingParams(1), 0, row)
                for row, table in enumerate(self._tables[:count], 1)
            ]
            own = [turn[row % len(turn)] for row in range(count)]
            output = SchedulerOutput.of(rows, BLOCK_SIZE).with_input(adapter_slots=own)
            return lambda: self._graphs.start(output)()

        return {"decode": step(self._context, 1, len(self._tables)), "prompt": step(0, CHUNK, 1)}


def write_adapter(base: Path, folder: Path, targets: str | None) -> None:
    config = peft.LoraConfig(r=RANK, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(str(folder), save_embedding_layers=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=ADAPTERS + 1)
    parser.add_argument("--context", type=int, default=256)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    fetch_weights(options.model, base := find_model(options.model, None))
    spec = describe_model(base, options.dtype)
    adapted = Worker(replace(spec, lora=LoraSpec(ADAPTERS * len(TARGETS), RANK)), options)
    steps = {"no slots": Worker(spec, options).steps(), "slots, but no adapter": adapted.steps()}
    for index, (label, targets) in enumerate(TARGETS.items()):
        slots = range(index * ADAPTERS, (index + 1) * ADAPTERS)
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(base, Path(folder), targets)
            print(f"{1000 * adapted.load(slots, Path(folder)):7.1f} ms to load one for {label}")
        steps[f"adapters for {label}"] = adapted.steps(slots)
    for kind, size in (("decode", f"{options.rows} rows"), ("prompt", f"{CHUNK} tokens")):
        print(f"A {kind} step of {size}:")
        medians = median_times_ms({label: each[kind] for label, each in steps.items()})
        for label, median in medians.items():
            print(f"{median:7.1f} ms  {median / medians['no slots']:5.2f}x  {label}")


if __name__ == "__main__":
    main()
