"""Grouped-query attention over paged keys and values."""

import torch
from torch import Tensor

from engine.backends.interface import Batch, LayerCache
from engine.models.layers.builder import LayerBuilder


class Attention:
    def __init__(self, builder: LayerBuilder, prefix: str) -> None:
        spec, traits, size = builder.spec, builder.spec.traits, builder.spec.head_size
        self._ops, self._cos_sin = builder.backend, builder.cos_sin
        self._epsilon, self._scale = spec.norm_epsilon, size**-0.5

        def heads(name: str, count: int, rows: int) -> Tensor:
            shape, part = (count * rows, spec.hidden_size), builder.part(count, rows)
            weight = builder.rows(prefix + name, shape, part, traits.qkv_bias)
            return weight.reshape(-1, rows, weight.shape[1])

        queries = heads("q_proj", spec.heads, size * (1 + traits.output_gate))
        keys, values = (heads(name, spec.kv_heads, size) for name in ("k_proj", "v_proj"))
        # The kernel pairs a head's halves. Rotary pairs are moved to match, and the rest get the
        # angle 0. Queries and keys move alike, so their products stay the same.
        half, rest = spec.rotary_size // 2, torch.arange(spec.rotary_size, size).view(2, -1)
        order = torch.cat([torch.arange(2 * half).view(2, -1), rest], dim=1).flatten()
        parts = [queries[:, order], keys[:, order], values]
        self._qkv = builder.linear([part.flatten(0, 1) for part in parts], traits.qkv_bias)
        self._gains = None
        if traits.qk_norm:
            query_gain, key_gain = (
                builder.gain(prefix + n, size)[order] for n in ("q_norm", "k_norm")
            )
            self._gains = query_gain, key_gain
        self.output = builder.output(prefix + "o_proj", spec.heads, size, traits.output_bias)
        self._projected = builder.buffer("qkv", builder.shard.qkv_width)
        self._mixed = builder.buffer("mixed", builder.shard.query_width)
        self._gate = None
        if traits.output_gate:
            self._gate = builder.linear([queries[:, size:].flatten(0, 1)], traits.qkv_bias)
            self._gates, self._kernels = (
                builder.buffer("gates", builder.shard.query_width),
                builder.kernels,
            )

    def write(self, x: Tensor, cache: LayerCache, batch: Batch) -> None:
        qkv = self._qkv(self._projected, x)
        self._ops.rotary_write(qkv, self._cos_sin, self._gains, self._epsilon, cache, batch)

    def read(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        mixed = self._mixed[: len(x)]
        self._ops.attention(mixed, self._projected[: len(x)], cache, batch, self._scale)
        if self._gate:
            self._kernels.sigmoid_gate(mixed, self._gate(self._gates, x))
        return mixed
