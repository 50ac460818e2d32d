"""Single kernels on random data at real sizes, for the parts that time them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import ExpertWork
from engine.backends.base import Backend
from engine.models.spec import AttentionSpec, CacheDtype, MlaSpec, MoeSpec
from engine.quantization.rounding import quantize
from gpucheck.op_kernels import Rows, latent_cache
from gpucheck.paged import Paged, attention_options, mla_options
from gpucheck.quantized import SCHEMES
from gpucheck.shapes import BLOCK_SIZE, Shapes


@dataclass(frozen=True)
class Workload:
    run: Callable[[], None]
    out: Tensor  # `run` writes all of it.
    read_bytes: int  # It cannot do without reading this much of a cache or of weights.
    inputs: tuple[Tensor, ...] = ()


def random_values(backend: Backend, *shape: int) -> Tensor:
    return torch.randn(*shape, dtype=backend.options.dtype, device=backend.device)


def attention_layer(shapes: Shapes) -> AttentionSpec:
    mixer = shapes.model.layers[0].mixer
    assert isinstance(mixer, AttentionSpec)
    return mixer


def one_long_row(shapes: Shapes) -> Rows:
    """On a GPU, this is a decode step with one row of 16,384 tokens among 127 of 1,024."""
    short = [(4 * shapes.chunk_tokens - 1, 1)] * max(1, max(shapes.timed_rows) - 1)
    return [(4 * shapes.prompt_tokens - 1, 1), *short]


def attention(
    backend: Backend, layer: AttentionSpec, rows: Rows, dtype: CacheDtype | None = None
) -> Workload:
    """Its inputs are the projected tokens, and the keys and values of all rows end to end."""
    paged = Paged(rows, BLOCK_SIZE, layer.kv_heads, layer.head_size, dtype=dtype)
    data = random_values(backend, 2, len(paged.all_slots), layer.kv_heads, layer.head_size)
    cache, batch = paged.cache(backend, data), paged.batch(backend)
    qkv, out = (
        random_values(backend, len(batch.slots), size)
        for size in (layer.qkv_size, layer.output_size)
    )
    options = attention_options(layer.head_size**-0.5)
    return Workload(
        lambda: backend.attention.paged_attention(out, qkv, cache, batch, options),
        out,
        data.numel() * cache.keys.element_size(),
        (qkv, data),
    )


def latent_attention(backend: Backend, layer: MlaSpec, rows: Rows) -> Workload:
    rank, rotary = layer.kv_lora_rank, layer.rope.size
    paged = Paged(rows, BLOCK_SIZE, 1, rank + rotary)
    cache, batch = latent_cache(backend, paged, rank), paged.batch(backend)
    cache.latents.normal_()
    out, queries, rotary_queries = (
        random_values(backend, len(batch.slots), layer.heads, size) for size in (rank, rank, rotary)
    )
    arguments = (out, queries, rotary_queries, cache, batch, mla_options((rank + rotary) ** -0.5))
    read_bytes = len(paged.all_slots) * cache.latents[0, 0].nbytes
    return Workload(lambda: backend.attention.latent_attention(*arguments), out, read_bytes)


def experts(backend: Backend, spec: MoeSpec, hidden: int, tokens: int) -> Workload:
    """This is one layer's routed experts, chosen at random."""
    inner = spec.expert.inner_size
    gate_up, down = (
        random_values(backend, spec.count, *shape).div_(hidden**0.5)
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    weights, ids = torch.rand(tokens, spec.count, device=backend.device).topk(spec.chosen)
    out, x = (random_values(backend, tokens, hidden) for _ in range(2))
    work = ExpertWork(*(random_values(backend, *ids.shape, n) for n in (2 * inner, inner, hidden)))
    arguments = (out, x, (gate_up, down), ids.int(), weights, work, False)
    read_bytes = len(ids.unique()) * 3 * down[0].nbytes
    return Workload(lambda: backend.matmul.run_experts(*arguments), out, read_bytes)


def linear(backend: Backend, scheme: str | None, rows: int, outputs: int, depth: int) -> Workload:
    """With no scheme, the weights are dense."""
    weight: Any = random_values(backend, outputs, depth).div_(depth**0.5)
    if scheme:
        weight = backend.matmul.prepare_weight(quantize(weight, SCHEMES[scheme]))
    out, x = random_values(backend, rows, outputs), random_values(backend, rows, depth)
    read_bytes = (weight.arrays.codes if scheme else weight).nbytes
    return Workload(lambda: backend.matmul.linear(out, x, weight, None), out, read_bytes)
