"""The Model that runs transformers' modules eagerly, over a backend's paged attention."""

import logging
from collections.abc import Callable, Sequence

import torch
import transformers
from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.backends.base import Backend
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.models.transformers_impl.attention import PagedAttention
from engine.models.transformers_impl.comparison import Comparison
from engine.models.transformers_impl.config import quietly
from engine.models.transformers_impl.loading import load_pretrained
from engine.models.transformers_impl.modules import Modules
from engine.models.transformers_impl.packing import pack_weights

log = logging.getLogger(__name__)


class TransformersModel:
    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        max_positions: int,
        max_tokens: int,
        max_samples: int,
    ) -> None:
        own, device = spec.transformers, backend.device
        assert own
        own.require_step_size(max_tokens)
        self._spec = own
        # On a GPU, torch's own products are fast, and it has one for all experts at once.
        packs = device.type == "cpu"
        self._modules = Modules(load_pretrained(spec, own, "eager" if packs else None))
        self._modules.split(own.body, own.unused_modules)
        self._modules.model.to(device)
        with quietly():
            comparison = Comparison(self._modules, spec.vocab_size, backend)
            if packs:
                pack_weights(self._modules.model, backend)
            # An FP8 cache is meant to differ, so the comparison has caches of the model's dtype.
            difference = comparison.difference(own.calls, own.caches(spec.dtype))
        if difference:
            raise ConfigError(
                f"model: {spec.architecture} is refused, because on a short prompt in {spec.dtype}"
                f" {difference}. Try another `dtype` or `backend`, or use another model"
            )
        log.info(
            "%s runs eagerly on transformers %s, and its logits agree with plain transformers'",
            spec.architecture,
            transformers.__version__,
        )
        self._attention = PagedAttention(own.calls, backend, max_positions)
        self.logits = torch.empty(max_samples, spec.vocab_size, dtype=torch.float32, device=device)

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        self._spec.require_step_size(max_tokens)
        self.logits = self.logits.new_empty(max_samples, self.logits.shape[1])

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        states = self._attention.run(self._modules, batch, caches, layer_cached)
        if score:
            score(states)
        return self.head(states[batch.logit_tokens])

    def head(self, states: Tensor) -> Tensor:
        logits = self.logits[: len(states)]
        return logits.copy_(self._modules.logits(states)) if len(states) else logits
