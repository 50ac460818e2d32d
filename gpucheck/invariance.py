"""Checks that under `batch_invariant` a row's logits have the same bits in any step."""

import functools
import itertools
import random
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decode.graphs import GraphRunner
from engine.backends.base import BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Counters, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import Row, SchedulerOutput
from gpucheck import invariant_kernels, kernels
from gpucheck.graphs import fill_at_random
from gpucheck.invariant_kernels import require_same_bits
from gpucheck.shapes import BLOCK_SIZE, Shapes, in_few_bits, with_layers

_ANSWER_TOKENS = 2


class _Request:
    """One request's tokens, which each method takes through the model in steps of other shapes.

    Each starts at position 0, and returns the logits after the last token.
    """

    def __init__(self, settings: EngineSettings, prompt_tokens: int) -> None:
        self._runner = runner = ModelRunner(settings)
        self._rows, self._chunk = settings.capacity.max_num_seqs, settings.max_num_batched_tokens
        self._graphs = GraphRunner(runner, [self._rows], Counters())
        self._prompt_tokens, self._vocab = prompt_tokens, settings.model.vocab_size
        self._token_ids = random.choices(range(self._vocab), k=prompt_tokens + _ANSWER_TOKENS)
        self._blocks_each = settings.capacity.blocks_for(len(self._token_ids))
        self._answer = range(prompt_tokens, len(self._token_ids))

    def alone(self) -> Tensor:
        self._prefill(self._prompt_tokens, self._chunk)
        return [self._step([self._own(at, at + 1)]) for at in self._answer][-1]

    def in_a_crowd(self) -> Tensor:
        """Its prompt comes after other requests' decode rows, and its answer beside a prompt."""
        crowd = min(self._rows - 2, self._chunk // 4)
        self._prefill(self._prompt_tokens, self._chunk - crowd, crowd)
        for at in self._answer:
            prompt = self._other(self._rows, 0, self._chunk - crowd - 1)
            logits = self._step([*self._decoding(crowd), self._own(at, at + 1), prompt], crowd)
        return logits

    def in_a_graph(self) -> Tensor:
        """The graph is the largest, and has a row of padding."""
        self._prefill(self._prompt_tokens, self._chunk)
        for at in self._answer:
            rows = [*self._decoding(self._rows - 2), self._own(at, at + 1)]
            self._graphs.start(SchedulerOutput.of(rows, BLOCK_SIZE))()
        return self._logits(self._rows - 2)

    def with_drafts(self) -> Tensor:
        self._prefill(self._prompt_tokens, self._chunk)
        drafted = _ANSWER_TOKENS - 1
        return self._step([self._own(self._answer.start, self._answer.stop, drafted)], drafted)

    def after_a_resume(self) -> Tensor:
        return self._prefill(len(self._token_ids), 2 * self._chunk // 3 + 1)

    def _prefill(self, tokens: int, chunk: int, crowd: int = 0) -> Tensor:
        fill_at_random(self._runner)  # Nothing may be left of the last method's work.
        for start, end in itertools.pairwise([*range(0, tokens, chunk), tokens]):
            row = self._row(1, start, self._token_ids[start:end], is_prefill=True)
            logits = self._step([*self._decoding(crowd), row], crowd)
        return logits

    def _step(self, rows: Sequence[Row], sample: int = 0) -> Tensor:
        self._runner.start(SchedulerOutput.of(rows, BLOCK_SIZE))()
        return self._logits(sample)

    def _logits(self, sample: int) -> Tensor:
        return self._runner.model.logits[sample].to("cpu", copy=True)

    def _own(self, start: int, end: int, drafted: int = 0) -> Row:
        return self._row(1, start, self._token_ids[start:end], False, drafted)

    def _decoding(self, count: int) -> list[Row]:
        return [self._other(2 + n, random.randrange(self._prompt_tokens), 1) for n in range(count)]

    def _other(self, number: int, start: int, tokens: int) -> Row:
        return self._row(number, start, random.choices(range(self._vocab), k=tokens), tokens > 1)

    def _row(
        self, number: int, start: int, token_ids: list[int], is_prefill: bool, drafted: int = 0
    ) -> Row:
        """Each request has the request row of its number, and blocks of its own."""
        blocks = range(1 + (number - 1) * self._blocks_each, 1 + number * self._blocks_each)
        key, params = AttemptId(str(number)), SamplingParams(9)
        return Row(key, start, token_ids, blocks, is_prefill, params, 0, number, drafted=drafted)


def check_logits(shapes: Shapes, prompt_tokens: int, **overrides: Any) -> None:
    """Raises AssertionError unless the logits are the same. `overrides` change the settings."""
    random.seed(0)
    blocks = max(shapes.buckets) * -(-(prompt_tokens + _ANSWER_TOKENS) // BLOCK_SIZE)
    request = _Request(shapes.engine(blocks, **overrides), prompt_tokens)
    ways = (request.in_a_crowd, request.in_a_graph, request.with_drafts, request.after_a_resume)
    require_same_bits(request.alone(), {way.__name__.replace("_", " "): way() for way in ways})


def check_invariance(shapes: Shapes) -> dict[str, Any]:
    dtype, dense = shapes.model.dtype, with_layers(shapes.model, 2)
    backend = triton_backend(BackendOptions(getattr(torch, dtype), batch_invariant=True))
    cases = [*invariant_kernels.at_real_sizes(dtype)]
    models = [dense, *shapes.architectures, in_few_bits(shapes.architectures[0])]
    prompt_tokens = 5 * shapes.chunk_tokens - 3  # On a GPU, that is several segments.
    if is_interpreted():
        cases, models, prompt_tokens = [], [shapes.model], shapes.chunk_tokens - 1
    checks = {name: functools.partial(kernels.run, backend, case) for name, case in cases}
    for model in models:
        checks[f"logits of {model.architecture}"] = functools.partial(
            check_logits, shapes, prompt_tokens, model=model, batch_invariant=True
        )
    failures = {}
    for name, check in checks.items():
        try:
            check()
        except AssertionError as error:
            traceback.print_exc()
            failures[name] = str(error)
    return {"passed": not failures, "cases": len(checks), "failures": failures}
