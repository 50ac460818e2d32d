"""Grouped-query attention over paged keys and values."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.backends.arguments import AttentionOptions, Batch, LayerCache
from engine.models.layers.base import Matrix, concat
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.images.bidirectional import attend_both_ways
from engine.models.spec import AttentionSpec, NormSpec


def _projections(builder: SublayerBuilder[AttentionSpec]) -> list[Matrix]:
    """Reads this rank's rows of the queries, and of the keys and values if the layer has any."""
    whole, own = builder.whole, builder.own
    if whole.is_fused:
        keys_at, values_at = whole.output_size, whole.output_size + whole.kv_size
        parts = (
            builder.part(whole.output_size, own.output_size),
            builder.part(whole.kv_size, own.kv_size, keys_at),
            builder.part(whole.kv_size, own.kv_size, values_at),
        )
        return [builder.matrix("qkv_proj", rows) for rows in parts]
    kv_names = ("k_proj", "k_proj" if whole.keys_are_values else "v_proj") if whole.kv_size else ()
    return [builder.matrix(name) for name in ("q_proj", *kv_names)]


def _options(builder: SublayerBuilder[AttentionSpec]) -> AttentionOptions:
    spec, model = builder.own, builder.model
    options = AttentionOptions(
        scale=spec.scale or spec.head_size**-0.5,
        cos_sin=model.cos_sin(spec.rope),
        soft_cap=spec.soft_cap,
        norms_values=spec.norms_values,
        query_scales=model.query_scales(spec.query_scaling) if spec.query_scaling else None,
        queries_only=not spec.kv_size,
    )
    if spec.qk_norms and not spec.norms_all_heads:
        query_norm = builder.norm(spec.qk_norms[0], spec.head_size)
        key_norm = builder.norm(spec.qk_norms[1], spec.head_size) if spec.kv_size else query_norm
        weights = query_norm.weight, key_norm.weight
        options = replace(options, qk_norm_weights=weights, qk_norm_epsilon=key_norm.epsilon)
    if spec.has_sinks:
        heads = builder.whole.heads
        sinks = builder.tensor("sinks", (heads,), builder.part(heads, spec.heads), is_exact=True)
        options = replace(options, sinks=model.on_device(sinks, torch.float32))
    return options


class _NormOverHeads:
    """Norms all of a token's queries as one vector, and its keys too, though ranks divide them."""

    def __init__(
        self, builder: SublayerBuilder[AttentionSpec], specs: tuple[NormSpec, NormSpec]
    ) -> None:
        whole, own = builder.whole, builder.own
        self._ops, self._collectives = builder.backend.ops, builder.model.collectives
        self._squares = builder.buffers()["squares"]
        self._columns = range(own.output_size), range(own.output_size, own.qkv_size - own.kv_size)
        self._norms = [
            builder.model.norm(builder.prefix, spec, size, builder.part(size, len(columns)))
            for spec, size, columns in zip(
                specs, (whole.output_size, whole.kv_size), self._columns, strict=True
            )
        ]

    def __call__(self, qkv: Tensor) -> None:
        squares = self._squares[: len(qkv)].view(2, -1, 1)  # One all-reduce serves both.
        for own_squares, columns in zip(squares, self._columns, strict=True):
            self._ops.sum_squares(own_squares, qkv, columns)
        self._collectives.all_reduce(squares)
        for total, columns, norm in zip(squares, self._columns, self._norms, strict=True):
            # A KV head that several ranks hold is in the sum that many times, and so in the count.
            count = len(columns) * self._collectives.group.size
            self._ops.norm_by_squares(qkv, columns, total, count, norm)


class Attention:
    """A Mixer: `write` and `read` are the two halves of its forward pass."""

    def __init__(self, builder: SublayerBuilder[AttentionSpec]) -> None:
        spec = builder.own
        self._backend, self._buffers = builder.backend, builder.buffers()
        queries, *keys_and_values = _projections(builder)
        self._gate = self._norm = None
        if spec.output_gate:
            queries, gates = queries.split_heads(spec.heads, spec.head_size)
            self._gate = builder.linear(gates)
        self._qkv = builder.linear(concat([queries, *keys_and_values]))
        self.output = builder.linear(builder.matrix(spec.output_name))
        if spec.qk_norms and spec.norms_all_heads:
            self._norm = _NormOverHeads(builder, spec.qk_norms)
        self._cache = spec.attended_cache(builder.model.spec.cache_dtype)
        self._options = self._backend.attention.prepare_layer(self._cache, _options(builder))
        vision = builder.model.spec.vision
        self._has_mrope = builder.model.mrope is not None
        self._is_bidirectional = bool(vision and vision.bidirectional_tokens)

    def write(self, x: Tensor, caches: Sequence[LayerCache], batch: Batch) -> None:
        qkv, batch = self._qkv(self._buffers["qkv"], x), batch.for_cache(self._cache)
        if self._norm:
            self._norm(qkv)
        if self._has_mrope:
            assert batch.rope_positions is not None
            batch = replace(batch, positions=batch.rope_positions)
        self._backend.attention.rotary_write(qkv, caches[0], batch, self._options)

    def read(self, x: Tensor, caches: Sequence[LayerCache], batch: Batch) -> Tensor:
        qkv, mixed = self._buffers["qkv"][: len(x)], self._buffers["mixed"][: len(x)]
        batch = batch.for_cache(self._cache)
        self._backend.attention.paged_attention(mixed, qkv, caches[0], batch, self._options)
        for span in batch.images.spans if batch.images and self._is_bidirectional else ():
            attend_both_ways(self._backend, mixed, qkv, caches[0], batch, span, self._options.scale)
        if self._gate:
            self._backend.ops.sigmoid_gate(mixed, self._gate(self._buffers["gates"], x))
        return mixed
