"""The `cpu` backend's attention. csrc/cache.h describes the layout of its cache."""

import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    IndexerOptions,
    LatentCache,
    LayerCache,
    MlaOptions,
)
from engine.backends.base import Attention
from engine.backends.cpu.runtime import Argument, CpuRuntime
from engine.models.spec import KVSpec

# Up to this many tokens, all threads share the scoring of each. In a larger step a thread takes a
# whole token, and holds only that token's scores.
SHARED_SCORING_TOKENS = 32
_WHOLE_CONTEXT = 2**31  # As a top k, this leaves no token out.


def _cache_arguments(cache: LayerCache) -> tuple[Argument, ...]:
    return cache.keys, cache.values, cache.spec.heads, cache.spec.head_size, cache.block_size


class CpuAttention(Attention):
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime
        self._scores = torch.empty(0, dtype=torch.int32)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape, dtype = (
            (blocks, spec.heads * spec.head_size * block_size),
            getattr(torch, spec.dtype),
        )
        keys, values = (self._runtime.arena.zeros(shape, dtype) for _ in range(2))
        return LayerCache(spec, block_size, keys, values)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        self._copy(cache, out, slots, into_cache=False)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        self._copy(cache, data, slots, into_cache=True)

    def rotary_write(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        (tokens, width), head_size = qkv.shape, cache.spec.head_size
        kv_heads = 0 if options.queries_only else cache.spec.heads
        query_heads = width // head_size - 2 * kv_heads
        unrotated = head_size - options.cos_sin.shape[1]
        norm_weights = options.qk_norm_weights or (None, None)
        tensors = (qkv, options.cos_sin, batch.positions, batch.slots, *norm_weights)
        scalars = (tokens, query_heads, float(options.qk_norm_epsilon), unrotated)
        extras = (kv_heads, options.norms_values, options.query_scales)
        self._call_on_kv("rotary_write", cache, *tensors, *scalars, *extras)

    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        tensors = (out, qkv, batch.query_starts, batch.lengths, batch.block_tables)
        heads, qkv_heads = (each.shape[1] // cache.spec.head_size for each in (out, qkv))
        scalars = (*batch.block_tables.shape, heads, float(options.scale), qkv_heads)
        extras = (cache.spec.window, options.sinks, float(options.soft_cap or 0))
        self._call_on_kv("attention", cache, *tensors, *scalars, *extras)

    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        norm = options.latent_norm
        tensors = (
            rotary_queries,
            latents,
            options.cos_sin,
            norm.weight,
            batch.positions,
            batch.slots,
        )
        scalars = (*rotary_queries.shape[:2], float(norm.epsilon), options.is_interleaved)
        self._call_on_latents("latent_write", cache, *tensors, *scalars)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        self.sparse_attention(out, queries, rotary_queries, None, cache, batch, options)

    def index_write(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: IndexerOptions,
    ) -> None:
        norm = options.key_norm
        tensors = (queries, keys, options.cos_sin, norm.weight, options.key_bias)
        sizes = (*queries.shape[:2], options.cos_sin.shape[1])
        scalars = (*sizes, float(norm.epsilon), options.is_interleaved)
        self._call_on_latents(
            "index_write", cache, *tensors, batch.positions, batch.slots, *scalars
        )

    def choose_tokens(
        self, chosen: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: Batch
    ) -> None:
        tables, scores = batch.block_tables, None
        if len(queries) <= SHARED_SCORING_TOKENS:
            size = SHARED_SCORING_TOKENS * tables.shape[1] * cache.latents.shape[1]
            if len(self._scores) < size:  # A recording keeps the one that it was made with.
                self._scores = torch.empty(size, dtype=torch.int32)
            scores = self._scores
        tensors = (chosen, scores, queries, weights, batch.query_starts, batch.positions, tables)
        scalars = (len(queries), tables.shape[1], queries.shape[1], chosen.shape[1])
        if scores is not None:
            self._call_on_latents("score_keys", cache, *tensors, *scalars)
        self._call_on_latents("choose_tokens", cache, *tensors, *scalars)

    def sparse_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        chosen: Tensor | None,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        tables, top_k = batch.block_tables, _WHOLE_CONTEXT if chosen is None else chosen.shape[1]
        tensors = (out, queries, rotary_queries, batch.query_starts, batch.lengths, tables)
        scalars = (*tables.shape, queries.shape[1], float(options.scale))
        self._call_on_latents("latent_attention", cache, *tensors, *scalars, chosen, top_k)

    def _call_on_kv(self, kernel: str, cache: LayerCache, *arguments: Argument) -> None:
        self._runtime.call(kernel, *_cache_arguments(cache), *arguments, storage=cache.keys.dtype)

    def _call_on_latents(self, kernel: str, cache: LatentCache, *arguments: Argument) -> None:
        layout = (cache.latents, cache.spec.rank, cache.spec.rotary_size, cache.latents.shape[1])
        self._runtime.call(kernel, *layout, *arguments, storage=cache.latents.dtype)

    def _copy(self, cache: LayerCache, flat: Tensor, slots: Tensor, into_cache: bool) -> None:
        arguments = (*_cache_arguments(cache), flat, slots, len(slots), into_cache)
        self._runtime.call_beside_steps("copy_cache", *arguments, storage=cache.keys.dtype)
