"""A model, its KV pool and its input buffers: turns a step plan into sampled tokens."""

import logging
from collections.abc import Callable, Iterator, Sequence

import msgspec
import torch
from torch import Tensor

from engine.backends.interface import Backend, BackendOptions
from engine.backends.registry import load_backend
from engine.backends.streams import streams_of
from engine.config import EngineSettings
from engine.distributed.group import TpGroup
from engine.errors import ConfigError
from engine.models.decoder import Decoder
from engine.protocol.messages import AttemptId, Capacity, Logprob
from engine.runner.input_batch import InputBatch, padding, scratch_row
from engine.runner.kv_cache import KVCache
from engine.runner.kv_sizing import blocks_within, cache_bytes
from engine.sampling.logits_processors import LogitsProcessors
from engine.sampling.logprobs import queue_scores
from engine.scheduling.output import SchedulerOutput, StepResult

log = logging.getLogger(__name__)

# Waits for a queued step, and returns its result.
Sampled = Callable[[], StepResult]
_PromptScores = tuple[AttemptId, Callable[[], list[Logprob]]]


class ModelRunner:
    def __init__(self, settings: EngineSettings, backend: Backend | None = None) -> None:
        spec, rows = settings.model, settings.max_samples
        self.settings = settings
        options = BackendOptions(getattr(torch, spec.dtype), settings.threads)
        self.backend: Backend = backend or load_backend(settings.backend)(options)
        self.streams = streams_of(self.backend)
        self.group = TpGroup(settings.shard, self.backend.device)
        self.model = Decoder(
            spec, self.backend, self.group, settings.max_model_len, settings.max_step_tokens, rows
        )
        self.inputs = InputBatch(settings, self.backend.device, self.streams)
        # It outlives a step: the next one may take its input tokens from here.
        self._sampled = torch.zeros(rows, dtype=torch.int32, device=self.backend.device)
        self._last_sampled: Callable[[], list[int]] = list
        self.capacity = self._profile(settings) if self.streams.queues else settings.capacity
        self.cache = KVCache(self.backend, spec, settings.shard, self.capacity)

    def start(
        self, plan: SchedulerOutput, layer_cached: Callable[[int], None] = lambda layer: None
    ) -> Sampled:
        """Queues one eager step. `layer_cached` hears of each layer once its K and V are queued."""
        scores: list[_PromptScores] = []

        def score(states: Tensor) -> None:
            scores.extend(self._score_prompts(plan, states))

        is_scored = any(row.targets for row in plan.rows)
        self.launch(*self.inputs.fill(plan), layer_cached, score if is_scored else None)
        return self.finish(plan, scores)

    def launch(
        self,
        rows: int,
        tokens: int,
        samples: int,
        layer_cached: Callable[[int], None] = lambda layer: None,
        score: Callable[[Tensor], None] | None = None,
    ) -> None:
        """A whole step's kernels over the filled inputs. This is what a graph captures."""
        batch, sampling = self.inputs.views(rows, tokens, samples)
        self.backend.feed_tokens(batch.token_ids, batch.feed_rows, self._sampled)
        logits = self.model.forward(batch, self.cache.layers, layer_cached, score)
        if len(logits):
            self.backend.sample(self._sampled[:samples], logits, sampling)

    def finish(self, plan: SchedulerOutput, prompt_scores: Sequence[_PromptScores] = ()) -> Sampled:
        """Follows a step's kernels or its graph, and queues copies of all that the host needs.

        If any row's logits have to change, the step is sampled again. So its graph need not know.
        """
        rows = [row for row in plan.rows if row.samples is not None]
        owners = [row for row in rows for _ in range(1 + row.drafted)]  # Of each sample.
        counts = {i: n for i, row in enumerate(owners) if (n := row.params.logprobs) is not None}
        is_processed = any(row.params.processes_logits(row.samples or 0) for row in rows)
        failures: dict[AttemptId, str] = {}
        read_scores: Callable[[], list[Logprob]] = list
        if is_processed or counts:
            logits = self.model.logits[: len(owners)]
            processors = LogitsProcessors(logits, rows, self.streams)
            failures = processors.follow_grammars(self._last_sampled)
            if counts:  # Before biases, penalties and temperature, as vLLM's are.
                scored = self.streams.upload(list(counts), torch.int64, logits.device)
                logprobs = logits[scored].log_softmax(1)
            if is_processed:
                batch, sampling = self.inputs.views(len(plan.rows), plan.tokens, len(owners))
                processors.adjust(batch.token_ids[batch.logit_tokens])
                self.backend.sample(self._sampled[: len(owners)], logits, sampling)
            if counts:
                chosen, alternatives = self._sampled[scored], list(counts.values())
                read_scores = queue_scores(logprobs, chosen, alternatives, self.streams)
        # All of them, so that torch's cache of pinned memory always has a piece of this size.
        host, wait = self.streams.download(self._sampled), self.streams.mark()

        def sampled() -> list[int]:
            wait()
            return host[: len(owners)].tolist()

        def result() -> StepResult:
            token_ids = sampled()
            prompts: dict[AttemptId, list[Logprob]] = {}
            for key, read in prompt_scores:
                prompts.setdefault(key, []).extend(read())
            scores = dict(zip(counts, read_scores(), strict=True))
            return StepResult(token_ids, scores, prompts, failures)

        self._last_sampled = sampled
        return result

    def _score_prompts(self, plan: SchedulerOutput, states: Tensor) -> Iterator[_PromptScores]:
        """A few tokens at a time, since a whole chunk's logits could take gigabytes."""
        first, size = 0, len(self.model.logits)
        for row in plan.rows:
            for at in range(0, len(row.targets), size):
                targets = row.targets[at : at + size]
                logits = self.model.head(states[first + at : first + at + len(targets)])
                chosen = self.streams.upload(targets, torch.int64, logits.device)
                counts = [row.params.prompt_logprobs or 0] * len(targets)
                yield row.key, queue_scores(logits.log_softmax(1), chosen, counts, self.streams)
            first += len(row.token_ids)

    def _profile(self, settings: EngineSettings) -> Capacity:
        """Runs the extreme steps on the scratch block alone, and sizes the pool from what is left.

        They compile every kernel that a step can launch, and grow every workspace to its full size.
        """
        capacity, spec = settings.capacity, settings.own_model
        scratch = msgspec.structs.replace(capacity, blocks=0, max_num_seqs=0)
        self.cache = KVCache(self.backend, settings.model, settings.shard, scratch)
        longest = min(settings.max_step_tokens, settings.max_model_len)
        fullest = min(capacity.max_num_seqs, -(-settings.max_step_tokens // longest))
        largest = fullest, min(longest, settings.max_step_tokens // fullest)
        for rows, tokens in dict.fromkeys(
            [(capacity.max_num_seqs, 1), largest, (1, longest), (1, 1)]
        ):
            self.start(SchedulerOutput((scratch_row(tokens),) * rows))()
        verified = settings.max_verified_tokens
        for width in range(2, min(1 + settings.speculative_tokens, verified, longest) + 1):
            self.start(SchedulerOutput(padding(1, width)))()
            self.start(SchedulerOutput(padding(-(-verified // width), verified)))()
        budget, memory = settings.kv_budget, self.streams.memory()
        if budget is None or memory is None:
            return capacity
        room = blocks_within(budget, spec, capacity, memory.total_bytes, memory.held_bytes)
        capacity = msgspec.structs.replace(capacity, blocks=self.group.least(room))
        pool_bytes = cache_bytes(spec, capacity)
        held, pool, free = (
            f"{size / 2**30:.1f} GiB" for size in (memory.held_bytes, pool_bytes, memory.free_bytes)
        )
        log.info("weights and buffers take %s, which leaves %s for the KV cache", held, pool)
        # The context has taken its part of the reserve. Graphs and frames have yet to take theirs.
        if pool_bytes + budget.reserved_bytes // 2 > memory.free_bytes:
            raise ConfigError(
                f"gpu_memory_utilization: it leaves {pool} for a worker's KV cache, but only {free}"
                " of the GPU is free. Lower it, or stop the other programs that nvidia-smi lists"
            )
        return capacity
