"""Gemma 4's per-layer embeddings: every layer has a small embedding of its own for each token."""

from collections.abc import Iterator

import msgspec

from engine.models.spec.activation import Activation
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec

# Each of these two holds the parts of all layers side by side.
TABLE, PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
# Each layer has these two.
GATE, OUTPUT = "per_layer_input_gate", "per_layer_projection"


class PerLayerEmbeddingSpec(msgspec.Struct, frozen=True):
    """It needs the tokens, so only the rank that holds the model's embedding has it."""

    size: int
    vocab_size: int
    activation: Activation
    projection_norm: NormSpec
    output_norm: NormSpec  # Each layer has its own.

    def matrices(self, hidden: int, layers: list[str]) -> dict[str, MatrixSpec]:
        """`layers` has the prefix of each layer's names."""
        width = len(layers) * self.size
        matrices = {
            TABLE: MatrixSpec(self.vocab_size, width, dense_rows=self.vocab_size),
            PROJECTION: MatrixSpec(width, hidden),
        }
        for prefix in layers:
            matrices[prefix + GATE] = MatrixSpec(self.size, hidden)
            matrices[prefix + OUTPUT] = MatrixSpec(hidden, self.size)
        return matrices

    def tensor_names(self, hidden: int, layers: list[str]) -> Iterator[str]:
        norms = (self.projection_norm.name, *(prefix + self.output_norm.name for prefix in layers))
        return (f"{name}.weight" for name in (*self.matrices(hidden, layers), *norms))

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        narrow = ("layer_embedded", "layer_projected", "layer_gates")
        return dict.fromkeys(narrow, BufferSpec((self.size,))) | {"embedded": BufferSpec((hidden,))}
