"""What each sampling feature adds to a decode step on one core, with every row using it.

Usage: python -m benchmarks.logits_processors [MODEL]
"""

import os
import statistics
import sys
import time
from typing import Any

import torch

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.config import EngineSettings, TokenizerSource
from engine.models.hf_config import describe_model, generation_defaults
from engine.models.hub import fetch_weights, find_model
from engine.protocol.messages import AttemptId, Capacity, Counters, ResumeRecord, SamplingParams
from engine.runner.model_runner import ModelRunner, PendingResult
from engine.sampling.grammar import Grammars
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.scheduler import Scheduler
from router.structured.lark import Lark

PROMPT = tuple(range(100, 356))
ROUNDS, STEPS = 5, 12


def features() -> dict[str, dict[str, Any]]:
    lark, text = Lark({}), {"type": "string", "maxLength": 20}
    item = {"properties": {"name": text, "age": {"type": "integer"}}, "required": ["name", "age"]}
    schema = {"type": "array", "items": {"type": "object", **item}, "minItems": 20}
    return {
        "none": {},
        "logit_bias": {"logit_bias": ((500, 1.0),)},
        "three penalties": {
            "repetition_penalty": 1.1,
            "frequency_penalty": 1,
            "presence_penalty": 1,
        },
        "min_p": {"min_p": 0.05},
        "5 top_logprobs": {"logprobs": 5},
        "a JSON schema": {"grammar": lark.finish(lark.json(schema))},
    }


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    fetch_weights(name, folder := find_model(name, None))
    spec, ends = describe_model(folder), generation_defaults(folder, {}).eos_token_ids
    grammars = Grammars(
        TokenizerSource((folder / "tokenizer.json").read_bytes(), spec.vocab_size, ends)
    )
    settings, counters = EngineSettings(spec, "cpu", Capacity(256, 16, 16), 512, 256), Counters()
    graphs = GraphRunner(runner := ModelRunner(settings), [1, 16], counters)
    scheduler = Scheduler(settings, BlockPool(256), counters, DecodePolicy(settings))

    finish, spent_ms = runner.finish, []

    def timed_finish(*arguments: Any) -> PendingResult:
        started = time.perf_counter()
        sampled = finish(*arguments)
        spent_ms.append(1000 * (time.perf_counter() - started))
        return sampled

    runner.finish = timed_finish  # type: ignore[assignment]

    def steps_ms(rows: int, fields: dict[str, Any]) -> list[tuple[float, float]]:
        record = ResumeRecord(PROMPT, SamplingParams(1 + STEPS, temperature=0.8, **fields))
        for row in range(rows):
            sequence = scheduler.add(AttemptId("", 0, row), record, remote_kv=False)
            if "grammar" in fields:
                sequence.use_grammar(grammars.matcher(fields["grammar"]))
        scheduler.admit()
        times_ms, started = [], time.perf_counter()
        while plan := scheduler.schedule():
            scheduler.record(graphs.start(plan)())
            times_ms.append(1000 * (time.perf_counter() - started))
            started = time.perf_counter()
        scheduler.drain()
        return list(zip(times_ms[-STEPS:], spent_ms[-STEPS:], strict=True))

    for rows in (1, 16):
        times_ms: dict[str, list[tuple[float, float]]] = {label: [] for label in features()}
        for _ in range(ROUNDS):  # They take turns, so that a noisy neighbour hits all alike.
            for label, fields in features().items():
                times_ms[label] += steps_ms(rows, fields)
        for label, times in times_ms.items():
            step, after = map(statistics.median, zip(*times, strict=True))
            print(f"{rows:3} rows: {step:5.1f} ms a step, {after:5.2f} after the graph: {label}")


if __name__ == "__main__":
    main()
