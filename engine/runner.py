"""A model, its KV pool and its input buffers: turns a step plan into sampled tokens."""

from collections.abc import Callable

import torch

from engine.backends.interface import Backend, BackendOptions
from engine.backends.registry import load_backend
from engine.inputs import StepInputs
from engine.kv_cache import KVCache
from engine.models.dense import DenseModel
from engine.plan import StepPlan
from engine.settings import EngineSettings


class ModelRunner:
    def __init__(self, settings: EngineSettings) -> None:
        spec, rows = settings.model, settings.capacity.max_num_seqs
        options = BackendOptions(getattr(torch, spec.dtype), settings.threads)
        self.backend: Backend = load_backend(settings.backend)(options)
        self.model = DenseModel(
            spec, self.backend, settings.max_model_len, settings.max_step_tokens, rows
        )
        self.cache = KVCache(self.backend, spec.cache_specs, settings.capacity)
        self.inputs = StepInputs(settings, self.backend.device)
        # It outlives a step: the next one may take its input tokens from here.
        self._sampled = torch.zeros(rows, dtype=torch.int32, device=self.backend.device)

    def run(
        self, plan: StepPlan, layer_cached: Callable[[int], None] = lambda layer: None
    ) -> list[int]:
        """One eager step. `layer_cached` hears of each layer once its K and V are written."""
        rows, tokens, samples = self.inputs.fill(plan)
        self.launch(rows, tokens, samples, layer_cached)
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

    def sampled(self, count: int) -> list[int]:
        return self._sampled[:count].tolist()
