"""Multi-head latent attention, which caches one latent for each token, and its indexer."""

import functools
from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, LatentSpec
from engine.models.spec.mixer import RopeSpec, vector_problems
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec


class IndexerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """It scores every earlier token by a small key of its own. Ranks do not divide it."""

    heads: int
    head_size: int  # The start of a head is rotated, by the layer's rope.
    is_interleaved: bool
    key_norm: NormSpec = NormSpec("indexer.k_norm", 1e-6)  # It is a layer norm, with a bias.

    def matrices(self, hidden: int, q_lora_rank: int) -> dict[str, MatrixSpec]:
        query_rows = self.heads * self.head_size
        return {
            "indexer.wq_b": MatrixSpec(query_rows, q_lora_rank, is_sensitive=True),
            "indexer.wk": MatrixSpec(self.head_size, hidden, is_sensitive=True),
            "indexer.weights_proj": MatrixSpec(self.heads, hidden, dense_rows=self.heads),
        }

    def buffers(self) -> dict[str, BufferSpec]:
        return {
            "index_queries": BufferSpec((self.heads, self.head_size)),
            "index_keys": BufferSpec((self.head_size,)),
            "index_weights": BufferSpec((self.heads,), "float32"),
        }

    def problems(self, rope: RopeSpec) -> Iterator[str]:
        yield from vector_problems("an index_head_dim", self.head_size, 256)
        if self.head_size < rope.size:
            yield f"an index_head_dim of {self.head_size}, below the qk_rope_head_dim"
        if self.heads > 128:
            yield f"{self.heads} indexer heads (more than 128)"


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
    # With this, attention is sparse: a token attends only to so many, which an indexer chooses.
    top_k: int | None = None
    indexer: IndexerSpec | None = None  # A sparse layer without one reuses the latest choice.
    expands_latents: bool = False  # Whether a prompt attends to keys and values instead.

    @property
    def output_size(self) -> int:
        return self.heads * self.value_size

    def caches(self, dtype: CacheDtype) -> tuple[LatentSpec, ...]:
        latents = LatentSpec(self.kv_lora_rank, self.rope.size, dtype)
        if self.indexer:
            return latents, LatentSpec(self.indexer.head_size, 0, dtype)
        return (latents,)

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        query_rows = self.heads * (self.key_size + self.rope.size)
        sensitive = functools.partial(MatrixSpec, is_sensitive=True)
        queries = {"q_proj": sensitive(query_rows, hidden)}
        if self.q_lora_rank is not None:
            queries = {
                "q_a_proj": sensitive(self.q_lora_rank, hidden, self.has_bias),
                "q_b_proj": sensitive(query_rows, self.q_lora_rank),
                **(self.indexer.matrices(hidden, self.q_lora_rank) if self.indexer else {}),
            }
        return queries | {
            "kv_a_proj_with_mqa": sensitive(
                self.kv_lora_rank + self.rope.size, hidden, self.has_bias
            ),
            "kv_b_proj": sensitive(
                self.heads * (self.key_size + self.value_size),
                self.kv_lora_rank,
                dense_rows=self.heads * self.key_size,
                copies=2 if self.expands_latents else 1,  # Expanding needs another layout.
            ),
            "o_proj": MatrixSpec(hidden, self.output_size, self.has_bias),
        }

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        yield f"{self.latent_norm.name}.weight"
        if self.q_lora_rank is not None:
            yield f"{self.query_norm.name}.weight"
        if self.indexer:
            yield from (f"{self.indexer.key_norm.name}.{kind}" for kind in ("weight", "bias"))

    def spare_modules(self) -> tuple[str, ...]:
        """A checkpoint may store an indexer even for the layers that reuse a choice."""
        return ("indexer",) if self.top_k and not self.indexer else ()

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
        if self.top_k:  # Layers share this buffer, which is how a choice reaches the later ones.
            buffers["chosen_slots"] = BufferSpec((self.top_k,), "int32")
        return buffers | self.indexer.buffers() if self.indexer else buffers

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"attention heads": self.heads}

    def problems(self) -> Iterator[str]:
        yield from vector_problems("a kv_lora_rank", self.kv_lora_rank, 512)
        yield from vector_problems("a qk_rope_head_dim", self.rope.size, 128)
        if self.indexer:
            yield from self.indexer.problems(self.rope)

    def features(self) -> set[Feature]:
        return {"mla", "sparse_attention"} if self.top_k else {"mla"}
