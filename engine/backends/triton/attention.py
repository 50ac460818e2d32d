"""The `triton` backend's attention. A cache is [blocks, block_size, heads, head_size]."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    IndexerOptions,
    LatentCache,
    LayerCache,
    MlaOptions,
)
from engine.backends.base import Attention
from engine.backends.triton import indexer
from engine.backends.triton.kernels import attention, frames, latent, rowwise
from engine.backends.triton.runtime import BLOCK, TritonRuntime
from engine.backends.triton.segments import SegmentedAttention, Work, row_groups
from engine.models.spec import KVSpec


class TritonAttention(Attention):
    def __init__(self, runtime: TritonRuntime) -> None:
        self._runtime, self._segments = runtime, SegmentedAttention(runtime)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape = (2, blocks, block_size, spec.heads, spec.head_size)
        keys, values = torch.empty(
            shape, dtype=getattr(torch, spec.dtype), device=self._runtime.device
        )
        return LayerCache(spec, block_size, keys, values, is_token_major=True)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        self._copy_tokens(out, cache, slots, into_cache=False)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        self._copy_tokens(data, cache, slots, into_cache=True)

    def rotary_write(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        spec = cache.spec
        all_heads, kv_heads = (
            qkv.shape[1] // spec.head_size,
            0 if options.queries_only else spec.heads,
        )
        block = 2 * BLOCK // next_power_of_2(spec.head_size)
        self._runtime.launch(
            rowwise.rotary_write,
            (len(qkv), cdiv(all_heads, block)),
            qkv,
            cache.keys,
            cache.values,
            options.cos_sin,
            batch.positions,
            batch.slots,
            *(options.qk_norm_weights or (None, None)),
            options.query_scales,
            float(options.qk_norm_epsilon),
            NORMS_VALUES=options.norms_values,
            HEADS=all_heads - 2 * kv_heads,
            KV_HEADS=kv_heads,
            HEAD_SIZE=spec.head_size,
            ROTARY=options.cos_sin.shape[1],
            BLOCK=block,
        )

    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        spec, runtime = cache.spec, self._runtime
        heads = out.shape[1] // spec.head_size
        group = heads // spec.heads
        for rows in row_groups(batch, len(out)):
            tiling = runtime.tilings.attention(spec, qkv.element_size(), group, rows.is_decode)
            sizes = (spec.heads, heads, spec.head_size, cache.block_size)
            work = Work(tiling, tiling.queries // group, *sizes, window=spec.window)
            with self._segments.launching(out, options.sinks, batch, rows, work) as launch:
                runtime.launch(
                    attention.paged_attention,
                    launch.grid,
                    *launch.arguments,
                    qkv,
                    cache.keys,
                    cache.values,
                    batch.block_tables,
                    batch.block_tables.shape[1],
                    options.scale * math.log2(math.e),
                    WINDOW=spec.window,
                    SOFT_CAP=options.soft_cap or None,
                    QKV_HEADS=qkv.shape[1] // spec.head_size,
                    KV_HEADS=spec.heads,
                    GROUP=group,
                    HEAD_SIZE=spec.head_size,
                    **launch.options,
                )

    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        tokens, heads, rotary_size = rotary_queries.shape
        block = min(next_power_of_2(heads), 2 * BLOCK // next_power_of_2(rotary_size))
        self._runtime.launch(
            latent.latent_write,
            (tokens, cdiv(heads, block)),
            rotary_queries,
            latents,
            cache.latents,
            options.cos_sin,
            options.latent_norm.weight,
            batch.positions,
            batch.slots,
            float(options.latent_norm.epsilon),
            HEADS=heads,
            RANK=cache.spec.rank,
            ROTARY=rotary_size,
            INTERLEAVED=options.is_interleaved,
            BLOCK=block,
        )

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
        indexer.write_keys(self._runtime, queries, keys, cache, batch, options)

    def choose_tokens(
        self, chosen: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: Batch
    ) -> None:
        indexer.choose(self._runtime, chosen, queries, weights, cache, batch)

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
        spec, runtime, (tokens, heads, rank) = cache.spec, self._runtime, out.shape
        top_k = None if chosen is None else chosen.shape[1]
        for rows in row_groups(batch, tokens):
            # A token that has chosen its own context shares no tile, as in decode.
            is_decode = rows.is_decode or chosen is not None
            tiling = runtime.tilings.latent_attention(spec, out.element_size(), heads, is_decode)
            tile_tokens = 1 if top_k else max(1, tiling.queries // heads)
            sizes = (cdiv(heads, tiling.queries), heads, rank, cache.latents.shape[1])
            work = Work(tiling, tile_tokens, *sizes, top_k=top_k)
            with self._segments.launching(out, None, batch, rows, work) as launch:
                runtime.launch(
                    latent.latent_attention,
                    launch.grid,
                    *launch.arguments,
                    queries,
                    rotary_queries,
                    cache.latents,
                    batch.block_tables,
                    chosen,
                    batch.block_tables.shape[1],
                    options.scale * math.log2(math.e),
                    TOP_K=top_k,
                    HEADS=heads,
                    RANK=rank,
                    ROTARY=spec.rotary_size,
                    **launch.options,
                )

    def _copy_tokens(
        self, flat: Tensor, cache: LayerCache, slots: Tensor, into_cache: bool
    ) -> None:
        width = cache.spec.heads * cache.spec.head_size
        columns = min(BLOCK, next_power_of_2(width))
        per_program = 2 * BLOCK // columns
        self._runtime.launch(
            frames.copy_tokens,
            (cdiv(len(slots), per_program), cdiv(width, columns)),
            flat,
            cache.keys,
            cache.values,
            slots,
            len(slots),
            INTO_CACHE=into_cache,
            WIDTH=width,
            TOKENS=per_program,
            COLUMNS=columns,
        )
