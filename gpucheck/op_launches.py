"""Launches the kernels beyond a dense model's at real models' sizes, on tensors without data.

Whole models would also compile the dense kernels again at each one's widths, which takes longer.
"""

import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    ExpertWork,
    LatentCache,
    MlaOptions,
    Norm,
    Penalties,
    Sampling,
    ScanWeights,
    StateCache,
)
from engine.backends.base import Backend
from engine.models.spec import AttentionSpec, Dtype, MlaSpec, MoeSpec, SsmSpec
from gpucheck.shapes import ARCHITECTURES, BLOCK_SIZE, GLM_4_5_EXPERTS, QWEN3_8B


class _Step:
    def __init__(self, backend: Backend, rows: int, tokens: int) -> None:
        self._backend, self._tokens = backend, tokens
        by_token, by_row = self._ints(tokens), self._ints(rows)
        self._batch = Batch(
            token_ids=by_token,
            feed_rows=by_token,
            positions=by_token,
            slots=by_token,
            query_starts=self._ints(rows + 1),
            lengths=by_row,
            block_tables=self._ints(rows, 2048),
            logit_tokens=by_row,
            states=by_row,
        )

    def _values(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._backend.options.dtype, device=self._backend.device)

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._backend.device)

    def _ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._backend.device)

    def experts(self, spec: MoeSpec, hidden: int) -> None:
        backend, tokens, inner = self._backend, self._tokens, spec.expert.inner_size
        ids, weights = self._ints(tokens, spec.chosen), self._floats(tokens, spec.chosen)
        bias = self._floats(spec.count) if spec.has_routing_bias else None
        backend.ops.route(ids, weights, self._floats(tokens, spec.count), bias, spec.routing)
        x = self._values(tokens, hidden)
        if spec.shared_gate:
            backend.ops.sigmoid_gate(x, self._values(tokens, 1))
            backend.ops.sigmoid_gate(x, x)
        stacks = (
            self._values(spec.count, 2 * inner, hidden),
            self._values(spec.count, hidden, inner),
        )
        work = ExpertWork(*(self._values(*ids.shape, size) for size in (2 * inner, inner, hidden)))
        backend.matmul.run_experts(x, x, stacks, ids, weights, work, spec.shared is not None)

    def latent_attention(self, layer: MlaSpec, dtype: Dtype) -> None:
        kernels, tokens, (spec,) = self._backend.attention, self._tokens, layer.caches(dtype)
        width = spec.rank + spec.rotary_size
        cache = LatentCache(spec, self._values(1 << 18, BLOCK_SIZE, width))
        queries = self._values(tokens, layer.heads, spec.rank)
        rotary = self._values(tokens, layer.heads, spec.rotary_size)
        options = MlaOptions(
            scale=layer.scale,
            cos_sin=self._floats(4096, spec.rotary_size),
            is_interleaved=layer.is_interleaved,
            latent_norm=Norm(self._values(spec.rank), 1e-6),
        )
        kernels.latent_write(rotary, self._values(tokens, width), cache, self._batch, options)
        kernels.latent_attention(queries, queries, rotary, cache, self._batch, options)

    def partial_rope(self, layer: AttentionSpec, dtype: Dtype) -> None:
        kernels, weight = self._backend.attention, self._values(layer.head_size)
        cache = kernels.allocate_cache(layer.caches(dtype)[0], 1 << 18, BLOCK_SIZE)
        cos_sin = self._floats(4096, layer.rope.size)
        options = AttentionOptions(scale=1, cos_sin=cos_sin, qk_norm_weights=(weight, weight))
        qkv = self._values(self._tokens, layer.qkv_size)
        kernels.rotary_write(qkv, cache, self._batch, options)

    def sampling(self, vocab: int) -> None:
        """Launches the sampler's kernels with every optional input."""
        samples = len(self._batch.logit_tokens)
        logits, ints, floats = (
            self._floats(samples, vocab),
            self._ints(samples),
            self._floats(samples),
        )
        penalties = Penalties(self._ints(256, vocab), ints, ints, floats, floats, floats, floats)
        self._backend.sampler.penalize(logits, self._batch, penalties)
        sampling = Sampling(floats, ints, floats, self._ints(samples, 2), skips=ints)
        self._backend.sampler.sample(ints, logits, sampling)

    def recurrence(self, layer: SsmSpec) -> None:
        backend, tokens, spec = self._backend, self._tokens, layer.state
        cache = StateCache(
            spec,
            self._floats(256, spec.taps - 1, spec.channels),
            self._floats(256, spec.heads, spec.key_size, spec.value_size),
        )
        x, taps = self._values(tokens, spec.channels), self._floats(spec.taps, spec.channels)
        backend.ops.convolve(x, x, taps, taps[0] if layer.is_mamba else None, cache, self._batch)
        out, by_head = self._values(tokens, spec.heads * spec.value_size), self._floats(spec.heads)
        weights = ScanWeights(by_head, by_head, by_head if layer.is_mamba else None, (0, 1e30))
        gates = self._floats(tokens, spec.heads * (1 if layer.is_mamba else 2))
        backend.ops.scan(out, x.view(tokens, spec.groups, -1), gates, weights, cache, self._batch)
        size = out.shape[1] // (spec.groups if layer.is_mamba else spec.heads)
        backend.ops.gated_norm(out, out, Norm(out[0], 1e-6), size, layer.is_mamba)


def launch_other_kernels(backend: Backend, dtype: Dtype, rows: int, tokens: int) -> None:
    step = _Step(backend, rows, tokens)
    step.sampling(QWEN3_8B.vocab_size)
    step.experts(GLM_4_5_EXPERTS, 5120)
    for model in ARCHITECTURES:
        for sublayer in model.sublayers:
            match sublayer:
                case MoeSpec():
                    step.experts(sublayer, model.hidden_size)
                case SsmSpec():
                    step.recurrence(sublayer)
                case MlaSpec():
                    step.latent_attention(sublayer, dtype)
                case AttentionSpec():
                    step.partial_rope(sublayer, dtype)
