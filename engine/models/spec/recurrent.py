"""The mixers that keep a state of a fixed size for each sequence."""

from collections import Counter
from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, StateSpec
from engine.models.spec.mixer import vector_problems
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, SublayerSpec


def _tap_problems(state: StateSpec) -> Iterator[str]:
    if not 2 <= state.taps <= 8:
        yield f"a convolution over {state.taps} tokens (not 2 to 8)"


def _shard_state(state: StateSpec, ranks: int) -> StateSpec:
    return replace(state, groups=state.groups // ranks, heads=state.heads // ranks)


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
        return replace(self, state=_shard_state(self.state, ranks))

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"groups of recurrent heads": self.state.groups}

    def problems(self) -> Iterator[str]:
        state = self.state
        yield from vector_problems("a state's key size", state.key_size, 256)
        yield from vector_problems("a state's value size", state.value_size, 256)
        if state.heads % state.groups:
            yield f"{state.heads} recurrent heads in {state.groups} groups"
        yield from _tap_problems(state)

    def features(self) -> set[Feature]:
        return {"ssm"}


class ShortConvSpec(SublayerSpec, frozen=True, tag="short_conv"):
    """LFM2's mixer. in_proj gives b, c and x, and the result is c * convolution(b * x)."""

    state: StateSpec  # Its groups have no meaning but as the parts that ranks divide.
    has_bias: bool = False

    @property
    def output_size(self) -> int:
        return self.state.channels

    def caches(self, dtype: CacheDtype) -> tuple[StateSpec]:
        return (self.state,)

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        return {
            "in_proj": MatrixSpec(3 * self.output_size, hidden, self.has_bias),
            "out_proj": MatrixSpec(hidden, self.output_size, self.has_bias),
        }

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        yield from ("conv.weight", "conv.bias") if self.has_bias else ("conv.weight",)

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        return dict.fromkeys(("projected", "gates", "mixed"), BufferSpec((self.output_size,)))

    def shard(self, ranks: int) -> Self:
        return replace(self, state=_shard_state(self.state, ranks))

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"groups of convolution channels": self.state.groups}

    def problems(self) -> Iterator[str]:
        yield from vector_problems("a convolution's group size", self.state.value_size, 512)
        yield from _tap_problems(self.state)

    def features(self) -> set[Feature]:
        return {"short_convolution", "elementwise"}
