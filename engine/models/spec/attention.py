"""Grouped-query attention, with the options that set one family's apart from another's."""

from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, KVSpec
from engine.models.spec.mixer import RopeSpec, vector_problems
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec


class QueryScaling(msgspec.Struct, frozen=True):
    """A query is multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


class AttentionSpec(SublayerSpec, frozen=True, tag="attention"):
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    output_gate: bool = False  # In q_proj, each head is followed by a gate for its output.
    window: int | None = None  # See KVSpec.
    scale: float | None = None  # With None, it is 1 / sqrt(head_size).
    soft_cap: float | None = None
    has_sinks: bool = False
    query_scaling: QueryScaling | None = None
    norms_all_heads: bool = False  # Each of `qk_norms` spans all heads, and not one at a time.
    norms_values: bool = False
    keys_are_values: bool = False  # There is no v_proj, and k_proj serves in its place.
    # If it is set, the layer has only queries, and attends to the cache of that earlier layer.
    cache_layer: int | None = None
    is_fused: bool = False  # The checkpoint has the three projections in one qkv_proj.
    output_name: str = "o_proj"
    input_size: int | None = None  # It is set where that is not the hidden size, as in EAGLE-3.

    @property
    def output_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        """The width of the keys that this layer projects, and of its values."""
        return self.kv_heads * self.head_size if self.cache_layer is None else 0

    @property
    def qkv_size(self) -> int:
        return self.output_size + 2 * self.kv_size

    def attended_cache(self, dtype: CacheDtype) -> KVSpec:
        return KVSpec(self.kv_heads, self.head_size, dtype, self.window)

    def caches(self, dtype: CacheDtype) -> tuple[KVSpec, ...]:
        return (self.attended_cache(dtype),) if self.kv_size else ()

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        def projection(rows: int, copies: int = 1) -> MatrixSpec:
            columns = self.input_size or hidden
            return MatrixSpec(rows, columns, self.qkv_bias, is_sensitive=True, copies=copies)

        output = {self.output_name: MatrixSpec(hidden, self.output_size, self.output_bias)}
        if self.is_fused:
            return {"qkv_proj": projection(self.qkv_size)} | output
        query_rows = 2 * self.output_size if self.output_gate else self.output_size
        inputs = {"q_proj": projection(query_rows)}
        if self.kv_size and self.keys_are_values:
            inputs["k_proj"] = projection(self.kv_size, copies=2)
        elif self.kv_size:
            inputs["k_proj"] = inputs["v_proj"] = projection(self.kv_size)
        return inputs | output

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        if self.qk_norms:
            norms = self.qk_norms if self.kv_size else self.qk_norms[:1]
            yield from (f"{norm.name}.weight" for norm in norms)
        if self.has_sinks:
            yield "sinks"

    def spare_modules(self) -> tuple[str, ...]:
        return () if self.kv_size else ("k_proj", "v_proj", "k_norm")

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        buffers = {"qkv": BufferSpec((self.qkv_size,)), "mixed": BufferSpec((self.output_size,))}
        if self.norms_all_heads:
            buffers["squares"] = BufferSpec((2,), "float32")
        return buffers | {"gates": buffers["mixed"]} if self.output_gate else buffers

    def shard(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        if ranks % self.kv_heads == 0:  # Several ranks then hold each KV head.
            return {"attention heads": self.heads}
        return {"attention heads": self.heads, "KV heads": self.kv_heads}

    def problems(self) -> Iterator[str]:
        yield from vector_problems("a head size", self.head_size, 512)
        if self.heads % self.kv_heads:
            yield f"{self.heads} attention heads over {self.kv_heads} KV heads"
        if self.rope.size > self.head_size or self.rope.size % 2:
            yield f"a partial_rotary_factor that rotates {self.rope.size} of {self.head_size}"

    def features(self) -> set[Feature]:
        is_plain = self.rope.size and self.kv_size and not (self.norms_values or self.query_scaling)
        uses: dict[Feature, object] = {
            "attention_gate": self.output_gate,
            "partial_rope": 0 < self.rope.size < self.head_size,
            "attention_sinks": self.has_sinks,
            "attention_soft_cap": self.soft_cap,
            "rotary_options": not is_plain,
            "elementwise": self.norms_all_heads,
        }
        return {feature for feature, is_used in uses.items() if is_used}
