"""Attention in plain torch. A cache is [blocks, block_size, heads, head_size]."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    IndexerOptions,
    LatentCache,
    LayerCache,
    MlaOptions,
)
from engine.backends.base import Attention
from engine.models.spec import FP8_LIMIT, KVSpec


def rows_of(batch: Batch) -> Iterator[tuple[int, slice, int]]:
    """Yields each row, its tokens, and the position of its first token."""
    spans = itertools.pairwise(batch.query_starts.tolist())
    for row, ((start, end), length) in enumerate(zip(spans, batch.lengths.tolist(), strict=True)):
        yield row, slice(start, end), length - (end - start)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


def spread_pairs(heads: Tensor, rotary_size: int) -> Tensor:
    """Reorders partly rotary heads so that each pair is (i, i + head_size / 2)."""
    low, high = heads[..., :rotary_size].tensor_split(2, dim=-1)
    first_rest, second_rest = heads[..., rotary_size:].tensor_split(2, dim=-1)
    return torch.cat([low, first_rest, high, second_rest], dim=-1)


def widen_angles(cos_sin: Tensor, head_size: int) -> Tensor:
    """Matches `spread_pairs`: the elements that are not rotary get the angle 0."""
    cos, sin = cos_sin.tensor_split(2, dim=-1)
    zeros = cos.new_zeros(len(cos), (head_size - cos_sin.shape[1]) // 2)
    return torch.cat([cos, zeros + 1, sin, zeros], dim=-1)


def split_heads(
    qkv: Tensor, spec: KVSpec, queries_only: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    heads, kv_heads = qkv.unflatten(1, (-1, spec.head_size)), 0 if queries_only else spec.heads
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    return queries, keys, values


def rotate_qkv(qkv: Tensor, spec: KVSpec, positions: Tensor, options: AttentionOptions) -> Tensor:
    """Norms and rotates queries and keys in place. Returns the keys and values, stacked."""
    queries, keys, values = split_heads(qkv, spec, options.queries_only)
    rotary_size = options.cos_sin.shape[1]
    angles = widen_angles(options.cos_sin[positions], spec.head_size)
    for heads, weight in zip((queries, keys), options.qk_norm_weights or (None, None), strict=True):
        x = spread_pairs(heads, rotary_size)
        if weight is not None:
            x = rms_norm(x, spread_pairs(weight, rotary_size), options.qk_norm_epsilon)
        heads.copy_(_rotate(x, angles))
    if options.query_scales is not None:
        queries *= options.query_scales[positions, None, None]
    if options.norms_values:
        values = rms_norm(values, values.new_ones(spec.head_size), options.qk_norm_epsilon)
    return torch.stack([keys, values.to(keys)])


def attend(
    out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
) -> None:
    queries, _, _ = split_heads(qkv, cache.spec, options.queries_only)
    for row, tokens, first in rows_of(batch):
        length = first + tokens.stop - tokens.start
        window = cache.spec.window or length
        seen = torch.arange(max(0, first - window + 1), length, device=qkv.device)
        blocks, offsets = batch.block_tables[row, seen // cache.block_size], seen % cache.block_size
        keys, values = (tensor[blocks, offsets] for tensor in cache.tensors)
        query, key, value = (x.float().transpose(0, 1) for x in (queries[tokens], keys, values))
        distances = seen[first - length :, None] - seen
        visible = (distances >= 0) & (distances < window)
        out[tokens] = _mix(query, key, value, visible, options).transpose(0, 1).flatten(1)


def _mix(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions
) -> Tensor:
    """The first three, and the result, are [heads, tokens, head_size]."""
    if options.sinks is None and not options.soft_cap:  # This holds no matrix of scores.
        return functional.scaled_dot_product_attention(
            query[None], key[None], value[None], visible, scale=options.scale, enable_gqa=True
        )[0]
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    scores = query @ key.mT * options.scale
    if cap := options.soft_cap:
        scores = cap * (scores / cap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        total = total.logaddexp(options.sinks[:, None, None])
    return (scores - total).exp() @ value


def _rotate(heads: Tensor, cos_sin: Tensor, is_interleaved: bool = False) -> Tensor:
    """`heads` is [tokens, heads, size], and `cos_sin` has a row for each token."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    x = heads.float()
    low, high = (x[..., 0::2], x[..., 1::2]) if is_interleaved else x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _by_slot(blocks: Tensor) -> Tensor:
    return blocks.flatten(0, 1)


