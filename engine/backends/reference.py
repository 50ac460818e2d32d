"""The `reference` backend: plain torch, written to be read. The others are tested against it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.interface import Backend, Batch, KVSpec, LayerCache, Sampling
from engine.backends.ops import EXACT_OUTPUTS
from engine.backends.reference_ops import ReferenceOps, rotate

__all__ = ["ReferenceBackend", "gumbel_noise"]

_WORD = 0xFFFFFFFF


def gumbel_noise(noise_key: Tensor, vocab_size: int) -> Tensor:
    """One draw per token id, from a hash of the id and the key's two words."""

    def scramble(x: Tensor) -> Tensor:  # MurmurHash3's 32-bit finaliser.
        x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
        x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
        return x ^ (x >> 16)

    first, second = noise_key.long() & _WORD
    ids = torch.arange(vocab_size, device=noise_key.device)
    random = scramble((scramble(ids ^ first) + second) & _WORD)
    return -torch.log(-torch.log(((random >> 9).float() + 0.5) / 2**23))


def _rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain.float(), epsilon)


def _by_slot(pool: Tensor) -> Tensor:
    return pool.flatten(0, 1)


def _split_heads(qkv: Tensor, spec: KVSpec) -> tuple[Tensor, Tensor, Tensor]:
    heads = qkv.unflatten(1, (-1, spec.head_size))
    queries, keys, values = heads.tensor_split([-2 * spec.heads, -spec.heads], dim=1)
    return queries, keys, values


class ReferenceBackend(Backend, ReferenceOps):
    def prepare_weight(self, weight: Tensor) -> Any:
        return weight.to(self.device, copy=True)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape = (2, blocks, block_size, spec.heads, spec.head_size)
        keys, values = torch.empty(shape, dtype=self.options.dtype, device=self.device)
        return LayerCache(spec, block_size, keys, values)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        out[0] = _by_slot(cache.keys)[slots]
        out[1] = _by_slot(cache.values)[slots]

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        _by_slot(cache.keys)[slots], _by_slot(cache.values)[slots] = data.to(cache.keys)

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        fed = sampled[feed_rows.clamp(min=0)].clamp(min=0)
        token_ids.copy_(torch.where(feed_rows >= 0, fed, token_ids))

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        out.copy_(weight[token_ids])

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, gain: Tensor, epsilon: float
    ) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, gain, epsilon))

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        if out.dtype != x.dtype and len(weight) <= EXACT_OUTPUTS:
            x, weight, bias = x.float(), weight.float(), None if bias is None else bias.float()
        out.copy_(functional.linear(x, weight, bias))

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_gains: tuple[Tensor, Tensor] | None,
        epsilon: float,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        queries, keys, values = _split_heads(qkv, cache.spec)
        for heads, gain in zip((queries, keys), head_gains or (None, None), strict=True):
            normed = heads if gain is None else _rms_norm(heads, gain, epsilon)
            heads.copy_(rotate(normed, cos_sin[batch.positions]))
        self.write_cache(cache, batch.slots, torch.stack([keys, values]))

    def attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        queries, _, _ = _split_heads(qkv, cache.spec)
        starts = batch.query_starts.tolist()
        for row, length in enumerate(batch.lengths.tolist()):
            tokens = slice(starts[row], starts[row + 1])
            blocks = batch.block_tables[row, : -(-length // cache.block_size)]
            keys, values = (_by_slot(pool[blocks])[:length] for pool in (cache.keys, cache.values))
            positions = torch.arange(length, device=self.device)
            query, key, value = (x.float().transpose(0, 1) for x in (queries[tokens], keys, values))
            visible = positions <= positions[length - query.shape[1] :, None]
            mixed = functional.scaled_dot_product_attention(
                query[None], key[None], value[None], visible, scale=scale, enable_gqa=True
            )
            out[tokens] = mixed[0].transpose(0, 1).flatten(1)

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        out.copy_(x[indices])

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        for row, scores in enumerate(logits):
            if not scores.max().isfinite():
                out[row] = -1
                continue
            if temperature := float(sampling.temperatures[row]):
                scores = (scores - scores.max()) / temperature
                scores = _keep_likeliest(scores, int(sampling.top_ks[row]), sampling.top_ps[row])
                scores += gumbel_noise(sampling.noise_keys[row], len(scores))
            out[row] = scores.argmax()


def _keep_likeliest(scores: Tensor, top_k: int, top_p: Tensor) -> Tensor:
    ranked = scores.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = ranked.double().softmax(0).cumsum(0)
        ranked = ranked[: int((mass < top_p).sum()) + 1]
    return scores.masked_fill(scores < ranked[-1], -torch.inf)
