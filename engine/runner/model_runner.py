"""Runs one rank's part of a step: it holds the model, the KV cache and the input buffers."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.base import Backend, BackendOptions
from engine.backends.loader import create_backend, with_attention
from engine.config import EngineSettings
from engine.distributed.expert_parallel import ExpertParallel
from engine.distributed.group import join_groups
from engine.errors import ConfigError
from engine.models.decoder import Decoder
from engine.models.drafters.loader import load_drafter
from engine.models.layers.base import StepCollectives
from engine.models.loader import load_model
from engine.protocol.messages import AttemptId, Capacity, Logprob, Returned
from engine.runner.draft_runner import DraftRunner
from engine.runner.input_batch import InputBatch, StepShape
from engine.runner.kv_cache import KVCache
from engine.runner.kv_sizing import blocks_within, cache_bytes
from engine.runner.recorded_steps import OnLayerCached, RecordedSteps, ignore_layer
from engine.runner.warm_up import warm_up_steps
from engine.sampling.logits_processors import LogitsProcessors
from engine.sampling.logprobs import queue_log_softmax, queue_logprobs, queue_rows
from engine.sampling.sampler import BatchSampler
from engine.scheduling.output import Row, SchedulerOutput, StepResult

if TYPE_CHECKING:
    from engine.vision.tower import VisionTower

log = logging.getLogger(__name__)

# Calling one waits for a queued step, and returns its result.
PendingResult = Callable[[], StepResult]
_ReadPromptLogprobs = Callable[[], dict[AttemptId, list[Logprob]]]


class LoadedModel:
    """One rank's part of the model on its device. A worker keeps it when it changes its role."""

    def __init__(self, settings: EngineSettings, backend: Backend | None = None) -> None:
        spec = settings.model
        options = BackendOptions(
            getattr(torch, spec.dtype),
            settings.threads,
            settings.weights_file,
            settings.batch_invariant,
        )
        self.backend = backend or create_backend(settings.backend, options)
        if settings.attention_backend:
            self.backend = with_attention(self.backend, settings.attention_backend)
        self.group, everyone = join_groups(settings.shard, settings.replica, self.backend.device)
        self.experts = ExpertParallel(settings, everyone) if everyone else None
        limits = settings.max_model_len, settings.max_step_tokens, settings.max_samples
        self.model = load_model(spec, self.backend, self.group, *limits, self.experts)
        self.lora = self.model.lora if isinstance(self.model, Decoder) else None
        self.drafter = spec.drafter and load_drafter(
            spec.drafter.model, self.model, self.backend, self.group, *limits
        )


