"""Launches the kernels beyond a dense model's at real models' sizes, on tensors without data.

Whole models would also compile the dense kernels again at each one's widths, which takes longer.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    ExpertWork,
    IndexerOptions,
    LatentCache,
    LoraWeights,
    MlaOptions,
    Norm,
    Penalties,
    Sampling,
    ScanWeights,
    StateCache,
)
from engine.backends.base import Backend
from engine.models.spec import (
    Activation,
    AttentionSpec,
    CacheDtype,
    Dtype,
    KVSpec,
    LatentSpec,
    MlaSpec,
    MoeSpec,
    SsmSpec,
)
from engine.quantization.rounding import quantize
from gpucheck.paged import attention_options
from gpucheck.quantized import SCHEMES
from gpucheck.shapes import (
    ARCHITECTURES,
    BLOCK_SIZE,
    GLM_4_5_EXPERTS,
    QWEN3_8B,
    SPARSE_MLA,
    qwen_attention,
)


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
            first_states=by_row,
            saved_states=by_token,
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
        backend.ops.sum_choices(x, work.outputs, weights)

    def dense(self, outputs: int, depth: int) -> None:
        out, x = self._values(self._tokens, outputs), self._values(self._tokens, depth)
        self._backend.matmul.linear(out, x, self._values(outputs, depth), None)

    def attention(self, layer: AttentionSpec, dtype: CacheDtype) -> None:
        kernels, qkv = self._backend.attention, self._values(self._tokens, layer.qkv_size)
        cache = kernels.allocate_cache(layer.caches(dtype)[0], 1 << 18, BLOCK_SIZE)
        out = self._values(self._tokens, layer.output_size)
        kernels.paged_attention(out, qkv, cache, self._batch, attention_options(1))

    def quantized(self, name: str, outputs: int, depth: int, experts: int = 0) -> None:
        """Multiplies by one matrix of a scheme, or runs so many experts."""
        matmul, tokens, x = self._backend.matmul, self._tokens, self._values(self._tokens, depth)

        def stack(count: int, rows: int, columns: int) -> Any:
            weight = quantize(self._values(rows, columns), SCHEMES[name])
            if name == "nvfp4":
                weight = dataclasses.replace(weight, row_scales=self._floats(rows))
            if name == "act_order":
                weight = dataclasses.replace(weight, scattered_groups=weight.column_groups)
            return matmul.prepare_stack(count, lambda _: weight)

        if not experts:
            matrix = stack(1, outputs, depth)
            matmul.linear(self._values(tokens, outputs), x, matrix, None)
            if name == "int8":
                matmul.embed(x, matrix, self._batch.token_ids)
            return
        stacks = stack(experts, 2 * outputs, depth), stack(experts, depth, outputs)
        work = ExpertWork(*(self._values(tokens, 8, n) for n in (2 * outputs, outputs, depth)))
        matmul.run_experts(
            x, x, stacks, self._ints(tokens, 8), self._floats(tokens, 8), work, False
        )

    def lora(self, depth: int, *part_ends: int) -> None:
        parts, width, tokens = len(part_ends), part_ends[-1], self._tokens
        a, b = self._values(8, parts, 16, depth), self._values(8, 16, width)
        weights = LoraWeights(a, b, self._ints(8, parts), part_ends)
        out, x = self._values(tokens, width), self._values(tokens, depth)
        self._backend.matmul.add_lora(out, x, weights, self._batch.token_ids)

    def fp8_attention(self, layer: AttentionSpec) -> None:
        kernels, qkv = self._backend.attention, self._values(self._tokens, layer.qkv_size)
        cache = kernels.allocate_cache(layer.caches("float8_e4m3fn")[0], 1 << 18, BLOCK_SIZE)
        options = AttentionOptions(scale=1, cos_sin=self._floats(4096, layer.rope.size))
        kernels.rotary_write(qkv, cache, self._batch, options)
        self.attention(layer, "float8_e4m3fn")

    def frames(self, spec: KVSpec) -> None:
        """Launches what a handoff uses where one kernel cannot copy a whole frame."""
        kernels, slots = self._backend.attention, self._batch.slots
        cache = kernels.allocate_cache(spec, 1 << 18, BLOCK_SIZE)
        data = self._values(2, self._tokens, spec.heads, spec.head_size)
        kernels.read_cache(data, cache, slots)
        kernels.write_cache(cache, slots, data)
        total = self._ints(2).view(torch.int64)
        self._backend.runtime.checksum(total, data.view(-1).view(torch.uint8))

    def _latent_cache(self, spec: LatentSpec) -> LatentCache:
        pool = self._values(1 << 18, BLOCK_SIZE, spec.rank + spec.rotary_size)
        return LatentCache(spec, pool.to(getattr(torch, spec.dtype)))

    def _choose(self, layer: MlaSpec, dtype: CacheDtype) -> Tensor:
        assert layer.indexer and layer.top_k
        kernels, tokens = self._backend.attention, self._tokens
        heads, size = layer.indexer.heads, layer.indexer.head_size
        cache, queries = (
            self._latent_cache(layer.caches(dtype)[1]),
            self._values(tokens, heads, size),
        )
        options = IndexerOptions(
            cos_sin=self._floats(4096, layer.rope.size),
            is_interleaved=layer.indexer.is_interleaved,
            key_norm=Norm(self._values(size), 1e-6),
            key_bias=self._values(size),
        )
        kernels.index_write(queries, self._values(tokens, size), cache, self._batch, options)
        chosen = self._ints(tokens, layer.top_k)
        kernels.choose_tokens(chosen, queries, self._floats(tokens, heads), cache, self._batch)
        return chosen

    def latent_attention(self, layer: MlaSpec, dtype: CacheDtype) -> None:
        kernels, tokens, spec = self._backend.attention, self._tokens, layer.caches(dtype)[0]
        width, cache = spec.rank + spec.rotary_size, self._latent_cache(spec)
        queries = self._values(tokens, layer.heads, spec.rank)
        rotary = self._values(tokens, layer.heads, spec.rotary_size)
        options = MlaOptions(
            scale=layer.scale,
            cos_sin=self._floats(4096, spec.rotary_size),
            is_interleaved=layer.is_interleaved,
            latent_norm=Norm(self._values(spec.rank), 1e-6),
        )
        kernels.latent_write(rotary, self._values(tokens, width), cache, self._batch, options)
        if layer.top_k:
            chosen = self._choose(layer, dtype)
            kernels.sparse_attention(queries, queries, rotary, chosen, cache, self._batch, options)
        else:
            kernels.latent_attention(queries, queries, rotary, cache, self._batch, options)

    def partial_rope(self, layer: AttentionSpec, dtype: Dtype) -> None:
        kernels, weight = self._backend.attention, self._values(layer.head_size)
        cache = kernels.allocate_cache(layer.caches(dtype)[0], 1 << 18, BLOCK_SIZE)
        cos_sin = self._floats(4096, layer.rope.size)
        options = AttentionOptions(scale=1, cos_sin=cos_sin, qk_norm_weights=(weight, weight))
        qkv = self._values(self._tokens, layer.qkv_size)
        kernels.rotary_write(qkv, cache, self._batch, options)

    def windowed_attention(self, spec: KVSpec, heads: int, **extras: Any) -> None:
        kernels, size = self._backend.attention, spec.head_size
        cache = kernels.allocate_cache(spec, 1 << 18, BLOCK_SIZE)
        options = AttentionOptions(scale=1, cos_sin=self._floats(4096, size), **extras)
        qkv = self._values(self._tokens, (heads + 2 * spec.heads) * size)
        kernels.rotary_write(qkv, cache, self._batch, options)
        out = self._values(self._tokens, heads * size)
        kernels.paged_attention(out, qkv, cache, self._batch, options)

    def elementwise(self, hidden: int) -> None:
        ops, x = self._backend.ops, self._values(self._tokens, hidden)
        squares = self._floats(self._tokens, 1)
        ops.activate(x, self._values(self._tokens, 2 * hidden), Activation("gelu_tanh"))
        ops.scale_add(x, 2, x)
        ops.soft_cap(self._floats(self._tokens, 262_144), 30)
        ops.sum_squares(squares, x, range(1024, hidden))
        ops.norm_by_squares(x, range(1024, hidden), squares, hidden, Norm(x[0], 1e-6))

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


def launch_invariant_kernels(backend: Backend, dtype: Dtype, rows: int, tokens: int) -> None:
    """Launches the kernels of Qwen3-8B that `batch_invariant` adds or rearranges."""
    step = _Step(backend, rows, tokens)
    step.dense(12_288, 4096)
    step.attention(qwen_attention(32, 8, 128), dtype)


def launch_other_kernels(backend: Backend, dtype: Dtype, rows: int, tokens: int) -> None:
    step = _Step(backend, rows, tokens)
    step.sampling(QWEN3_8B.vocab_size)
    step.experts(GLM_4_5_EXPERTS, 5120)
    for name in ("w8a8", "int8", "block_fp8", "awq", "act_order", "nvfp4"):
        step.quantized(name, 4096, 12_288)
    step.quantized("block_fp8", 256, 7168, experts=32)
    step.fp8_attention(qwen_attention(32, 8, 128))
    step.frames(KVSpec(8, 128, dtype))
    step.elementwise(4096)
    step.lora(4096, 4096, 5120, 6144)
    step.lora(12_288, 4096)
    # These are the layers of gpt-oss, Phi-3 with Gemma 2's cap, and Gemma 4.
    step.windowed_attention(
        KVSpec(8, 64, dtype, 128), 64, sinks=torch.empty(64, device=backend.device)
    )
    step.windowed_attention(KVSpec(32, 96, dtype, 2047), 32, soft_cap=50.0)
    step.windowed_attention(KVSpec(4, 512, dtype), 32, norms_values=True)
    step.latent_attention(SPARSE_MLA, dtype)
    step.latent_attention(SPARSE_MLA, "float8_e4m3fn")
    for model in ARCHITECTURES:
        for sublayer in model.sublayers:
            match sublayer:
                case MoeSpec():
                    step.experts(sublayer, model.hidden_size)
                case SsmSpec():
                    step.recurrence(sublayer)
                case MlaSpec():
                    step.latent_attention(sublayer, dtype)
                    step.latent_attention(sublayer, "float8_e4m3fn")
                case AttentionSpec():
                    step.partial_rope(sublayer, dtype)
