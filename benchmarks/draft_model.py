"""A decode worker's speed with a draft model and without: for one chat, and for a full batch.

Two engines share the weights and take turns, so that a noisy neighbour hits both alike. Only steps
of decode rows are timed, with their scheduling. The answers must be equal.

Usage: python -m benchmarks.draft_model [--help]
"""

import argparse
import os
import time
from pathlib import Path

import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.config import EngineSettings
from engine.models.drafters.describe import describe_draft_model
from engine.models.hf_config import describe_model
from engine.models.hub import fetch_weights, find_model
from engine.models.spec import DrafterSpec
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

QUESTIONS = (
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Give me some tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
)
FULL_BATCH, FULL_BATCH_TOKENS = 64, 16  # The first is a CPU decode worker's default max_num_seqs.
CAPTURE_SIZES = (1, 2, 4, *range(8, FULL_BATCH + 1, 8))


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        self.counters, runner = Counters(), ModelRunner(settings)
        runner.cache.fill(0)
        self._graphs = GraphRunner(runner, settings.capture_sizes, self.counters)
        self.policy, pool = DecodePolicy(settings), BlockPool(settings.capacity.blocks)
        self.scheduler = Scheduler(settings, pool, self.counters, self.policy)
        self.answers: dict[AttemptId, list[int]] = {}
        self.reset()

    def reset(self) -> None:
        self.tokens, self.wall_s, self.cpu_s, self.draft_s = 0, 0.0, 0.0, 0.0
        self.counters.spec_draft_tokens = self.counters.spec_accepted_tokens = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    @property
    def written(self) -> int:
        return sum(map(len, self.answers.values()))

    def step(self, least_rows: int) -> None:
        began_at, cpu_began_at = time.perf_counter(), time.process_time()
        self.scheduler.admit()
        output = self.scheduler.schedule()
        assert output
        result = self._graphs.start(output)()
        self.scheduler.on_step_timed(output, time.perf_counter() - began_at, result.draft_s)
        self.scheduler.record(result)
        tokens = [token for token in self.scheduler.drain() if isinstance(token, Token)]
        if output.decode_only and len(output.rows) >= least_rows:
            self.tokens += len(tokens)
            self.wall_s += time.perf_counter() - began_at
            self.cpu_s += time.process_time() - cpu_began_at
            self.draft_s += result.draft_s
        for token in tokens:
            self.answers.setdefault(token.key, []).append(token.token_id)


def compare(label: str, plain: Engine, drafting: Engine, records: list[list[ResumeRecord]]) -> None:
    """The requests of each list run together."""
    for engine in (plain, drafting):
        engine.reset()
    for number, together in enumerate(records):
        for engine in (plain, drafting):
            for index, record in enumerate(together):
                engine.scheduler.add(AttemptId(f"{label} {number} {index}"), record, False)
        while busy := [engine for engine in (plain, drafting) if engine.is_busy]:
            min(busy, key=lambda engine: engine.written).step(len(together))
    assert plain.answers == drafting.answers, "the answers differ"
    rates = [engine.tokens / engine.wall_s for engine in (plain, drafting)]
    by_cpu = (drafting.tokens / drafting.cpu_s) / (plain.tokens / plain.cpu_s)
    counters = drafting.counters
    print(
        f"{label}: {rates[0]:.2f} tokens/s, and {rates[1]:.2f} with the draft model:"
        f" {rates[1] / rates[0]:.3f}x ({by_cpu:.3f}x by CPU time)."
        f" {counters.spec_accepted_tokens} of {counters.spec_draft_tokens} draft tokens were"
        f" accepted, and drafting took {drafting.draft_s / drafting.wall_s:.0%} of the time",
        flush=True,
    )


def fetched(name: str) -> Path:
    fetch_weights(name, folder := find_model(name, None))
    return folder


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculative-tokens", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="the most in a chat's answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=("chat", "batch"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    model = describe_model(folder := fetched(options.model), "bfloat16")
    drafter = DrafterSpec("draft_model", describe_draft_model(model, fetched(options.draft)))
    capacity = Capacity(4 * FULL_BATCH + options.tokens // 16, 16, FULL_BATCH)
    settings = EngineSettings(model, "cpu", capacity, 2048, 256, options.threads, CAPTURE_SIZES)
    settings = replace(settings, weights_file=f"/proc/self/fd/{os.memfd_create('weights')}")
    plain = Engine(settings)
    drafting = Engine(
        replace(
            settings,
            model=replace(model, drafter=drafter),
            speculative_method=drafter.method,
            speculative_tokens=options.speculative_tokens,
        )
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def record(question: str, params: SamplingParams) -> ResumeRecord:
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return ResumeRecord(tuple(tokenizer.encode(text, add_special_tokens=False)), params)

    if options.only != "batch":
        stops = (tokenizer.eos_token_id,)
        params = SamplingParams(options.tokens, options.temperature, stop_token_ids=stops)
        compare("one chat", plain, drafting, [[record(each, params)] for each in QUESTIONS])
    if options.only != "chat":
        seeded = (SamplingParams(FULL_BATCH_TOKENS, 0.7, seed=seed) for seed in range(FULL_BATCH))
        # The prompt is cached first, so that the answers all begin within a few steps.
        for engine in (plain, drafting):
            engine.scheduler.add(AttemptId("warm"), record(QUESTIONS[0], SamplingParams(1)), False)
            engine.step(FULL_BATCH)
        compare("a full batch", plain, drafting, [[record(QUESTIONS[0], each) for each in seeded]])


if __name__ == "__main__":
    main()
