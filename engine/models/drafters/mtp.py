"""Multi-token prediction: a layer of the model's own checkpoint, between its embedding and head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.models.decoder import Decoder
from engine.models.drafters.fused_layer import FusedLayer
from engine.models.layers.builder import ModelBuilder
from engine.models.spec.fusion import MtpSpec


class Mtp:
    reads_hidden_states = True

    def __init__(
        self, builder: ModelBuilder, spec: MtpSpec, target: Decoder, max_samples: int
    ) -> None:
        self._ops, self._target = builder.backend.ops, target
        self._layer = FusedLayer(builder, max_samples)
        self._project = self._layer.projection(spec.projection_name)
        self._embedding_norm, self._hidden_norm = (
            builder.norm("", norm, builder.spec.hidden_size) for norm in spec.norms
        )

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        self._layer.resize_buffers(max_tokens, max_samples)

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        is_first: bool,
    ) -> Tensor:
        layer, target, tokens = self._layer, self._target, len(batch.token_ids)
        states = target.hidden_states[:tokens] if is_first else layer.last_states(tokens, True)
        stream = layer.stream(tokens)
        target.vocabulary.embed(stream.residual, batch.token_ids)
        self._ops.add_norm(stream.x, stream.residual, None, self._embedding_norm)
        self._ops.add_norm(stream.delta, states, None, self._hidden_norm)
        self._project(stream.residual, layer.side_by_side(stream.x, stream.delta))
        normed = layer.run(stream, stream.normed(layer.mixer_norm), caches, batch, layer_cached)
        return target.logits[:0] if normed is None else target.head(normed)
