"""The one decoder: a mixer and an MLP in each layer, as the model's spec calls for.

With several ranks, each holds a part of every layer, and the parts' results are summed. The first
rank alone holds the embedding and the output head, so the others never see a token.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.backends.interface import Backend, Batch
from engine.distributed.group import TpGroup
from engine.models.layers.attention import Attention
from engine.models.layers.builder import LayerBuilder, Mixer
from engine.models.layers.mla import Mla
from engine.models.layers.mlp import FusedMoe, Mlp
from engine.models.layers.ssm import Ssm
from engine.models.spec import ModelSpec


@dataclass(frozen=True)
class _Layer:
    mixer_gain: Tensor
    mixer: Mixer
    mlp: tuple[Tensor, Mlp | FusedMoe] | None  # With the gain of its norm.


def _load_layer(builder: LayerBuilder, index: int) -> _Layer:
    spec, prefix = builder.spec, f"{builder.spec.names.layers}.{index}."
    mixer: Mixer
    if spec.recurrence and index in spec.recurrence.layers:
        mixer = Ssm(builder, f"{prefix}{spec.recurrence.name}.", spec.recurrence)
    elif spec.latent:
        mixer = Mla(builder, prefix + "self_attn.", spec.latent)
    else:
        mixer = Attention(builder, prefix + "self_attn.")
    mlp: Mlp | FusedMoe | None = None
    if spec.experts and index in spec.experts.layers:
        mlp = FusedMoe(builder, prefix + "mlp.", spec.experts)
    elif spec.intermediate_size:
        mlp = Mlp(builder, prefix + "mlp.", spec.intermediate_size)

    def gain(name: str) -> Tensor:
        return builder.gain(prefix + name, spec.hidden_size)

    normed = (gain("post_attention_layernorm"), mlp) if mlp else None
    return _Layer(gain(spec.names.mixer_norm), mixer, normed)


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend,
        group: TpGroup,
        positions: int,
        max_tokens: int,
        max_samples: int,
    ) -> None:
        builder = LayerBuilder(spec, backend, group.rank, group.size, positions, max_tokens)
        self._epsilon, self._backend, self._group = spec.norm_epsilon, backend, group
        hidden, table = spec.hidden_size, (spec.vocab_size, spec.hidden_size)
        if group.rank == 0:
            self._embedding = backend.prepare_weight(
                builder.read(f"{spec.names.embedding}.weight", table)
            )
            self._final_gain = builder.gain(spec.names.final_norm, hidden)
            self._head = self._embedding
            if not spec.tied_embeddings:
                self._head = backend.prepare_weight(builder.read("lm_head.weight", table))
        self._layers = [_load_layer(builder, index) for index in range(spec.layers)]
        self._token_buffers = [builder.buffer(name, hidden) for name in ("residual", "x", "delta")]
        empty = functools.partial(torch.empty, max_samples, device=backend.device)
        widths = hidden, self._layers[-1].mixer.output.depth
        self._row_buffers = [empty(width, dtype=backend.activation_dtype) for width in widths]
        self.logits = empty(builder.shard.vocab_size, dtype=torch.float32)

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Any],
        layer_cached: Callable[[int], None],
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Returns [sampling rows, vocab] logits, valid until the next step.

        `score` is first given every token's final state, to pass through `head`.
        """
        ops, epsilon, group = self._backend, self._epsilon, self._group
        tokens, rows, is_alone = len(batch.token_ids), len(batch.logit_tokens), group.size == 1
        residual, x, delta = (buffer[:tokens] for buffer in self._token_buffers)
        kept_residual, kept_mixed = (buffer[:rows] for buffer in self._row_buffers)

        if group.rank == 0:
            ops.embed(residual, self._embedding, batch.token_ids)
        self._among_ranks(group.broadcast, residual)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            ops.add_norm(x, residual, delta if index else None, layer.mixer_gain, epsilon)
            layer.mixer.write(x, cache, batch)
            is_last = layer is self._layers[-1] and not score
            if is_alone:
                layer_cached(index)
                if is_last and not rows:
                    return self.logits[:0]
            mixed = layer.mixer.read(x, cache, batch)
            if is_last and rows:  # Nothing more is cached: only the tokens that sample matter.
                ops.select_rows(kept_residual, residual, batch.logit_tokens)
                ops.select_rows(kept_mixed, mixed, batch.logit_tokens)
                residual, mixed, x, delta = kept_residual, kept_mixed, x[:rows], delta[:rows]
            self._among_ranks(group.all_reduce, layer.mixer.output(delta, mixed))
            if not is_alone:
                layer_cached(index)  # Only a sum shows that every rank has written its part.
            if layer.mlp:
                ops.add_norm(x, residual, delta, layer.mlp[0], epsilon)
                layer.mlp[1](delta, x)
                self._among_ranks(group.all_reduce, delta)
        if group.rank or not (rows or score):
            return self.logits[:0]

        ops.add_norm(x, residual, delta, self._final_gain, epsilon)
        if score:
            score(x)
            if not rows:
                return self.logits[:0]
            ops.select_rows(kept_residual, x, batch.logit_tokens)
        return self.head(kept_residual if score else x)

    def head(self, states: Tensor) -> Tensor:
        """The logits of as many final states as a step has samples, valid until the next call."""
        self._backend.linear(logits := self.logits[: len(states)], states, self._head, None)
        return logits

    def _among_ranks(self, collective: Callable[[Tensor], None], tensor: Tensor) -> None:
        if self._group.size > 1:
            self._backend.host_call(functools.partial(collective, tensor))
