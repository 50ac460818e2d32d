"""The dense decoder that Llama, Qwen2 and Qwen3 share, written against the backend interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine.backends.interface import Backend, Batch, LayerCache
from engine.models.rope import cos_sin_table
from engine.models.spec import ModelSpec
from engine.models.weights import weight_reader


@dataclass(frozen=True)
class _Linear:
    weight: Any
    bias: torch.Tensor | None


@dataclass(frozen=True)
class _Layer:
    attention_gain: torch.Tensor
    qkv: _Linear
    head_gains: tuple[torch.Tensor, torch.Tensor] | None
    output: _Linear
    mlp_gain: torch.Tensor
    gate_up: _Linear
    down: _Linear


class DenseModel:
    def __init__(
        self, spec: ModelSpec, backend: Backend, positions: int, max_tokens: int, max_rows: int
    ) -> None:
        self._spec = spec
        self._backend = backend
        self._read = weight_reader(spec, backend.device)
        hidden, table = spec.hidden_size, (spec.vocab_size, spec.hidden_size)
        self._embedding = backend.prepare_weight(self._read("model.embed_tokens.weight", table))
        self._layers = [self._load_layer(f"model.layers.{i}.") for i in range(spec.layers)]
        self._final_gain = self._vector("model.norm.weight", hidden)
        self._head = self._embedding
        if not spec.tied_embeddings:
            self._head = backend.prepare_weight(self._read("lm_head.weight", table))
        self._cos_sin = cos_sin_table(spec.rope, spec.head_size, positions).to(backend.device)

        # Every step works in these buffers, so a captured step's addresses stay valid.
        def buffer(
            rows: int, width: int, dtype: torch.dtype = backend.activation_dtype
        ) -> torch.Tensor:
            return torch.empty(rows, width, dtype=dtype, device=backend.device)

        widths = [hidden, hidden, hidden, spec.qkv_width, spec.query_width]
        widths += [2 * spec.intermediate_size, spec.intermediate_size]
        self._token_buffers = [buffer(max_tokens, width) for width in widths]
        self._row_buffers = [buffer(max_rows, width) for width in (hidden, spec.query_width)]
        self.logits = buffer(max_rows, spec.vocab_size, torch.float32)

    def forward(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        layer_cached: Callable[[int], None],
        score: Callable[[torch.Tensor], None] | None = None,
    ) -> torch.Tensor:
        """Returns [sampling rows, vocab] logits, valid until the next step.

        `score` is first given every token's final state, to pass through `head`.
        """
        ops, epsilon = self._backend, self._spec.norm_epsilon
        tokens, rows = len(batch.token_ids), len(batch.logit_tokens)
        residual, x, delta, qkv, mixed, gate_up, gated = (b[:tokens] for b in self._token_buffers)

        ops.embed(residual, self._embedding, batch.token_ids)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            ops.add_norm(x, residual, delta if index else None, layer.attention_gain, epsilon)
            ops.linear(qkv, x, layer.qkv.weight, layer.qkv.bias)
            ops.rotary_write(qkv, self._cos_sin, layer.head_gains, epsilon, cache, batch)
            layer_cached(index)
            is_last = layer is self._layers[-1] and not score
            if is_last and not rows:
                return self.logits[:0]
            ops.attention(mixed, qkv, cache, batch, self._spec.head_size**-0.5)
            if is_last:  # From here on, nothing is cached: only the tokens that sample matter.
                kept_residual, kept_mixed = (b[:rows] for b in self._row_buffers)
                ops.select_rows(kept_residual, residual, batch.logit_tokens)
                ops.select_rows(kept_mixed, mixed, batch.logit_tokens)
                residual, mixed = kept_residual, kept_mixed
                x, delta, gate_up, gated = x[:rows], delta[:rows], gate_up[:rows], gated[:rows]
            ops.linear(delta, mixed, layer.output.weight, layer.output.bias)
            ops.add_norm(x, residual, delta, layer.mlp_gain, epsilon)
            ops.linear(gate_up, x, layer.gate_up.weight, layer.gate_up.bias)
            ops.gated_activation(gated, gate_up)
            ops.linear(delta, gated, layer.down.weight, layer.down.bias)

        ops.add_norm(x, residual, delta, self._final_gain, epsilon)
        if score:
            score(x)
            if not rows:
                return self.logits[:0]
            ops.select_rows(kept := self._row_buffers[0][:rows], x, batch.logit_tokens)
            x = kept
        return self.head(x)

    def head(self, states: torch.Tensor) -> torch.Tensor:
        """The logits of as many final states as a step has rows, valid until the next call."""
        self._backend.linear(logits := self.logits[: len(states)], states, self._head, None)
        return logits

    def _load_layer(self, prefix: str) -> _Layer:
        spec, traits = self._spec, self._spec.traits
        hidden, inner = spec.hidden_size, spec.intermediate_size
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        kv_width = spec.kv_heads * spec.head_size
        qkv = {"q_proj": spec.query_width, "k_proj": kv_width, "v_proj": kv_width}
        head_gains = None
        if traits.qk_norm:
            head_gains = (
                self._vector(attention + "q_norm.weight", spec.head_size),
                self._vector(attention + "k_norm.weight", spec.head_size),
            )
        return _Layer(
            attention_gain=self._vector(prefix + "input_layernorm.weight", hidden),
            qkv=self._linear(attention, qkv, hidden, traits.qkv_bias),
            head_gains=head_gains,
            output=self._linear(
                attention, {"o_proj": hidden}, spec.query_width, traits.output_bias
            ),
            mlp_gain=self._vector(prefix + "post_attention_layernorm.weight", hidden),
            gate_up=self._linear(
                mlp, {"gate_proj": inner, "up_proj": inner}, hidden, traits.mlp_bias
            ),
            down=self._linear(mlp, {"down_proj": hidden}, inner, traits.mlp_bias),
        )

    def _linear(self, prefix: str, parts: dict[str, int], depth: int, has_bias: bool) -> _Linear:
        """Several projections of one input, as one matrix."""
        weights = [self._read(f"{prefix}{name}.weight", (n, depth)) for name, n in parts.items()]
        bias = None
        if has_bias:
            bias = torch.cat([self._vector(f"{prefix}{name}.bias", n) for name, n in parts.items()])
        return _Linear(self._backend.prepare_weight(torch.cat(weights)), bias)

    def _vector(self, name: str, size: int) -> torch.Tensor:
        backend = self._backend
        return self._read(name, (size,)).to(backend.device, backend.activation_dtype, copy=True)
