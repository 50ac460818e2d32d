"""Runs one rank's part of a step: it holds the model, the KV cache and the input buffers."""

import functools
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.base import Backend, BackendOptions
from engine.backends.loader import create_backend, with_attention
from engine.config import EngineSettings
from engine.distributed.expert_parallel import ExpertParallel
from engine.distributed.group import join_groups
from engine.errors import ConfigError
from engine.models.drafters.loader import load_drafter
from engine.models.layers.base import StepCollectives
from engine.models.loader import load_model
from engine.protocol.messages import AttemptId, Capacity, Logprob, Returned, SamplingParams
from engine.runner.draft_runner import DraftRunner
from engine.runner.input_batch import InputBatch, StepShape, even_shares
from engine.runner.kv_cache import KVCache
from engine.runner.kv_sizing import blocks_within, cache_bytes
from engine.runner.recorded_steps import OnLayerCached, RecordedSteps, ignore_layer
from engine.sampling.logits_processors import LogitsProcessors
from engine.sampling.logprobs import queue_logprobs
from engine.sampling.sampler import BatchSampler
from engine.scheduling.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import Drafting, Row, SchedulerOutput, StepResult, scratch_row

log = logging.getLogger(__name__)

# Calling one waits for a queued step, and returns its result.
PendingResult = Callable[[], StepResult]
_PromptLogprobs = tuple[AttemptId, Callable[[], list[Logprob]]]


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
        self.capacity = self._profile(settings) if self.runtime.is_async else settings.capacity
        self._allocate_cache(self.capacity.blocks)
        if (experts := self.loaded.experts) and experts.eplb:
            experts.eplb.clear_counts()  # The warm-up's tokens all choose the same experts.

    def start(
        self, output: SchedulerOutput, layer_cached: OnLayerCached = ignore_layer
    ) -> PendingResult:
        """Queues one eager step."""
        prompt_logprobs: list[_PromptLogprobs] = []

        def score(states: Tensor) -> None:
            prompt_logprobs.extend(self._score_prompts(output, states))

        shape = self.fill(output)
        if output.model_input.scored_counts:
            self.launch(shape, layer_cached, score)
        else:
            launch = functools.partial(self.launch, shape)
            self._run_eagerly((shape, self._needs_host), launch, layer_cached)
        return self.finish(output, prompt_logprobs, layer_cached)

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
        prompt_logprobs: Sequence[_PromptLogprobs] = (),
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
            token_ids = read_samples()
            prompts: dict[AttemptId, list[Logprob]] = {}
            for key, read in prompt_logprobs:
                prompts.setdefault(key, []).extend(read())
            return StepResult(token_ids, read_logprobs(), prompts, failures)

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
            logprobs = logits[indices].log_softmax(1)
        processors.add_biases()
        sampler.select(samples)
        sampler.penalize(logits, self.inputs.batch(self._shape._replace(samples=samples)))
        sampler.sample(self._sampled, logits)
        if not wanted:
            return failures, dict
        read = queue_logprobs(logprobs, self._sampled[indices], [*wanted.values()], self.runtime)
        return failures, lambda: dict(zip(wanted, read(), strict=True))

    def _score_prompts(self, output: SchedulerOutput, states: Tensor) -> Iterator[_PromptLogprobs]:
        """Works on a few tokens at a time, since a whole chunk's logits could take gigabytes."""
        step, first, size = output.model_input, 0, len(self.model.logits)
        for index, scored in enumerate(step.scored_counts):
            for at in range(0, scored, size):
                logits = self.model.head(states[first + at : first + min(at + size, scored)])
                if self.group.rank:  # It has given the first rank its part of them.
                    continue
                row = output.rows[index]
                chosen = self.runtime.upload(row.targets[at : at + size], torch.int64)
                counts = [row.params.prompt_logprobs or 0] * len(chosen)
                yield row.key, queue_logprobs(logits.log_softmax(1), chosen, counts, self.runtime)
            first += step.token_counts[index]

    def _profile(self, settings: EngineSettings) -> Capacity:
        """Runs the extreme steps on the scratch block, and sizes the KV cache from what is left.

        They compile every kernel that a step can launch, and grow every workspace to its full size.
        """
        capacity = settings.capacity
        self._allocate_cache(None)
        for rows in _extreme_steps(settings):
            output = SchedulerOutput.of(rows, capacity.block_size)
            if self.drafter:
                output = output.with_input(drafting=_extreme_drafting(settings, rows))
            self.start(output)()
        # No request is to wait for the kernels that write its row. This step is never launched.
        penalised = SamplingParams(1, presence_penalty=1)
        row = Row(AttemptId(""), 0, [0], [SCRATCH_BLOCK], False, penalised, 2, 1, history=[0, 0])
        self.fill(SchedulerOutput.of([row], capacity.block_size))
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


def _sampling_rows(output: SchedulerOutput) -> list[Row]:
    return [row for row in output.rows if row.samples is not None]


def _extreme_drafting(settings: EngineSettings, rows: Sequence[Row]) -> Drafting:
    """Without limits, its passes write only to the scratch block."""
    can_draft = settings.max_verified_tokens > 1 and all(
        len(row.token_ids) == row.sample_count for row in rows
    )
    return Drafting([], min(2, settings.speculative_tokens) if can_draft else 0)


def _extreme_steps(settings: EngineSettings) -> Iterator[list[Row]]:
    most_rows, most_tokens = settings.capacity.max_num_seqs, settings.max_step_tokens
    longest = min(most_tokens, settings.max_model_len)
    fullest = min(most_rows, -(-most_tokens // longest))
    largest = fullest, min(longest, most_tokens // fullest)
    for rows, tokens in dict.fromkeys([(most_rows, 1), largest, (1, longest), (1, 1)]):
        yield [scratch_row(tokens)] * rows
    verified = settings.max_verified_tokens
    for width in range(2, min(1 + settings.speculative_tokens, verified, longest) + 1):
        for counts in ([width], even_shares(verified, -(-verified // width))):
            yield [scratch_row(count, drafted=count - 1) for count in counts]
