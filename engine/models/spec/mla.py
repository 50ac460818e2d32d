"""Multi-head latent attention, which caches one latent for each token."""

import functools
from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, LatentSpec
from engine.models.spec.mixer import RopeSpec, vector_problems
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec


class MlaSpec(SublayerSpec, frozen=True, tag="mla"):
    """Multi-head latent attention."""

    heads: int
    kv_lora_rank: int  # The latent has this size.
    q_lora_rank: int | None  # With None, queries are not compressed.
    key_size: int  # This leaves out the key's rotary part, whose size is the rope's.
    value_size: int
    rope: RopeSpec
    is_interleaved: bool  # Whether rotary pairs are neighbours.
    scale: float
    has_bias: bool = False
    # The two inner norms have this epsilon, whatever the config gives the others.
    latent_norm: NormSpec = NormSpec("kv_a_layernorm", 1e-6)
    query_norm: NormSpec = NormSpec("q_a_layernorm", 1e-6)

    @property
    def output_size(self) -> int:
        return self.heads * self.value_size

    def caches(self, dtype: CacheDtype) -> tuple[LatentSpec]:
        return (LatentSpec(self.kv_lora_rank, self.rope.size, dtype),)

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        query_rows = self.heads * (self.key_size + self.rope.size)
        sensitive = functools.partial(MatrixSpec, is_sensitive=True)
        queries = {"q_proj": sensitive(query_rows, hidden)}
        if self.q_lora_rank is not None:
            queries = {
                "q_a_proj": sensitive(self.q_lora_rank, hidden, self.has_bias),
                "q_b_proj": sensitive(query_rows, self.q_lora_rank),
            }
        return queries | {
            "kv_a_proj_with_mqa": sensitive(
                self.kv_lora_rank + self.rope.size, hidden, self.has_bias
            ),
            "kv_b_proj": sensitive(
                self.heads * (self.key_size + self.value_size),
                self.kv_lora_rank,
                dense_rows=self.heads * self.key_size,
            ),
            "o_proj": MatrixSpec(hidden, self.output_size, self.has_bias),
        }

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        yield f"{self.latent_norm.name}.weight"
        if self.q_lora_rank is not None:
            yield f"{self.query_norm.name}.weight"

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        buffers = {
            "latents": BufferSpec((self.kv_lora_rank + self.rope.size,)),
            "queries": BufferSpec((self.heads, self.key_size)),
            "rotary_queries": BufferSpec((self.heads, self.rope.size)),
            "latent_queries": BufferSpec((self.heads, self.kv_lora_rank)),
            "latent_values": BufferSpec((self.heads, self.kv_lora_rank)),
            "values": BufferSpec((self.heads, self.value_size)),
        }
        if self.q_lora_rank is not None:
            buffers["compressed"] = buffers["normed"] = BufferSpec((self.q_lora_rank,))
        return buffers

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"attention heads": self.heads}

    def problems(self) -> Iterator[str]:
        yield from vector_problems("a kv_lora_rank", self.kv_lora_rank, 512)
        yield from vector_problems("a qk_rope_head_dim", self.rope.size, 128)

    def features(self) -> set[Feature]:
        return {"mla"}
