"""The indexer of sparse attention, which chooses the tokens that each token attends to.

Every rank holds all of it. Their inputs are equal, so they choose alike without a collective.
"""

from torch import Tensor

from engine.backends.arguments import Batch, IndexerOptions, LatentCache
from engine.models.layers.builder import SublayerBuilder
from engine.models.spec.mla import IndexerSpec, MlaSpec


class Indexer:
    def __init__(self, builder: SublayerBuilder[MlaSpec], spec: IndexerSpec) -> None:
        self._kernels, self._buffers = builder.backend.attention, builder.buffers()
        self._query, self._key, self._weight = (
            builder.linear(builder.matrix(f"indexer.{name}"))
            for name in ("wq_b", "wk", "weights_proj")
        )
        bias = builder.tensor(f"{spec.key_norm.name}.bias", (spec.head_size,))
        self._options = IndexerOptions(
            cos_sin=builder.model.cos_sin(builder.own.rope),
            is_interleaved=spec.is_interleaved,
            key_norm=builder.norm(spec.key_norm, spec.head_size),
            key_bias=builder.model.on_device(bias),
        )

    def write(self, x: Tensor, compressed: Tensor, cache: LatentCache, batch: Batch) -> None:
        """`compressed` is what the layer's own queries are projected from."""
        queries = self._buffers["index_queries"][: len(x)]
        self._query(queries.flatten(1), compressed)
        keys = self._key(self._buffers["index_keys"], x)
        self._kernels.index_write(queries, keys, cache, batch, self._options)

    def choose(self, chosen: Tensor, x: Tensor, cache: LatentCache, batch: Batch) -> None:
        """The model also scales its scores by positive constants, which change no choice."""
        queries = self._buffers["index_queries"][: len(x)]
        weights = self._weight(self._buffers["index_weights"], x)
        self._kernels.choose_tokens(chosen, queries, weights, cache, batch)
