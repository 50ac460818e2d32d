"""Multi-head latent attention. Keys and values are never expanded.

Instead, each head's query is taken into the latent's space, and its result back out of it.
"""

import torch
from torch import Tensor

from engine.backends.interface import Batch
from engine.backends.ops import LatentCache
from engine.models.layers.builder import LayerBuilder
from engine.models.spec import LatentAttention

_EPSILON = 1e-6  # Of the two inner norms, whatever the config has for the others.


class Mla:
    def __init__(self, builder: LayerBuilder, prefix: str, latent: LatentAttention) -> None:
        spec, heads, rotary = builder.spec, builder.shard.heads, builder.spec.head_size
        hidden, rank, key, has_bias = (
            spec.hidden_size,
            latent.rank,
            latent.key_size,
            spec.traits.qkv_bias,
        )
        self._ops, self._kernels, self._cos_sin = builder.backend, builder.kernels, builder.cos_sin
        self._scale = latent.scale
        order = torch.arange(rotary)
        if latent.interleaves:  # The kernel pairs halves.
            order = order.view(-1, 2).T.flatten()

        def by_head(name: str, rows: int, depth: int) -> Tensor:
            shape, part = (spec.heads * rows, depth), builder.part(spec.heads, rows)
            return builder.rows(prefix + name, shape, part, False).reshape(heads, rows, depth)

        self._compress = None
        if size := latent.query_rank:
            rows = builder.rows(prefix + "q_a_proj", (size, hidden), None, has_bias)
            self._compress = builder.linear([rows], has_bias)
            self._query_gain = builder.gain(prefix + "q_a_layernorm", size)
            self._compressed, self._normed = (
                builder.buffer(n, size) for n in ("compressed", "normed")
            )
        queries = by_head("q_b_proj" if size else "q_proj", key + rotary, size or hidden)
        self._query = builder.linear([queries[:, :key].flatten(0, 1)])
        self._rotary_query = builder.linear([queries[:, key + order].flatten(0, 1)])
        rows = builder.rows(prefix + "kv_a_proj_with_mqa", (rank + rotary, hidden), None, has_bias)
        self._latent = builder.linear([rows[:rank], rows[rank + order]], has_bias)
        self._gain = builder.gain(prefix + "kv_a_layernorm", rank)
        expansions = by_head("kv_b_proj", key + latent.value_size, rank)
        self._into = builder.kernels.prepare_stack(
            heads, lambda h: expansions[h, :key].T.contiguous()
        )
        self._out_of = builder.kernels.prepare_stack(heads, lambda h: expansions[h, key:])
        self.output = builder.output(
            prefix + "o_proj", spec.heads, latent.value_size, spec.traits.output_bias
        )

        self._latents = builder.buffer("latents", rank + rotary)
        sizes = {
            "query": key,
            "rotary": rotary,
            "into": rank,
            "read": rank,
            "values": latent.value_size,
        }
        self._by_head = [builder.buffer(name, heads, size) for name, size in sizes.items()]

    def write(self, x: Tensor, cache: LatentCache, batch: Batch) -> None:
        queries, rotary, *_ = (buffer[: len(x)] for buffer in self._by_head)
        latents = self._latent(self._latents, x)
        if self._compress:
            compressed, x = self._compress(self._compressed, x), self._normed[: len(x)]
            self._ops.add_norm(x, compressed, None, self._query_gain, _EPSILON)
        self._query(queries.flatten(1), x)
        self._rotary_query(rotary.flatten(1), x)
        self._kernels.latent_write(
            rotary, latents, self._cos_sin, self._gain, _EPSILON, cache, batch
        )

    def read(self, x: Tensor, cache: LatentCache, batch: Batch) -> Tensor:
        queries, rotary, into, read, values = (buffer[: len(x)] for buffer in self._by_head)
        self._kernels.head_linear(into, queries, self._into)
        self._kernels.latent_attention(read, into, rotary, cache, batch, self._scale)
        self._kernels.head_linear(values, read, self._out_of)
        return values.flatten(1)
