"""EAGLE-3: a layer that was trained apart, on the states of several of the model's layers."""

from collections.abc import Callable, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.errors import ConfigError
from engine.models.decoder import Decoder
from engine.models.drafters.fused_layer import FusedLayer
from engine.models.layers.builder import ModelBuilder
from engine.models.layers.vocabulary import Vocabulary
from engine.models.spec.fusion import Eagle3Spec


class Eagle3:
    reads_hidden_states = True

    def __init__(
        self, builder: ModelBuilder, spec: Eagle3Spec, target: Decoder, max_samples: int
    ) -> None:
        self._spec, self._backend, self._target = spec, builder.backend, target
        self._layer = layer = FusedLayer(builder, max_samples)
        self._project = layer.projection("model.fc")
        self._hidden_norm = builder.norm("", spec.hidden_norm, layer.own.hidden_size)
        self._input_norm = spec.input_norm and builder.norm("", spec.input_norm, spec.tapped_size)

        def table(name: str, rows: int, samples: int) -> Vocabulary:
            # The plan allows for a table that a checkpoint turns out to share with the model.
            is_absent = builder.spec.folder and not builder.checkpoint.inventory.find_matrix(name)
            fits = rows == layer.own.vocab_size and layer.own.hidden_size == spec.target_hidden_size
            if not rows or (is_absent and fits):
                return target.vocabulary
            own = replace(layer.own, vocab_size=rows, fusion=None)
            return Vocabulary(builder, own, (name, name), samples)

        self._embedding = table("model.embed_tokens.weight", spec.embedding_rows, 0)
        self._head = table("lm_head.weight", spec.head_rows, max_samples)
        self._target_ids = _target_ids(builder, spec.head_rows) if spec.maps_ids else None

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        own = {} if self._head is self._target.vocabulary else self._head.sample_buffers
        self._layer.resize_buffers(max_tokens, max_samples, *own.values())

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        is_first: bool,
    ) -> Tensor:
        layer, ops, tokens = self._layer, self._backend.ops, len(batch.token_ids)
        stream = layer.stream(tokens)
        self._embedding.embed(stream.residual, batch.token_ids)
        embedded = stream.normed(layer.mixer_norm)
        if is_first:
            tapped = self._target.hidden_states[:tokens]
            if self._input_norm:
                ops.add_norm(tapped, tapped, None, self._input_norm)
            self._project(stream.residual, tapped)
        else:
            states = layer.last_states(tokens, self._spec.norms_output)
            ops.select_rows(stream.residual, states, batch.logit_tokens)
        hidden = stream.residual if self._spec.norms_residual else stream.delta
        ops.add_norm(hidden, stream.residual, None, self._hidden_norm)
        normed = layer.run(
            stream, layer.side_by_side(embedded, hidden), caches, batch, layer_cached
        )
        return self._target.logits[:0] if normed is None else self._logits(normed)

    def _logits(self, normed: Tensor) -> Tensor:
        """Sampling noise goes by a token's id, so the logits take their ids' places."""
        own, ids = self._head.head(normed), self._target_ids
        if ids is None or not len(own):
            return own
        logits = self._target.logits[: len(own)]
        self._backend.runtime.host_call(lambda: logits.fill_(-torch.inf).index_copy_(1, ids, own))
        return logits


def _target_ids(builder: ModelBuilder, count: int) -> Tensor:
    ids = torch.arange(count) + builder.checkpoint.read_integers("d2t", count)
    if ids.min() < 0 or ids.max() >= builder.spec.vocab_size:
        raise ConfigError("decode.speculative_config.model: its d2t leads outside the vocabulary")
    return ids.to(builder.backend.device)
