"""Grouped-query attention over paged keys and values."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from engine.backends.arguments import AttentionOptions, Batch, LayerCache
from engine.models.layers.base import concat
from engine.models.layers.builder import SublayerBuilder
from engine.models.spec import AttentionSpec


class Attention:
    """A Mixer: `write` and `read` are the two halves of its forward pass."""

    def __init__(self, builder: SublayerBuilder[AttentionSpec]) -> None:
        spec, size = builder.own, builder.own.head_size
        self._backend, self._buffers = builder.backend, builder.buffers()
        queries, self._gate = builder.matrix("q_proj"), None
        if spec.output_gate:
            queries, gates = queries.split_heads(spec.heads, size)
            self._gate = builder.linear(gates)
        keys, values = builder.matrix("k_proj"), builder.matrix("v_proj")
        self._qkv = builder.linear(concat([queries, keys, values]))
        self.output = builder.linear(builder.matrix("o_proj"))

        options = AttentionOptions(scale=size**-0.5, cos_sin=builder.model.cos_sin(spec.rope))
        if spec.qk_norms:
            query_norm, key_norm = (builder.norm(norm, size) for norm in spec.qk_norms)
            weights = query_norm.weight, key_norm.weight
            options = replace(options, qk_norm_weights=weights, qk_norm_epsilon=key_norm.epsilon)
        (cache,) = spec.caches(builder.model.spec.cache_dtype)
        self._options = self._backend.attention.prepare_layer(cache, options)

    def write(self, x: Tensor, caches: Sequence[LayerCache], batch: Batch) -> None:
        qkv = self._qkv(self._buffers["qkv"], x)
        self._backend.attention.rotary_write(qkv, caches[0], batch, self._options)

    def read(self, x: Tensor, caches: Sequence[LayerCache], batch: Batch) -> Tensor:
        qkv, mixed = self._buffers["qkv"][: len(x)], self._buffers["mixed"][: len(x)]
        self._backend.attention.paged_attention(mixed, qkv, caches[0], batch, self._options)
        if self._gate:
            self._backend.ops.sigmoid_gate(mixed, self._gate(self._buffers["gates"], x))
        return mixed
