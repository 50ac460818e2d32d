"""Multi-head latent attention. Keys and values are never expanded.

Instead, each head's query is taken into the latent's space, and its result back out of it.
"""

from collections.abc import Sequence

from torch import Tensor

from engine.backends.arguments import Batch, LatentCache, MlaOptions
from engine.models.layers.builder import SublayerBuilder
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

    def write(self, x: Tensor, caches: Sequence[LatentCache], batch: Batch) -> None:
        buffers = self._buffers
        latents = self._latent(buffers["latents"], x)
        if self._compress:
            compressed, x = self._compress(buffers["compressed"], x), buffers["normed"][: len(x)]
            self._backend.ops.add_norm(x, compressed, None, self._query_norm)
        rotary = buffers["rotary_queries"][: len(x)]
        self._query(buffers["queries"].flatten(1), x)
        self._rotary_query(rotary.flatten(1), x)
        self._backend.attention.latent_write(rotary, latents, caches[0], batch, self._options)

    def read(self, x: Tensor, caches: Sequence[LatentCache], batch: Batch) -> Tensor:
        names = ("queries", "rotary_queries", "latent_queries", "latent_values", "values")
        queries, rotary, latent_queries, latent_values, values = (
            self._buffers[name][: len(x)] for name in names
        )
        self._backend.matmul.head_linear(latent_queries, queries, self._to_latent)
        self._backend.attention.latent_attention(
            latent_values, latent_queries, rotary, caches[0], batch, self._options
        )
        self._backend.matmul.head_linear(values, latent_values, self._to_values)
        return values.flatten(1)
