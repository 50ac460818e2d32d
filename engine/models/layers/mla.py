"""Multi-head latent attention. It expands no keys or values, unless a prefill option says so.

Instead, each head's query is taken into the latent's space, and its result back out of it.
"""

from collections.abc import Sequence

from torch import Tensor

from engine.backends.arguments import Batch, LatentCache, MlaOptions
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.expanded_latents import ExpandedLatents
from engine.models.layers.indexer import Indexer
from engine.models.spec import MlaSpec
from engine.quantization.weight import Weight


class Mla:
    """A Mixer: `write` and `read` are the two halves of its forward pass."""

    def __init__(self, builder: SublayerBuilder[MlaSpec]) -> None:
        spec = builder.own
        self._backend, self._buffers = builder.backend, builder.buffers()
        self._compress = None
        if spec.q_lora_rank is not None:
            self._compress = builder.linear(builder.matrix("q_a_proj"))
            self._query_norm = builder.norm(spec.query_norm, spec.q_lora_rank)
        queries = builder.matrix("q_b_proj" if self._compress else "q_proj")
        self._query, self._rotary_query = map(
            builder.linear, queries.split_heads(spec.heads, spec.key_size)
        )
        self._latent = builder.linear(builder.matrix("kv_a_proj_with_mqa"))

        keys, _ = builder.matrix("kv_b_proj", is_dense=True).split_heads(spec.heads, spec.key_size)
        _, values = builder.matrix("kv_b_proj").split_heads(spec.heads, spec.key_size)

        def of_head(weight: Weight, head: int) -> Weight:
            size = weight.shape[0] // spec.heads
            return weight.select_rows(range(head * size, (head + 1) * size))

        self._to_latent = builder.stack(spec.heads, lambda h: of_head(keys.weight, h).transposed())
        self._to_values = builder.stack(spec.heads, lambda h: of_head(values.weight, h))
        self.output = builder.linear(builder.matrix("o_proj"))
        self._options = MlaOptions(
            scale=spec.scale,
            cos_sin=builder.model.cos_sin(spec.rope),
            is_interleaved=spec.is_interleaved,
            latent_norm=builder.norm(spec.latent_norm, spec.kv_lora_rank),
        )
        self._indexer = Indexer(builder, spec.indexer) if spec.indexer else None
        self._expanded = ExpandedLatents(builder, keys, values) if spec.expands_latents else None

    def write(self, x: Tensor, caches: Sequence[LatentCache], batch: Batch) -> None:
        buffers = self._buffers
        latents = self._latent(buffers["latents"], x)
        if self._compress:
            compressed, normed = (
                self._compress(buffers["compressed"], x),
                buffers["normed"][: len(x)],
            )
            self._backend.ops.add_norm(normed, compressed, None, self._query_norm)
            if self._indexer:
                self._indexer.write(x, normed, caches[1], batch)
            x = normed
        rotary = buffers["rotary_queries"][: len(x)]
        self._query(buffers["queries"].flatten(1), x)
        self._rotary_query(rotary.flatten(1), x)
        self._backend.attention.latent_write(rotary, latents, caches[0], batch, self._options)

    def read(self, x: Tensor, caches: Sequence[LatentCache], batch: Batch) -> Tensor:
        names = ("values", "queries", "rotary_queries")
        values, queries, rotary = (self._buffers[name][: len(x)] for name in names)
        if self._indexer:
            self._indexer.choose(self._buffers["chosen_slots"][: len(x)], x, caches[1], batch)
        if self._expanded and batch.has_prompts:
            self._expanded(self._attend, values, queries, rotary, caches[0], batch)
        else:
            self._attend(values, queries, rotary, caches[0], batch)
        return values.flatten(1)

    def _attend(
        self, values: Tensor, queries: Tensor, rotary: Tensor, cache: LatentCache, batch: Batch
    ) -> None:
        buffers, kernels, tokens = self._buffers, self._backend.attention, len(queries)
        mixed, absorbed = buffers["latent_values"][:tokens], buffers["latent_queries"][:tokens]
        self._backend.matmul.head_linear(absorbed, queries, self._to_latent)
        if "chosen_slots" in buffers:
            chosen = buffers["chosen_slots"][:tokens]
            kernels.sparse_attention(mixed, absorbed, rotary, chosen, cache, batch, self._options)
        else:
            kernels.latent_attention(mixed, absorbed, rotary, cache, batch, self._options)
        self._backend.matmul.head_linear(values, mixed, self._to_values)
