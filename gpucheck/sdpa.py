"""Checks and times `attention_backend: sdpa`, and says which of torch's kernels it got."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from engine.backends.arguments import LatentCache
from engine.backends.base import Attention, Backend, BackendOptions
from engine.backends.sdpa import LEAST_GPU_TOKENS
from engine.backends.sdpa.attention import SdpaAttention
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.models.spec import AttentionSpec, CacheDtype, LatentSpec
from gpucheck.comparing import Case, compare, named, on, output, randn
from gpucheck.kernel_parts import run_cases
from gpucheck.paged import Paged, attention_options, mla_options
from gpucheck.shapes import BLOCK_SIZE, Shapes
from gpucheck.timing import Timer

# Each row is given as its cached tokens and its new ones.
Rows = Sequence[tuple[int, int]]
_FP8: CacheDtype = "float8_e4m3fn"


def with_sdpa(backend: Backend, least: int) -> Backend:
    """Rows of `least` new tokens count as long, so that toy sizes take every path."""
    return dataclasses.replace(backend, attention=SdpaAttention(backend, least, 2 * least))


def cases(dtype: str, least: int) -> Iterator[tuple[str, Case]]:
    """The rows are a decode row, a first chunk, a draft, and a chunk after a cached prefix."""
    case = functools.partial(named, dtype)
    mixed = ((2 * least, 1), (0, 2 * least + 1), (9, least - 1), (least + 3, least))
    yield case(grouped, rows=mixed, head_size=128)
    yield case(grouped, rows=((0, least), (1, 3 * least)), head_size=64, cache_dtype=_FP8)
    yield case(grouped, rows=(*mixed, (0, least)), head_size=32, window=least + 2)
    yield case(grouped, rows=mixed[1::2], head_size=512)
    yield case(latent, rows=mixed, rank=512)
    yield case(latent, rows=mixed[1::2], rank=64, cache_dtype=_FP8)


def grouped(
    backend: Backend,
    rows: Rows,
    head_size: int,
    window: int | None = None,
    cache_dtype: CacheDtype | None = None,
) -> None:
    paged, heads = Paged(rows, BLOCK_SIZE, 2, head_size, dtype=cache_dtype, window=window), 6
    data = randn(backend, 2, len(paged.all_slots), paged.heads, head_size)
    qkv = randn(backend, sum(new for _, new in rows), (heads + 2 * paged.heads) * head_size)

    def compute(ops: Backend) -> list[Tensor]:
        batch = dataclasses.replace(paged.batch(ops), has_prompts=True)
        arguments = on(ops, qkv), paged.cache(ops, data), batch, attention_options(head_size**-0.5)
        shape = len(qkv), heads * head_size
        return [output(ops, ops.attention.paged_attention, shape, *arguments)]

    compare(backend, compute)


def latent(backend: Backend, rows: Rows, rank: int, cache_dtype: CacheDtype | None = None) -> None:
    tokens, rotary_size = sum(new for _, new in rows), 64
    paged = Paged(rows, BLOCK_SIZE, 1, rank + rotary_size, dtype=cache_dtype)
    queries = [randn(backend, tokens, 3, size) for size in (rank, rotary_size)]
    latents = randn(backend, len(paged.all_slots), paged.head_size)

    def compute(ops: Backend) -> list[Tensor]:
        pool = paged.cache(ops)  # One head's keys have the size of the latents.
        spec = LatentSpec(rank, rotary_size, pool.spec.dtype)
        cache = LatentCache(spec, pool.keys.view(-1, BLOCK_SIZE, paged.head_size))
        words = cache.latents.flatten(0, 1).view(torch.int64)
        words[on(ops, paged.all_slots)] = latents.to(cache.latents).view(torch.int64)
        batch = dataclasses.replace(paged.batch(ops), has_prompts=True)
        arguments = *(on(ops, q) for q in queries), cache, batch, mla_options(paged.head_size**-0.5)
        return [output(ops, ops.attention.latent_attention, queries[0].shape, *arguments)]

    compare(backend, compute)


def check_sdpa(dtype: str) -> dict[str, Any]:
    least = 4 if is_interpreted() else LEAST_GPU_TOKENS
    backend = with_sdpa(triton_backend(BackendOptions(getattr(torch, dtype))), least)
    chosen = list(cases(dtype, least))
    return run_cases(backend, chosen[1:2] if is_interpreted() else chosen)


def time_sdpa(shapes: Shapes) -> dict[str, Any]:
    """Times one layer's attention for steps of prompts, with the gather and the host's work."""
    backend = triton_backend(BackendOptions(getattr(torch, shapes.model.dtype)))
    mixer, tokens = shapes.model.layers[0].mixer, shapes.prompt_tokens
    assert isinstance(mixer, AttentionSpec)
    least = min(LEAST_GPU_TOKENS, tokens // 2)
    sdpa = with_sdpa(backend, least).attention
    steps = ((1, 0, tokens), (1, 3 * tokens, tokens), (tokens // least, 0, least))
    times = {
        f"{rows} rows of {new} after {cached}": _time_step(
            backend, sdpa, mixer, [(cached, new)] * rows, shapes.repeats
        )
        for rows, cached, new in steps
    }
    return {"attention": times}


def _time_step(
    backend: Backend, sdpa: Attention, mixer: AttentionSpec, rows: Rows, repeats: int
) -> dict[str, Any]:
    paged = Paged(rows, BLOCK_SIZE, mixer.kv_heads, mixer.head_size)
    data = randn(backend, 2, len(paged.all_slots), mixer.kv_heads, mixer.head_size)
    qkv = on(backend, randn(backend, sum(new for _, new in rows), mixer.qkv_size))
    batch = dataclasses.replace(paged.batch(backend), has_prompts=True)
    arguments = qkv, paged.cache(backend, data), batch, attention_options(mixer.head_size**-0.5)
    outs = qkv.new_empty(2, len(qkv), mixer.output_size)
    calls = [
        functools.partial(attention.paged_attention, out, *arguments)
        for attention, out in zip((backend.attention, sdpa), outs, strict=True)
    ]
    own_s, sdpa_s = map(Timer(backend.runtime, repeats).time_s, calls)
    with profile(activities=[ProfilerActivity.CPU]) as called:
        calls[1]()
    kernels = {each.key for each in called.key_averages() if "::_scaled_dot_product" in each.key}
    distance = float((outs[0] - outs[1]).float().norm() / outs[0].float().norm())
    assert distance < 0.02, f"SDPA's result is {distance:.3f} from that of our own kernel"
    return {"own_s": own_s, "sdpa_s": sdpa_s, "sdpa_kernels": sorted(kernels)}