class ModelRunner:
    """A step is `fill`, then `launch` or a replay of it, then `finish`. `start` does all three."""

    def __init__(
        self,
        settings: EngineSettings,
        backend: Backend | None = None,
        loaded: LoadedModel | None = None,
    ) -> None:
        spec, samples = settings.model, settings.max_samples
        self.settings, self.loaded = settings, loaded or LoadedModel(settings, backend)
        self.backend, self.group, self.model = (
            self.loaded.backend,
            self.loaded.group,
            self.loaded.model,
        )
        if loaded:
            self.model.resize_buffers(settings.max_step_tokens, samples)
            if loaded.drafter:
                loaded.drafter.resize_buffers(settings.max_step_tokens, samples)
        self.runtime, device = self.backend.runtime, self.backend.device
        self.inputs = InputBatch(settings, self.runtime)
        # The first rank alone gets the logits.
        self._sampler = None
        if self.group.rank == 0:
            self._sampler = BatchSampler(settings, self.backend, self.inputs.sample_inputs)
        # This outlives a step, because the next one may take its input tokens from it.
        self._sampled = torch.zeros(samples, dtype=torch.int32, device=device)
        self._read_last_samples: Callable[[], list[int]] = list
        self._shape = StepShape(0, 0, 0)
        self._needs_host = False  # Then the filled step is sampled by `finish`, not by `launch`.
        # transformers' modules call torch, which no recording holds.
        can_record = self.backend.records_eager_steps and not spec.transformers
        self._recorded = RecordedSteps(self.runtime) if can_record else None
        self.yields_between_kernels = False  # A recorded step can yield only between layers.
        self.drafter = self.loaded.drafter and DraftRunner(
            settings,
            self.loaded.drafter,
            StepCollectives(self.group, self.runtime),
            self.inputs,
            self._sampler,
            self._sampled,
            self._run_eagerly,
        )
        # It belongs to a role, and must be on a GPU before the KV cache takes what is left.
        self.tower = _load_tower(settings, self.backend) if self.group.rank == 0 else None
        self.capacity = self._profile(settings) if self.runtime.is_async else settings.capacity
        self._allocate_cache(self.capacity.blocks)
        if (experts := self.loaded.experts) and experts.eplb:
            experts.eplb.clear_counts()  # The warm-up's tokens all choose the same experts.

    def start(
        self, output: SchedulerOutput, layer_cached: OnLayerCached = ignore_layer
    ) -> PendingResult:
        """Queues one eager step."""
        read_prompt_logprobs: _ReadPromptLogprobs = dict

        def score(states: Tensor) -> None:
            nonlocal read_prompt_logprobs
            read_prompt_logprobs = self._score_prompts(output, states)

        shape = self.fill(output)
        if output.model_input.scored_counts:
            self.launch(shape, layer_cached, score)
        elif output.model_input.image_runs:  # Its calls depend on more than its shape.
            self.launch(shape, layer_cached)
        else:
            launch = functools.partial(self.launch, shape)
            self._run_eagerly((shape, self._needs_host), launch, layer_cached)
        return self.finish(output, read_prompt_logprobs, layer_cached)

    def fill(self, output: SchedulerOutput, padded_rows: int = 0, width: int = 1) -> StepShape:
        """Sends a step's inputs, and what its request rows lack, to the device."""
        if self.drafter and (drafting := output.model_input.drafting) and drafting.catch_up:
            self.drafter.catch_up(drafting.catch_up)
        if experts := self.loaded.experts:
            live_tokens = 0 if output.model_input.is_dummy else output.tokens
            experts.before_step(live_tokens, is_bucket=bool(padded_rows))
        self._shape = self.inputs.fill(output, padded_rows, width)
        if self._sampler:
            rows = _sampling_rows(output)
            self._sampler.update(rows)
            self._needs_host = self._any_needs_host(rows)
            if self._needs_host:
                self._sampler.select_none()
            else:
                self._sampler.select(self._shape.samples)
        return self._shape

    def launch(
        self,
        shape: StepShape,
        layer_cached: OnLayerCached = ignore_layer,
        score: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Queues a whole step's kernels over the filled inputs. This is what a graph captures."""
        batch, kernels = self.inputs.batch(shape), self.backend.sampler
        kernels.feed_tokens(batch.token_ids, batch.feed_rows, self._sampled)
        logits = self.model.forward(batch, self.cache.layers, layer_cached, score)
        if self._sampler and len(logits) and not self._needs_host:
            if kernels.can_capture_penalties:
                self._sampler.penalize(logits, batch)
            self._sampler.sample(self._sampled, logits)

    def finish(
        self,
        output: SchedulerOutput,
        read_prompt_logprobs: _ReadPromptLogprobs = dict,
        layer_cached: OnLayerCached = ignore_layer,
    ) -> PendingResult:
        """Follows a step's kernels or its graph with any drafter's, and with copies to the host."""
        samples = sum(output.model_input.sample_counts)
        failures: dict[AttemptId, Returned] = {}
        read_logprobs: Callable[[], dict[int, Logprob]] = dict
        if self._sampler and self._needs_host:
            failures, read_logprobs = self._process_and_sample(self._sampler, output, samples)
        # The whole buffer is copied, so that torch's cache of pinned memory has a piece this size.
        host, wait = self.runtime.download(self._sampled), self.runtime.record_event()

        def read_samples() -> list[int]:
            wait()
            return host[:samples].tolist()

        def result() -> StepResult:
            return StepResult(read_samples(), read_logprobs(), read_prompt_logprobs(), failures)

        self._read_last_samples = read_samples
        if self.drafter and output.model_input.drafting:
            return self._with_drafts(result, self.drafter, output, layer_cached)
        return result

    def _with_drafts(
        self,
        sampled: PendingResult,
        drafter: DraftRunner,
        output: SchedulerOutput,
        layer_cached: OnLayerCached,
    ) -> PendingResult:
        began_at = time.perf_counter()
        read_drafts = drafter.start(output, self._shape, layer_cached)
        wait, queued_s = self.runtime.record_event(), time.perf_counter() - began_at

        def result() -> StepResult:
            samples, sampled_at = sampled(), time.perf_counter()
            wait()
            # A CPU has done the work by the time that it is queued, and a GPU has hardly begun.
            draft_s = max(queued_s, time.perf_counter() - sampled_at)
            return replace(samples, drafts=read_drafts(), draft_s=draft_s)

        return result

    def _run_eagerly(
        self, shape: Hashable, launch: Callable[[OnLayerCached], None], layer_cached: OnLayerCached
    ) -> None:
        if self._recorded and not self.yields_between_kernels:
            self._recorded.run(shape, launch, layer_cached)
        else:
            launch(layer_cached)

    def _allocate_cache(self, blocks: int | None) -> None:
        self.cache = KVCache(self.backend, self.settings, blocks)
        if self.drafter:
            self.drafter.use_caches(self.cache.layers)

    def _any_needs_host(self, rows: Sequence[Row]) -> bool:
        if any(row.params.needs_host(row.samples or 0) for row in rows):
            return True
        return not self.backend.sampler.can_capture_penalties and any(
            row.params.has_penalty or row.params.has_min_p for row in rows
        )

    def _process_and_sample(
        self, sampler: BatchSampler, output: SchedulerOutput, samples: int
    ) -> tuple[dict[AttemptId, Returned], Callable[[], dict[int, Logprob]]]:
        """Returns the grammars' failures, and what reads the samples' log-probabilities."""
        rows, logits = _sampling_rows(output), self.model.logits[:samples]
        owners = [row for row in rows for _ in range(row.sample_count)]
        wanted = {i: n for i, row in enumerate(owners) if (n := row.params.logprobs) is not None}
        processors = LogitsProcessors(logits, rows, self.runtime)
        failures = processors.apply_grammars(self._read_last_samples)
        if wanted:  # They are taken before biases, penalties and temperature, as vLLM's are.
            indices = self.runtime.upload(list(wanted), torch.int64)
            logprobs = queue_log_softmax(queue_rows(logits, indices, self.runtime), self.runtime)
        processors.add_biases()
        sampler.select(samples)
        sampler.penalize(logits, self.inputs.batch(self._shape._replace(samples=samples)))
        sampler.sample(self._sampled, logits)
        if not wanted:
            return failures, dict
        chosen = queue_rows(self._sampled, indices, self.runtime)
        read = queue_logprobs([logprobs], chosen, [*wanted.values()], self.runtime)
        return failures, lambda: dict(zip(wanted, read(), strict=True))

    def _score_prompts(self, output: SchedulerOutput, states: Tensor) -> _ReadPromptLogprobs:
        """Works on a few tokens at a time, since a whole chunk's logits could take gigabytes."""
        step, size = output.model_input, len(self.model.logits)
        firsts = itertools.accumulate(step.token_counts, initial=0)
        logits = (
            self.model.head(part)
            for first, scored in zip(firsts, step.scored_counts, strict=False)
            if scored
            for part in states[first : first + scored].split(size)
        )
        if self.group.rank:
            list(logits)  # It only gives the first rank its part of them.
            return dict
        rows = [row for row in output.rows if row.targets]
        targets = self.runtime.upload([each for row in rows for each in row.targets], torch.int64)
        counts = [row.params.prompt_logprobs or 0 for row in rows for _ in row.targets]
        parts = (queue_log_softmax(part, self.runtime) for part in logits)
        read = queue_logprobs(parts, targets, counts, self.runtime)

        def by_request() -> dict[AttemptId, list[Logprob]]:
            entries = iter(read())
            return {row.key: [*itertools.islice(entries, len(row.targets))] for row in rows}

        return by_request

    def _profile(self, settings: EngineSettings) -> Capacity:
        """Runs the warm-up's steps, and sizes the KV cache from the memory that is then left."""
        capacity = settings.capacity
        self._allocate_cache(None)
        for output in warm_up_steps(settings, every_size=self.runtime.memory() is not None):
            self.start(output)()
        self.runtime.record_event()()
        budget, memory = settings.kv_budget, self.runtime.memory()
        if budget is None or memory is None:
            return capacity
        blocks = blocks_within(budget, settings, memory.total_bytes, memory.held_bytes)
        capacity = replace(capacity, blocks=self.group.all_reduce_min(blocks))
        kv_bytes = cache_bytes(settings, capacity.blocks)
        held, kv, free = (
            f"{size / 2**30:.1f} GiB" for size in (memory.held_bytes, kv_bytes, memory.free_bytes)
        )
        log.info("weights and buffers take %s, which leaves %s for the KV cache", held, kv)
        # The context has taken its part of the reserve. Graphs and frames have yet to take theirs.
        if kv_bytes + budget.reserved_bytes // 2 > memory.free_bytes:
            raise ConfigError(
                f"gpu_memory_utilization: it leaves {kv} for a worker's KV cache, but only {free}"
                " of the GPU is free. Lower it, or stop the other programs that nvidia-smi lists"
            )
        return capacity


def _load_tower(settings: EngineSettings, backend: Backend) -> "VisionTower | None":
    if not (settings.model.vision and settings.encodes_images):
        return None
    from engine.vision.tower import VisionTower  # transformers takes seconds to import.

    return VisionTower(settings, backend)


def _sampling_rows(output: SchedulerOutput) -> list[Row]:
    return [row for row in output.rows if row.samples is not None]
