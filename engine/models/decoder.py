"""The decoder that serves every built-in architecture, built from the model's layer specs.

With several ranks, each holds a part of every layer, and an all-reduce adds their results up. The
first rank alone holds the embedding and the output head, so the others never see a token.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from torch import Tensor

from engine.backends.arguments import Batch, Cache, Norm
from engine.backends.base import Backend
from engine.models.interface import Collectives
from engine.models.layers.attention import Attention
from engine.models.layers.base import FeedForward, Mixer
from engine.models.layers.builder import ModelBuilder, SublayerBuilder
from engine.models.layers.mla import Mla
from engine.models.layers.mlp import FusedMoe, Mlp
from engine.models.layers.ssm import Ssm
from engine.models.spec import (
    AttentionSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    SsmSpec,
    SublayerSpec,
)

log = logging.getLogger(__name__)

# The class that computes each kind of sublayer.
_SUBLAYERS: Mapping[type[SublayerSpec], Callable[[SublayerBuilder[Any]], Any]] = MappingProxyType(
    {AttentionSpec: Attention, MlaSpec: Mla, SsmSpec: Ssm, MlpSpec: Mlp, MoeSpec: FusedMoe}
)


@dataclass(frozen=True)
class _Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp: tuple[Norm, FeedForward] | None
    caches: tuple[int, ...]  # The layer's indices among the model's caches.


def _load_layers(builder: ModelBuilder, spec: ModelSpec) -> list[_Layer]:
    layers, cache_indices, hidden = [], itertools.count(), spec.hidden_size
    for index, layer in enumerate(spec.layers):
        prefix = f"{spec.layers_name}.{index}."
        mixer, *mlps = (
            _SUBLAYERS[type(b)](SublayerBuilder(builder, prefix, b)) for b in layer.sublayers
        )
        mlp = (builder.norm(prefix, layer.mlp_norm, hidden), mlps[0]) if layer.mlp_norm else None
        caches = tuple(next(cache_indices) for _ in layer.mixer.caches(spec.cache_dtype))
        layers.append(_Layer(builder.norm(prefix, layer.mixer_norm, hidden), mixer, mlp, caches))
    return layers


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        group: Collectives,
        max_positions: int,
        max_tokens: int,
        max_samples: int,
    ) -> None:
        self._backend, self._group = backend, group
        builder = ModelBuilder(spec, backend, group.rank, group.size, max_positions, max_tokens)
        own = spec.shard(group.rank, group.size)
        if own.has_embeddings:
            inventory = builder.checkpoint.inventory
            for warning in inventory.warnings():
                log.warning("%s", warning)
            embedding, head = inventory.table_names()
            self._embedding = builder.table(embedding)
            self._head = self._embedding if head == embedding else builder.table(head)
            self._final_norm = builder.norm("", spec.final_norm, spec.hidden_size)
        self._layers = _load_layers(builder, spec)
        self._token_buffers = [builder.buffer(*named) for named in own.token_buffers.items()]
        self._kept_residual, self._kept_mixed, self.logits = (
            builder.allocate(max_samples, buffer) for buffer in own.sample_buffers.values()
        )
        self._all_token_buffers = builder.token_buffers

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        by_sample = self._kept_residual, self._kept_mixed, self.logits
        for rows, buffers in ((max_tokens, self._all_token_buffers), (max_samples, by_sample)):
            for buffer in buffers:  # The layers hold these very tensors.
                buffer.data = buffer.new_empty(rows, *buffer.shape[1:])

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        ops, group = self._backend.ops, self._group
        tokens, rows, is_alone = len(batch.token_ids), len(batch.logit_tokens), group.size == 1
        residual, x, delta = (buffer[:tokens] for buffer in self._token_buffers)
        kept_residual, kept_mixed = self._kept_residual[:rows], self._kept_mixed[:rows]

        if group.rank == 0:
            self._backend.matmul.embed(residual, self._embedding, batch.token_ids)
        self._among_ranks(group.broadcast, residual)
        for index, layer in enumerate(self._layers):
            own_caches = [caches[at] for at in layer.caches]
            ops.add_norm(x, residual, delta if index else None, layer.mixer_norm)
            layer.mixer.write(x, own_caches, batch)
            is_last = layer is self._layers[-1] and not score
            if is_alone:
                for at in layer.caches:
                    layer_cached(at)
                if is_last and not rows:
                    return self.logits[:0]
            mixed = layer.mixer.read(x, own_caches, batch)
            if is_last and rows:  # Nothing more is cached, so only the tokens that sample matter.
                ops.select_rows(kept_residual, residual, batch.logit_tokens)
                ops.select_rows(kept_mixed, mixed, batch.logit_tokens)
                residual, mixed, x, delta = kept_residual, kept_mixed, x[:rows], delta[:rows]
            self._among_ranks(group.all_reduce, layer.mixer.output(delta, mixed))
            if not is_alone:  # Only the all-reduce proves that every rank has written its part.
                for at in layer.caches:
                    layer_cached(at)
            if layer.mlp:
                norm, mlp = layer.mlp
                ops.add_norm(x, residual, delta, norm)
                mlp(delta, x)
                self._among_ranks(group.all_reduce, delta)
        if group.rank or not (rows or score):
            return self.logits[:0]

        ops.add_norm(x, residual, delta, self._final_norm)
        if score:
            score(x)
            if not rows:
                return self.logits[:0]
            ops.select_rows(kept_residual, x, batch.logit_tokens)
        return self.head(kept_residual if score else x)

    def head(self, states: Tensor) -> Tensor:
        self._backend.matmul.linear(logits := self.logits[: len(states)], states, self._head, None)
        return logits

    def _among_ranks(self, collective: Callable[[Tensor], None], tensor: Tensor) -> None:
        if self._group.size > 1:
            self._backend.runtime.host_call(functools.partial(collective, tensor))
