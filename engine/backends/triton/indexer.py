"""Launches the indexer's kernels. A step's tokens take turns at a workspace of fixed size."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import Batch, IndexerOptions, LatentCache
from engine.backends.triton.kernels import indexer
from engine.backends.triton.runtime import BLOCK, TritonRuntime

# The workspace has at most this many scores, which is 64 MiB, and at most this many tokens'.
MAX_SCORES, MAX_SCORED_TOKENS = 1 << 24, 1024
_HEADS_PER_PROGRAM = 8
# Scoring has so many programs for each multiprocessor, so that even in a large decode step one long
# row is shared among dozens. Those that a shorter row has no use for return at once.
_PROGRAMS = 64


def write_keys(
    runtime: TritonRuntime,
    queries: Tensor,
    keys: Tensor,
    cache: LatentCache,
    batch: Batch,
    options: IndexerOptions,
) -> None:
    tokens, heads, size = queries.shape
    runtime.launch(
        indexer.index_write,
        (tokens, cdiv(heads, _HEADS_PER_PROGRAM)),
        queries,
        keys,
        cache.latents,
        options.cos_sin,
        options.key_norm.weight,
        options.key_bias,
        batch.positions,
        batch.slots,
        float(options.key_norm.epsilon),
        HEADS=heads,
        SIZE=size,
        ROTARY=options.cos_sin.shape[1],
        INTERLEAVED=options.is_interleaved,
        BLOCK=_HEADS_PER_PROGRAM,
        num_warps=1,  # With more, a thread would load only two bytes of the key.
    )


def choose(
    runtime: TritonRuntime,
    chosen: Tensor,
    queries: Tensor,
    weights: Tensor,
    cache: LatentCache,
    batch: Batch,
) -> None:
    (tokens, heads, size), block_size = queries.shape, cache.latents.shape[1]
    rows, table_width = batch.block_tables.shape
    pitch = 16 * cdiv(table_width * block_size, 16)
    at_once = max(1, min(MAX_SCORED_TOKENS, MAX_SCORES // pitch))
    scores = runtime.workspace("index_scores", at_once * pitch, torch.int32)
    # An H100 does not overlap the loads of 64 FP8 keys with its products, as it does those of 32.
    keys = 16 if queries.element_size() == 4 else 32 * cache.latents.element_size()
    constants = {"TOP_K": chosen.shape[1], "BLOCK_SIZE": block_size}
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        splits = max(1, min(cdiv(pitch, 4 * keys), _PROGRAMS * runtime.processors // count))
        layout = (batch.query_starts, batch.positions, batch.block_tables)
        where = (*layout, first, rows, table_width, pitch)
        runtime.launch(
            indexer.score_keys,
            (count, splits),
            scores,
            queries,
            weights,
            cache.latents,
            *where,
            **constants,
            HEADS=heads,
            SIZE=size,
            KEYS=keys,
            WIDEN=runtime.widens(queries.dtype),
            num_warps=4 if next_power_of_2(heads) * size * queries.element_size() <= 1 << 14 else 8,
            num_stages=4,
        )
        runtime.launch(
            indexer.keep_best,
            (count,),
            scores,
            chosen,
            *where,
            **constants,
            LANES=2 * BLOCK,
            num_warps=8,
        )
