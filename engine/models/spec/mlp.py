"""The MLP, which is also what an expert is. Each rank has some of its columns."""

from typing import Self

from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.activation import SWIGLU, Activation
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, SublayerSpec


class MlpSpec(SublayerSpec, frozen=True, tag="mlp"):
    inner_size: int
    has_bias: bool = False
    activation: Activation = SWIGLU
    # One matrix may hold both inputs of a gated activation, with the gate's rows first.
    input_names: tuple[str, ...] = ("gate_proj", "up_proj")
    output_name: str = "down_proj"
    is_interleaved: bool = False  # In that one matrix, the gate has every other row instead.

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        rows = self.activation.inputs * self.inner_size // len(self.input_names)
        inputs = dict.fromkeys(self.input_names, MatrixSpec(rows, hidden, self.has_bias))
        return inputs | {self.output_name: MatrixSpec(hidden, self.inner_size, self.has_bias)}

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        inner, inputs = self.inner_size, self.activation.inputs
        return {"gate_up": BufferSpec((inputs * inner,)), "gated": BufferSpec((inner,))}

    def shard(self, ranks: int) -> Self:
        return replace(self, inner_size=self.inner_size // ranks)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"MLP columns": self.inner_size}

    def features(self) -> set[Feature]:
        return set() if self.activation == SWIGLU else {"elementwise"}