def slots_of(cache: LatentCache, batch: Batch, row: int, positions: range) -> Tensor:
    size = cache.latents.shape[1]
    each = torch.arange(positions.start, positions.stop, device=cache.latents.device)
    return batch.block_tables[row, each // size].long() * size + each % size


def read_latents(cache: LatentCache, slots: Tensor) -> Tensor:
    """Returns float32. The rows are picked as words, since not every device can index FP8."""
    words = _by_slot(cache.latents).view(torch.int64).index_select(0, slots)
    return words.view(cache.latents.dtype).float()


def _narrow(values: Tensor, cache: Tensor) -> Tensor:
    if cache.dtype == torch.float8_e4m3fn != values.dtype:
        values = values.clamp(-FP8_LIMIT, FP8_LIMIT)
    return values.to(cache)


class ReferenceAttention(Attention):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape = (2, blocks, block_size, spec.heads, spec.head_size)
        keys, values = torch.empty(shape, dtype=getattr(torch, spec.dtype), device=self.device)
        return LayerCache(spec, block_size, keys, values, is_token_major=True)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        out[0] = _by_slot(cache.keys)[slots]
        out[1] = _by_slot(cache.values)[slots]

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        _by_slot(cache.keys)[slots], _by_slot(cache.values)[slots] = _narrow(data, cache.keys)

    def rotary_write(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        rotated = rotate_qkv(qkv, cache.spec, batch.positions, options)
        if not options.queries_only:
            self.write_cache(cache, batch.slots, rotated)

    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        attend(out, qkv, cache, batch, options)

    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        angles, rank, norm = options.cos_sin[batch.positions], cache.spec.rank, options.latent_norm
        rotary_queries.copy_(_rotate(rotary_queries, angles, options.is_interleaved))
        normed = rms_norm(latents[:, :rank], norm.weight, norm.epsilon)
        rotated = _rotate(latents[:, None, rank:], angles, options.is_interleaved)[:, 0]
        _by_slot(cache.latents)[batch.slots] = _narrow(
            torch.cat([normed, rotated], 1), cache.latents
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
        for row, tokens, first in rows_of(batch):
            query = torch.cat([queries[tokens], rotary_queries[tokens]], dim=-1).float()
            length = first + len(query)
            blocks = batch.block_tables[row, : -(-length // cache.latents.shape[1])]
            latents = cache.latents[blocks].flatten(0, 1)[:length].float()
            positions = torch.arange(length, device=self.device)
            is_later = positions > positions[first:, None, None]
            scores = (query @ latents.T * options.scale).masked_fill(is_later, -torch.inf)
            out[tokens] = scores.softmax(-1) @ latents[:, : cache.spec.rank]

    def index_write(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: IndexerOptions,
    ) -> None:
        angles, weight = options.cos_sin[batch.positions], options.key_norm.weight.float()
        normed = functional.layer_norm(
            keys.float(), weight.shape, weight, options.key_bias.float(), options.key_norm.epsilon
        )
        for heads in (queries, normed[:, None]):
            rotary = heads[..., : angles.shape[1]]
            rotary.copy_(_rotate(rotary, angles, options.is_interleaved))
        _by_slot(cache.latents)[batch.slots] = _narrow(normed, cache.latents)

    def choose_tokens(
        self, chosen: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: Batch
    ) -> None:
        for row, tokens, first in rows_of(batch):
            slots = slots_of(cache, batch, row, range(first + tokens.stop - tokens.start))
            keys = read_latents(cache, slots)
            for seen, token in enumerate(range(tokens.start, tokens.stop), first + 1):
                scores = (keys[:seen] @ queries[token].float().T).relu() @ weights[token]
                best = scores.sort(descending=True, stable=True).indices[: chosen.shape[1]]
                chosen[token, : len(best)] = slots[best.sort().values]

    def sparse_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        chosen: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        for token, position in enumerate(batch.positions.tolist()):
            query = torch.cat([queries[token], rotary_queries[token]], dim=-1).float()
            latents = read_latents(cache, chosen[token, : position + 1])
            scores = query @ latents.T * options.scale
            out[token] = scores.softmax(-1) @ latents[:, : cache.spec.rank]
