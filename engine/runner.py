"""A model, its KV pool and its input buffers: turns a step plan into sampled tokens."""

import itertools
import logging
from collections.abc import Callable

import msgspec
import torch

from engine.backends.interface import Backend, BackendOptions
from engine.backends.registry import load_backend
from engine.backends.streams import streams_of
from engine.errors import ConfigError
from engine.inputs import StepInputs, scratch_row
from engine.kv_cache import KVCache
from engine.messages import Capacity
from engine.models.dense import DenseModel
from engine.penalties import penalise
from engine.plan import StepPlan
from engine.pool_size import blocks_within
from engine.settings import EngineSettings

log = logging.getLogger(__name__)

# Waits for a queued step, and returns a token for each of its rows that samples.
Sampled = Callable[[], list[int]]


class ModelRunner:
    def __init__(self, settings: EngineSettings, backend: Backend | None = None) -> None:
        spec, rows = settings.model, settings.capacity.max_num_seqs
        options = BackendOptions(getattr(torch, spec.dtype), settings.threads)
        self.backend: Backend = backend or load_backend(settings.backend)(options)
        self.streams = streams_of(self.backend)
        self.model = DenseModel(
            spec, self.backend, settings.max_model_len, settings.max_step_tokens, rows
        )
        self.inputs = StepInputs(settings, self.backend.device, self.streams)
        # It outlives a step: the next one may take its input tokens from here.
        self._sampled = torch.zeros(rows, dtype=torch.int32, device=self.backend.device)
        self.capacity = self._profile(settings) if self.streams.queues else settings.capacity
        self.cache = KVCache(self.backend, spec.cache_specs, self.capacity)

    def start(
        self, plan: StepPlan, layer_cached: Callable[[int], None] = lambda layer: None
    ) -> Sampled:
        """Queues one eager step. `layer_cached` hears of each layer once its K and V are queued."""
        rows, tokens, samples = self.inputs.fill(plan)
        self.launch(rows, tokens, samples, layer_cached)
        self.apply_penalties(plan)
        return self.sampled(samples)

    def launch(
        self,
        rows: int,
        tokens: int,
        samples: int,
        layer_cached: Callable[[int], None] = lambda layer: None,
    ) -> None:
        """A whole step's kernels over the filled inputs. This is what a graph captures."""
        batch, sampling = self.inputs.views(rows, tokens, samples)
        self.backend.feed_tokens(batch.token_ids, batch.feed_rows, self._sampled)
        logits = self.model.forward(batch, self.cache.layers, layer_cached)
        if samples:
            self.backend.sample(self._sampled[:samples], logits, sampling)

    def apply_penalties(self, plan: StepPlan) -> None:
        """Samples the last step again if it has any, so that its graph need not know of them."""
        if all(row.history is None for row in plan.rows):
            return
        ends = list(itertools.accumulate(len(row.token_ids) for row in plan.rows))
        sampling_rows = [
            (r, end) for r, end in zip(plan.rows, ends, strict=True) if r.samples is not None
        ]
        batch, sampling = self.inputs.views(len(plan.rows), ends[-1], len(sampling_rows))
        logits = self.model.logits[: len(sampling_rows)]
        for index, (row, end) in enumerate(sampling_rows):
            if row.history is not None:
                penalise(logits[index], row, batch.token_ids[end - 1 : end], self.streams)
        if sampling_rows:
            self.backend.sample(self._sampled[: len(logits)], logits, sampling)

    def sampled(self, count: int) -> Sampled:
        """Queues a copy of the last step's tokens, ahead of the step that will overwrite them."""
        # Always of one size, so that torch's cache of pinned memory always has one.
        host = self.streams.host_tensor((len(self._sampled),), torch.int32)
        self.streams.copy(host, self._sampled)
        wait = self.streams.mark()

        def read() -> list[int]:
            wait()
            return host[:count].tolist()

        return read

    def _profile(self, settings: EngineSettings) -> Capacity:
        """Runs the extreme steps on the scratch block alone, and sizes the pool from what is left.

        They compile every kernel that a step can launch, and grow every workspace to its full size.
        """
        capacity, spec = settings.capacity, settings.model
        self.cache = KVCache(
            self.backend, spec.cache_specs, msgspec.structs.replace(capacity, blocks=0)
        )
        longest = min(settings.max_step_tokens, settings.max_model_len)
        for rows, tokens in ((capacity.max_num_seqs, 1), (1, longest), (1, 1)):
            self.start(StepPlan((scratch_row(tokens),) * rows))()
        budget, memory = settings.pool_budget, self.streams.memory()
        if budget is None or memory is None:
            return capacity
        blocks = blocks_within(
            budget, spec, capacity.block_size, memory.total_bytes, memory.held_bytes
        )
        pool_bytes = blocks * capacity.block_size * spec.kv_token_bytes
        held, pool, free = (
            f"{size / 2**30:.1f} GiB" for size in (memory.held_bytes, pool_bytes, memory.free_bytes)
        )
        log.info("weights and buffers take %s, which leaves %s for the KV cache", held, pool)
        # The context has taken its part of the reserve. Graphs and frames have yet to take theirs.
        if pool_bytes + budget.reserved_bytes // 2 > memory.free_bytes:
            raise ConfigError(
                f"gpu_memory_utilization: it leaves {pool} for a worker's KV cache, but only {free}"
                " of the card is free. Lower it, or stop the other programs that nvidia-smi lists"
            )
        return msgspec.structs.replace(capacity, blocks=blocks)
