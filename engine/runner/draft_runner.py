"""Runs a drafter's model at the end of a step, once the samples are drawn.

The first pass brings the drafter's KV up to each row's last accepted token, and proposes one token.
Each further pass proposes one more. A pass is a graph of its own, so their number can change from
step to step. Only the first rank samples. The others get its samples, to follow each row's
position, and its draft tokens with their embeddings.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Cache, LayerCache
from engine.backends.runtime import Graph
from engine.config import EngineSettings
from engine.models.drafters.interface import DraftModel
from engine.models.layers.base import StepCollectives
from engine.models.spec import KVSpec
from engine.runner.draft_inputs import DraftInputs
from engine.runner.input_batch import InputBatch, StepShape
from engine.runner.recorded_steps import OnLayerCached, ignore_layer
from engine.sampling.sampler import BatchSampler
from engine.scheduling.output import Draft, Drafting, ModelInput, SchedulerOutput

# It runs a launch that no graph holds, given all that the launch's calls depend on.
RunEagerly = Callable[[Hashable, Callable[[OnLayerCached], None], OnLayerCached], None]


class _Pass(NamedTuple):
    kind: Literal["write", "first", "further"]  # To "write" is only to keep the KV current.
    shape: StepShape  # It is the part of the step's inputs that the pass reads.
    rows: int = 0  # So many rows draft, with their padding.


class DraftRunner:
    def __init__(
        self,
        settings: EngineSettings,
        model: DraftModel,
        collectives: StepCollectives,
        inputs: InputBatch,
        sampler: BatchSampler | None,
        sampled: Tensor,
        run_eagerly: RunEagerly,
    ) -> None:
        """`inputs` and `sampled` are the step's own. Only the first rank has a `sampler`."""
        drafter, self._runtime = settings.own_model.drafter, collectives.runtime
        assert drafter
        self._settings, self._model, self._collectives = settings, model, collectives
        self._step_inputs, self._sampler, self._sampled = inputs, sampler, sampled
        self._run_eagerly, self._inputs = run_eagerly, DraftInputs(settings, self._runtime)
        self._cache_specs = drafter.model.cache_specs
        self._first_cache = len(settings.model.cache_specs) - len(self._cache_specs)
        self._caches: list[Cache] = []
        self._graphs: dict[_Pass, Graph] = {}
        # A row that drafts will have at least two tokens in its next step.
        self._most_rows = rows = settings.max_verified_tokens // 2
        shape, device = (rows, settings.speculative_tokens), self._runtime.device
        self._drafted = torch.zeros(rows, dtype=torch.int32, device=device)
        self._drafts = torch.zeros(shape, dtype=torch.int32, device=device)
        self._probabilities = torch.zeros(shape, dtype=torch.float32, device=device)

    def use_caches(self, caches: Sequence[Cache]) -> None:
        """Takes all of the rank's caches. The drafter's keep every token, whatever their window."""
        self._caches = [
            replace(cache, spec=spec)
            if isinstance(cache, LayerCache) and isinstance(spec, KVSpec) and spec.window
            else cache
            for cache, spec in zip(caches[self._first_cache :], self._cache_specs, strict=True)
        ]

    def capture(self, shape: StepShape) -> int:
        """Captures the passes that follow a step of this shape, and returns how many are new."""
        if not self._runtime.can_capture_host_calls:
            return 0
        wanted = (
            [*self._passes(shape, min(2, self._settings.speculative_tokens))]
            if self._most_rows
            else []
        )
        if self._model.reads_hidden_states:
            wanted += self._passes(shape, 0)
        self._inputs.fill(SchedulerOutput.of((), 1), Drafting([]), shape.rows)
        new = [each for each in wanted if each not in self._graphs]
        for each in new:
            launch = functools.partial(self._launch, each)
            self._graphs[each] = self._runtime.capture(launch, self._tokens_per_row(each))
            self._graphs[each]()
        return len(new)

    def catch_up(self, rows: ModelInput) -> None:
        """Gives a draft model the tokens that it has missed. It comes before the step's `fill`."""
        (write,) = self._passes(self._step_inputs.fill(SchedulerOutput((), rows)), 0)
        self._run_eagerly(write, functools.partial(self._launch, write), ignore_layer)

    def start(
        self, output: SchedulerOutput, shape: StepShape, on_layer: OnLayerCached
    ) -> Callable[[], list[Draft]]:
        """Queues the passes. What it returns may be called once the device has done them."""
        drafting, rows = output.model_input.drafting, len(output.model_input.starts)
        assert drafting
        if drafting.passes or shape.has_prompts:
            self._inputs.fill(output, drafting, shape.rows)
        for each in self._passes(shape, drafting.passes):
            if graph := self._graphs.get(each):
                first_tokens = output.tokens if self._model.reads_hidden_states else 2 * rows
                self._runtime.replay(graph, rows if each.kind == "further" else first_tokens)
            else:
                self._run_eagerly(each, functools.partial(self._launch, each), on_layer)
        if not (drafting.passes and self._sampler):
            return list
        results = self._inputs.accepted, self._drafts, self._probabilities
        copies = [self._runtime.download(result) for result in results]
        return lambda: [
            _draft(accepted, token_ids[: drafting.passes], probabilities)
            for accepted, token_ids, probabilities in zip(
                *(copy[: min(rows, self._most_rows)].tolist() for copy in copies), strict=True
            )
        ]

    def _passes(self, shape: StepShape, count: int) -> list[_Pass]:
        if not count:
            return [_Pass("write", shape)]
        # These read the step's inputs only through indices, so one graph serves many buckets.
        rows = min(shape.rows, self._most_rows)
        by_rows = StepShape(rows, self._settings.max_samples, 0)
        first = _Pass("first", shape if self._model.reads_hidden_states else by_rows, rows)
        return [first, *itertools.repeat(_Pass("further", by_rows, rows), count - 1)]

    def _tokens_per_row(self, plan: _Pass) -> int:
        if plan.kind == "further":
            return 1
        return plan.shape.tokens // plan.shape.rows if self._model.reads_hidden_states else 2

    def _launch(self, plan: _Pass, on_layer: OnLayerCached = ignore_layer) -> None:
        """Queues one pass's kernels. This is what a graph captures."""
        step = replace(self._step_inputs.batch(plan.shape), windowed=None, images=None)
        logits = self._model.forward(
            self._prepare(plan, step),
            self._caches,
            lambda cache: on_layer(self._first_cache + cache),
            is_first=plan.kind != "further",
        )
        if plan.rows and self._sampler:
            assert step.states is not None
            drafted = self._drafted[: plan.rows]
            request_rows, noise_keys = step.states[: plan.rows], self._inputs.noise_keys
            self._sampler.sample_drafts(drafted, logits, request_rows, noise_keys)
            self._runtime.host_call(lambda: self._keep(drafted, logits))

    def _prepare(self, plan: _Pass, step: Batch) -> Batch:
        inputs, call, rows, sampled = (
            self._inputs,
            self._runtime.host_call,
            plan.rows,
            self._sampled,
        )
        if plan.kind == "further":
            call(lambda: inputs.advance(step, self._drafted, rows))
            return inputs.short_batch(step, rows, 1)
        if not (rows or self._model.reads_hidden_states):
            return replace(step, logit_tokens=step.logit_tokens[:0])
        if rows:
            self._collectives.broadcast(sampled)
            call(lambda: inputs.accept(step, sampled, rows))
        if self._model.reads_hidden_states:
            call(lambda: inputs.shift(step, sampled))
            return inputs.shifted_batch(step, rows)
        call(lambda: inputs.restart(step, sampled, rows))
        return inputs.short_batch(step, rows, 2)

    def _keep(self, drafted: Tensor, logits: Tensor) -> None:
        """Adds a pass's tokens to the drafts. A row past its limit gets -1, as a failed one has."""
        rows, depth = len(drafted), self._inputs.depth
        probabilities = logits.softmax(1).gather(1, drafted.clamp(min=0).long()[:, None])
        token_ids = torch.where(self._inputs.is_live[:rows], drafted, -1)
        self._drafts[:rows].index_copy_(1, depth, token_ids[:, None])
        self._probabilities[:rows].index_copy_(1, depth, probabilities)


def _draft(accepted: int, token_ids: list[int], probabilities: list[float]) -> Draft:
    token_ids = [*itertools.takewhile(lambda token_id: token_id >= 0, token_ids)]
    return Draft(accepted, token_ids, probabilities[: len(token_ids)])
