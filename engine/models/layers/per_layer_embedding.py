"""Gemma 4's per-layer embeddings, which end each layer with a term that depends on the token."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from engine.backends.arguments import Norm
from engine.models.layers.base import Linear
from engine.models.layers.builder import ModelBuilder
from engine.models.spec import PerLayerEmbeddingSpec
from engine.models.spec.per_layer_embedding import GATE, OUTPUT, PROJECTION, TABLE
from engine.quantization.weight import Weight


@dataclass(frozen=True)
class _OfLayer:
    table: Any
    projection: Linear
    gate: Linear
    output: Linear
    output_norm: Norm


class PerLayerEmbedding:
    """Kernels take only contiguous tensors, so each layer has its own part of the two tables."""

    def __init__(self, builder: ModelBuilder, spec: PerLayerEmbeddingSpec) -> None:
        hidden, prefixes = builder.spec.hidden_size, builder.spec.layer_prefixes
        self._backend, self._spec = builder.backend, spec
        self._buffers = {n: builder.buffer(n, each) for n, each in spec.buffers(hidden).items()}
        matrices = spec.matrices(hidden, prefixes)

        def read(name: str) -> Weight:
            matrix = matrices[name]
            shape, rows = (matrix.rows, matrix.columns), range(matrix.rows)
            return builder.checkpoint.read_weight(f"{name}.weight", shape, rows, matrix.is_dense)

        def linear(weight: Weight) -> Linear:
            return Linear(builder.backend.matmul, builder.prepare(weight), None)

        table, projection, self._layers = read(TABLE), read(PROJECTION), []
        for index, prefix in enumerate(prefixes):
            part = range(index * spec.size, (index + 1) * spec.size)
            layer = _OfLayer(
                table=builder.prepare(table.select_columns(part)),
                projection=linear(projection.select_rows(part)),
                gate=linear(read(prefix + GATE)),
                output=linear(read(prefix + OUTPUT)),
                output_norm=builder.norm(prefix, spec.output_norm, hidden),
            )
            self._layers.append(layer)
        # The model divides the projection by sqrt(hidden), which its norm feels only in epsilon.
        norm = builder.norm("", spec.projection_norm, spec.size)
        self._projection_norm = replace(norm, epsilon=norm.epsilon * hidden)

    def embedded(self, tokens: int) -> Tensor:
        """Returns the buffer that must hold the model's own embeddings throughout a step."""
        return self._buffers["embedded"][:tokens]

    def __call__(self, out: Tensor, residual: Tensor, token_ids: Tensor, index: int) -> None:
        """Writes what layer `index` adds to `residual`."""
        ops, buffers, layer = self._backend.ops, self._buffers, self._layers[index]
        projected = layer.projection(buffers["layer_projected"], self.embedded(len(out)))
        ops.add_norm(projected, projected, None, self._projection_norm)
        inputs = buffers["layer_embedded"][: len(out)]
        self._backend.matmul.embed(inputs, layer.table, token_ids)
        ops.scale_add(inputs, self._spec.size**0.5)
        ops.scale_add(inputs, 0.5**0.5, projected)

        gated = projected  # That buffer is free again.
        ops.activate(gated, layer.gate(buffers["layer_gates"], residual), self._spec.activation)
        ops.multiply(gated, inputs)
        ops.add_norm(out, layer.output(out, gated), None, layer.output_norm)
