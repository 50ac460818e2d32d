"""The mixers, in which a layer's tokens meet: attention and recurrence. mla.py has a third."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, KVSpec, StateSpec
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec


class RopeScaling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The field names are those of `rope_parameters` in config.json."""

    rope_type: Literal["linear", "llama3", "yarn"]
    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class RopeSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    size: int  # The first so many elements of a head are rotated.
    theta: float
    scaling: RopeScaling | None = None


def vector_problems(name: str, size: int, most: int) -> Iterator[str]:
    if size % 16 or not 0 < size <= most:
        yield f"{name} of {size} (not a multiple of 16 up to {most})"


class AttentionSpec(SublayerSpec, frozen=True, tag="attention"):
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    output_gate: bool = False  # In q_proj, each head is followed by a gate for its output.

    @property
    def output_size(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def caches(self, dtype: CacheDtype) -> tuple[KVSpec]:
        return (KVSpec(self.kv_heads, self.head_size, dtype),)

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        query_rows = 2 * self.output_size if self.output_gate else self.output_size
        kv = MatrixSpec(self.kv_heads * self.head_size, hidden, self.qkv_bias, is_sensitive=True)
        return {
            "q_proj": MatrixSpec(query_rows, hidden, self.qkv_bias, is_sensitive=True),
            "k_proj": kv,
            "v_proj": kv,
            "o_proj": MatrixSpec(hidden, self.output_size, self.output_bias),
        }

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        yield from (f"{norm.name}.weight" for norm in self.qk_norms or ())

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        buffers = {"qkv": BufferSpec((self.qkv_size,)), "mixed": BufferSpec((self.output_size,))}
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
        if not 0 < self.rope.size <= self.head_size or self.rope.size % 2:
            yield f"a partial_rotary_factor that rotates {self.rope.size} of {self.head_size}"

    def features(self) -> set[Feature]:
        features: set[Feature] = {"attention_gate"} if self.output_gate else set()
        return features | {"partial_rope"} if self.rope.size < self.head_size else features


class Rows(msgspec.Struct, frozen=True, array_like=True):
    """Where a tensor keeps one projection: group g has `size` rows from first + g * stride."""

    tensor: str
    first: int
    stride: int
    size: int

    def of_group(self, group: int) -> range:
        start = self.first + group * self.stride
        return range(start, start + self.size)


def rows_in_turn(tensor: str, groups: int, *sizes: int) -> tuple[Rows, ...]:
    """Describes a tensor that holds whole projections one after another. Sizes are one group's."""
    return tuple(Rows(tensor, groups * sum(sizes[:i]), size, size) for i, size in enumerate(sizes))


class SsmSpec(SublayerSpec, frozen=True, tag="ssm"):
    """A short convolution and a scan: Mamba 2, or a gated delta net."""

    state: StateSpec
    qkv: tuple[Rows, ...]  # The projections of the queries, the keys and the values.
    convolved: tuple[Rows, ...]  # The convolution's channels for the same three.
    gate: Rows
    steps: tuple[Rows, ...]  # The step sizes, and under the delta rule then the write strengths.
    norm_epsilon: float
    is_mamba: bool = False
    has_bias: bool = False
    convolution_has_bias: bool = False
    step_limits: tuple[float, float] = (0.0, 1e30)

    @property
    def output_size(self) -> int:
        return self.state.heads * self.state.value_size

    def caches(self, dtype: CacheDtype) -> tuple[StateSpec]:
        return (self.state,)

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        totals: Counter[str] = Counter()
        for rows in (*self.qkv, self.gate, *self.steps):
            totals[rows.tensor] += self.state.groups * rows.size
        steps: Counter[str] = Counter()
        for rows in self.steps:
            steps[rows.tensor] += self.state.groups * rows.size
        inputs = {
            n: MatrixSpec(total, hidden, self.has_bias, steps[n]) for n, total in totals.items()
        }
        return inputs | {"out_proj": MatrixSpec(hidden, self.output_size, self.has_bias)}

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        yield from ("A_log", "dt_bias", "norm.weight")
        kinds = ("weight", "bias") if self.convolution_has_bias else ("weight",)
        yield from {f"{rows.tensor}.{kind}" for rows in self.convolved for kind in kinds}
        if self.is_mamba:
            yield "D"

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        return {
            "projected": BufferSpec((self.state.channels,)),
            "convolved": BufferSpec((self.state.channels,)),
            "steps": BufferSpec((len(self.steps) * self.state.heads,), "float32"),
            "mixed": BufferSpec((self.output_size,)),
            "gates": BufferSpec((self.output_size,)),
        }

    def shard(self, ranks: int) -> Self:
        groups, heads = self.state.groups // ranks, self.state.heads // ranks
        return replace(self, state=replace(self.state, groups=groups, heads=heads))

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"groups of recurrent heads": self.state.groups}

    def problems(self) -> Iterator[str]:
        state = self.state
        yield from vector_problems("a state's key size", state.key_size, 256)
        yield from vector_problems("a state's value size", state.value_size, 256)
        if state.heads % state.groups:
            yield f"{state.heads} recurrent heads in {state.groups} groups"
        if not 2 <= state.taps <= 8:
            yield f"a convolution over {state.taps} tokens (not 2 to 8)"

    def features(self) -> set[Feature]:
        return {"ssm"}
