"""The decoder that serves every built-in architecture, built from the model's layer specs.

With several ranks, each holds a part of every layer, and an all-reduce adds their results up. The
first rank alone gets the logits.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.backends.base import Backend
from engine.distributed.expert_parallel import ExpertParallel
from engine.models.interface import Collectives
from engine.models.layers.base import resize
from engine.models.layers.builder import ModelBuilder
from engine.models.layers.decoder_layer import DecoderLayer, Stream
from engine.models.layers.images.inputs import ImageInputs
from engine.models.layers.per_layer_embedding import PerLayerEmbedding
from engine.models.layers.vocabulary import Vocabulary
from engine.models.spec import AttentionSpec, ModelSpec

log = logging.getLogger(__name__)


class _CacheUse(NamedTuple):
    """A layer's indices among the model's caches."""

    written: tuple[int, ...]
    read: tuple[int, ...]


def _cache_uses(spec: ModelSpec) -> list[_CacheUse]:
    uses: list[_CacheUse] = []
    indices = itertools.count()
    for layer in spec.layers:
        written = tuple(next(indices) for _ in layer.caches(spec.cache_dtype))
        owner = layer.mixer.cache_layer if isinstance(layer.mixer, AttentionSpec) else None
        uses.append(_CacheUse(written, written if owner is None else uses[owner].written))
    return uses


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        group: Collectives,
        max_positions: int,
        max_tokens: int,
        max_samples: int,
        experts: ExpertParallel | None = None,
    ) -> None:
        builder = ModelBuilder(spec, backend, group, max_positions, max_tokens, experts)
        self._spec, self._backend, self._group = spec, backend, group
        self._collectives, self._per_layer_embedding = builder.collectives, None
        self.lora, self._images = builder.lora, ImageInputs(builder) if spec.vision else None
        own = spec.shard(group.rank, group.size)
        inventory = builder.checkpoint.inventory
        for warning in inventory.warnings() if own.is_first_rank else ():
            log.warning("%s", warning)
        self.vocabulary = Vocabulary(builder, own, inventory.table_names(), max_samples)
        self.logits = self.vocabulary.sample_buffers["logits"]
        self._final_norm = builder.norm("", spec.final_norm, spec.hidden_size)
        if spec.per_layer_embedding and own.is_first_rank:
            self._per_layer_embedding = PerLayerEmbedding(builder, spec.per_layer_embedding)
        self._tapped_layers = spec.drafter.tapped_layers if spec.drafter else ()
        self._gives_states = bool(spec.drafter and spec.drafter.model.fusion)
        # Other groups' tokens need this rank's experts in every layer, so it cannot stop early.
        self._may_stop_early = experts is None and not self._gives_states
        named_layers = zip(spec.layer_prefixes, spec.layers, strict=True)
        self._layers = [DecoderLayer(builder, prefix, layer) for prefix, layer in named_layers]
        self._cache_uses = _cache_uses(spec)
        self._last_writer = max(index for index, use in enumerate(self._cache_uses) if use.written)
        self._last_mixer = max(index for index, layer in enumerate(spec.layers) if layer.mixer)
        buffers = {name: builder.buffer(name, each) for name, each in own.token_buffers.items()}
        self._token_buffers = buffers["residual"], buffers["x"], buffers["delta"]
        # After a step, a drafter finds each token's tapped states here, or else its final one.
        self.hidden_states = buffers.get("tapped", buffers["x"])
        self._kept_residual, self._kept_mixed = (
            builder.allocate(max_samples, buffer) for buffer in own.sample_buffers.values()
        )
        self._all_token_buffers = builder.token_buffers

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        by_sample = self._kept_residual, self._kept_mixed, *self.vocabulary.sample_buffers.values()
        resize(self._all_token_buffers, max_tokens)
        resize(by_sample, max_samples)
        if self._images:
            self._images.resize(max_tokens)

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        rows, is_alone = len(batch.logit_tokens), self._group.size == 1
        # After the last mixer only the tokens that sample matter. Per-layer embeddings are looked
        # up for whole steps, so a model that has them keeps every token.
        keeps_all = bool(score or self._spec.per_layer_embedding or self._gives_states)
        stream, deepstack_layers = self._embed(batch.token_ids), 0
        if self._images and batch.images:
            self._images.embed(stream.residual, batch.images)
            deepstack_layers = self._images.deepstack_layers
            keeps_all |= deepstack_layers > self._last_mixer
        if self.lora:
            self.lora.select(batch.lora_slots)
        for index, (layer, use) in enumerate(zip(self._layers, self._cache_uses, strict=True)):
            if index in self._tapped_layers:
                self._tap(stream, index)
            if layer.mixer:
                x, own_caches = stream.normed(layer.mixer_norm), [caches[at] for at in use.read]
                layer.mixer.write(x, own_caches, batch)
                is_done = (
                    index == self._last_writer and self._may_stop_early and not (rows or score)
                )
                if is_alone:
                    for at in use.written:
                        layer_cached(at)
                    if is_done:
                        return self.logits[:0]
                mixed = layer.mixer.read(x, own_caches, batch)
                if index == self._last_mixer and rows and not keeps_all:
                    stream, mixed = self._keep_samples(stream, mixed, batch.logit_tokens)
                    if self.lora:
                        self.lora.select(batch.sample_lora_slots)
                layer.add_mixed(stream, mixed)
                if not is_alone:  # Only the all-reduce proves that every rank has written its part.
                    for at in use.written:
                        layer_cached(at)
                    if is_done:
                        return self.logits[:0]
            layer.add_mlp(stream)
            if index < deepstack_layers and self._images and batch.images:
                self._images.add_to_output(stream.residual, batch.images, index)
            if self._spec.per_layer_embedding:
                self._add_per_layer_embedding(stream, batch.token_ids, index)
            if layer.scalar != 1:
                stream.summed(layer.scalar)
        if len(self._layers) in self._tapped_layers:
            self._tap(stream, len(self._layers))
        if not (rows or score or self._gives_states):
            return self.logits[:0]

        states = stream.normed(self._final_norm)
        if score:
            score(states)
        if not rows:
            return self.logits[:0]
        if keeps_all:
            self._backend.ops.select_rows(self._kept_residual[:rows], states, batch.logit_tokens)
            states = self._kept_residual[:rows]
        return self.head(states)

    def head(self, states: Tensor) -> Tensor:
        return self.vocabulary.head(states)

    def _embed(self, token_ids: Tensor) -> Stream:
        residual, x, delta = (buffer[: len(token_ids)] for buffer in self._token_buffers)
        self.vocabulary.embed(residual, token_ids)
        if per_layer := self._per_layer_embedding:
            kept = per_layer.embedded(len(token_ids))
            self._backend.runtime.host_call(lambda: kept.copy_(residual))
        return Stream(self._backend.ops, residual, x, delta)

    def _tap(self, stream: Stream, layer: int) -> None:
        """Copies a layer's input for the drafter. The stream stays as it is, to round as usual."""
        size, call = self._spec.hidden_size, self._backend.runtime.host_call
        parts = self.hidden_states[: len(stream.residual)].split(size, 1)
        for part in (p for p, at in zip(parts, self._tapped_layers, strict=True) if at == layer):
            if stream.has_delta:
                call(functools.partial(torch.add, stream.residual, stream.delta, out=part))
            else:
                call(functools.partial(part.copy_, stream.residual))

    def _keep_samples(self, stream: Stream, mixed: Tensor, tokens: Tensor) -> tuple[Stream, Tensor]:
        ops, rows = self._backend.ops, len(tokens)
        ops.select_rows(residual := self._kept_residual[:rows], stream.residual, tokens)
        ops.select_rows(kept_mixed := self._kept_mixed[:rows], mixed, tokens)
        return Stream(ops, residual, stream.x[:rows], stream.delta[:rows]), kept_mixed

    def _add_per_layer_embedding(self, stream: Stream, token_ids: Tensor, index: int) -> None:
        residual = stream.summed()
        if self._per_layer_embedding:
            self._per_layer_embedding(stream.delta, residual, token_ids, index)
        self._collectives.broadcast(stream.delta)
        stream.has_delta = True
