"""The attention function that transformers' layers call. It runs a backend's paged kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import AttentionOptions, Batch, LayerCache
from engine.backends.base import Backend
from engine.models.spec.transformers import AttentionCall
from engine.models.transformers_impl.modules import Modules


def attention_scale(query: Tensor, keywords: dict[str, Any]) -> float:
    scale = keywords.get("scaling")
    return float(query.shape[-1] ** -0.5 if scale is None else scale)


def with_head_size(heads: Tensor, size: int) -> Tensor:
    """Zeros add nothing to a score, and give outputs that can be cut off again."""
    return heads if heads.shape[-1] == size else functional.pad(heads, (0, size - heads.shape[-1]))


class PagedAttention:
    """A step's rows run as one sequence, and only the kernels know where each row ends."""

    def __init__(self, calls: Sequence[AttentionCall], backend: Backend, positions: int) -> None:
        self._calls, self._kernels, self._dtype = calls, backend.attention, backend.activation_dtype
        self._no_rotation = torch.empty(positions, 0, device=backend.device)
        self._options: dict[int, AttentionOptions] = {}

    def run(
        self,
        modules: Modules,
        batch: Batch,
        caches: Sequence[Any],
        layer_cached: Callable[[int], None],
    ) -> Tensor:
        """Returns the final state of each of the step's tokens."""
        # A layer may attend several times, or not at all, so calls are known by their order.
        remaining = enumerate(self._calls)

        def attend(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **keywords: Any
        ) -> Tensor:
            index, call = next(remaining)
            cache = caches[call.cache]
            if index not in self._options:
                self._options[index] = self._prepare(call, cache, query, keywords)
            options, own_batch = self._options[index], batch.for_cache(cache.spec)
            size, (_, heads, tokens, _) = cache.spec.head_size, query.shape
            parts = (query,) if call.is_shared else (query, key, value)
            qkv = torch.cat([with_head_size(part[0].transpose(0, 1), size) for part in parts], 1)
            qkv = qkv.to(self._dtype).contiguous().view(tokens, -1)
            self._kernels.rotary_write(qkv, cache, own_batch, options)
            if not call.is_shared:
                layer_cached(call.cache)
            out = qkv.new_empty(1, tokens, heads, size)
            self._kernels.paged_attention(out.view(tokens, -1), qkv, cache, own_batch, options)
            return out[..., : value.shape[-1]].to(value.dtype).contiguous()

        token_ids, positions = batch.token_ids.long()[None], batch.positions.long()[None]
        states = modules.states(token_ids, attend, position_ids=positions)
        if next(remaining, None):
            raise RuntimeError("the model has skipped an attention layer that it ran at planning")
        return states

    def _prepare(
        self, call: AttentionCall, cache: LayerCache, query: Tensor, keywords: dict[str, Any]
    ) -> AttentionOptions:
        options = AttentionOptions(
            scale=attention_scale(query, keywords),
            cos_sin=self._no_rotation,
            sinks=keywords["s_aux"].float().flatten().clone() if call.has_sinks else None,
            soft_cap=call.soft_cap,
            queries_only=call.is_shared,
        )
        return self._kernels.prepare_layer(cache.spec, options)
