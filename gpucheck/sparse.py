"""The cases for sparse attention and its indexer. The tests run most of them on `cpu` too."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from engine.backends.arguments import IndexerOptions, LatentCache, Norm
from engine.backends.base import Backend
from engine.backends.triton import indexer
from engine.models.spec import CacheDtype
from gpucheck.comparing import Case, compare, named, on, oracle, output, randn, replaced
from gpucheck.op_kernels import Rows, latent_cache
from gpucheck.paged import Paged, mla_options

_FP8 = "float8_e4m3fn"


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    case = functools.partial(named, dtype)
    yield case(index_write, heads=3, size=48, rotary=16, is_interleaved=dtype != "float16")
    yield case(choice, heads=3, size=48, top_k=7, rows=((5, 3), (150, 1)))
    yield case(attention, heads=3, rank=48, top_k=40, rows=((39, 2), (0, 1), (90, 1)))
    if dtype == "float32":
        yield case(index_write, heads=9, size=32, rotary=32, is_interleaved=False)
        yield case(choice, heads=40, size=16, top_k=3, rows=((20, 2),), cache=_FP8)
        yield case(attention, heads=20, rank=16, top_k=5, rows=((17, 2),), cache=_FP8)
        yield from map(case, (broken_scores, several_turns))
    if dtype == "float16":
        yield case(choice, heads=1, size=16, top_k=700, rows=((2100, 1),))
        yield case(huge_pools)
        yield case(attention, heads=2, rank=16, top_k=150, rows=((127, 2), (200, 1)))


def at_real_sizes(dtype: str) -> Iterator[tuple[str, Case]]:
    """The sizes are those of one rank of DeepSeek-V3.2, and of GLM-5."""
    case = functools.partial(named, dtype)
    for heads in () if dtype == "float32" else (64, 32):
        yield case(index_write, heads=heads, size=128, rotary=64, is_interleaved=heads == 32)
        for rows in (((131_071, 1), (0, 1)), ((1900, 300), (5000, 4))):
            yield case(choice, heads=heads, size=128, top_k=2048, rows=rows)
            yield case(attention, heads=heads // 4, rank=512, top_k=2048, rows=rows, rotary=64)


def _filled(backend: Backend, paged: Paged, rank: int, latents: Tensor) -> LatentCache:
    cache = latent_cache(backend, paged, rank)
    words = latents.to(cache.latents).view(torch.int64)
    cache.latents.flatten(0, 1).view(torch.int64)[on(backend, paged.all_slots)] = words
    return cache


def index_write(
    backend: Backend, heads: int, size: int, rotary: int, is_interleaved: bool, first_block: int = 0
) -> None:
    queries, keys = randn(backend, 3, heads, size), randn(backend, 3, size).abs()
    cos_sin, (weight, bias) = torch.randn(14, rotary), randn(backend, 2, size)

    def compute(ops: Backend) -> list[Tensor]:
        torch.manual_seed(0)  # Both backends get the same order of blocks.
        first = first_block if ops is backend else 0
        paged = Paged([(11, 2), (0, 1)], 12, 1, size, first)
        cache, rotated = latent_cache(ops, paged, size), on(ops, queries)
        options = IndexerOptions(
            cos_sin=cos_sin.to(ops.device),
            is_interleaved=is_interleaved,
            key_norm=Norm(on(ops, weight), 0.01),
            key_bias=on(ops, bias),
        )
        ops.attention.index_write(rotated, on(ops, keys), cache, paged.batch(ops), options)
        return [rotated, cache.latents[first:].float().nan_to_num(77)]

    compare(backend, compute)


def chosen_positions(
    backend: Backend, paged: Paged, keys: Tensor, queries: Tensor, weights: Tensor, top_k: int
) -> list[list[int]]:
    """Returns each token's choice, as indices into `keys`."""
    cache, shape = _filled(backend, paged, paged.head_size, keys), (len(queries), top_k)
    arguments = (on(backend, queries), weights.to(backend.device), cache, paged.batch(backend))
    chosen = output(backend, backend.attention.choose_tokens, shape, *arguments, dtype=torch.int32)
    index_of = {slot: index for index, slot in enumerate(paged.all_slots.tolist())}
    return [[index_of[slot] for slot in slots if slot >= 0] for slots in chosen.tolist()]


def choice(
    backend: Backend,
    heads: int,
    size: int,
    top_k: int,
    rows: Rows,
    cache: CacheDtype | None = None,
    first_block: int = 0,
) -> None:
    """Small integers make every sum exact, and many scores equal. Some scores are negative."""
    tokens = sum(new for _, new in rows)
    keys = torch.randint(-2, 3, (sum(map(sum, rows)), size)).float()
    queries = torch.randint(-2, 3, (tokens, heads, size)).float()
    weights = torch.randint(-3, 3, (tokens, heads)).float()
    weights[0] = -1
    ours, theirs = (
        chosen_positions(ops, Paged(rows, 12, 1, size, first, cache), keys, queries, weights, top_k)
        for ops, first in ((backend, first_block), (oracle(), 0))
    )
    assert ours == theirs


def several_turns(backend: Backend) -> None:
    """The step has more tokens than the workspace has room for."""
    with replaced(indexer, "MAX_SCORED_TOKENS", 2):
        choice(backend, heads=2, size=16, top_k=4, rows=((9, 2), (30, 1)))


def broken_scores(backend: Backend) -> None:
    keys, queries, weights = randn(backend, 30, 16), randn(backend, 3, 2, 16), torch.ones(3, 2)
    keys[::3], queries[0], weights[1, 0], weights[2, 0] = (
        torch.nan,
        torch.inf,
        torch.nan,
        -torch.inf,
    )
    lists = chosen_positions(backend, Paged([(27, 3)], 16, 1, 16), keys, queries, weights, 25)
    for position, chosen in enumerate(lists, 27):
        assert len(chosen) == 25 and chosen == sorted(set(chosen)) and chosen[-1] <= position


def attention(
    backend: Backend,
    heads: int,
    rank: int,
    top_k: int,
    rows: Rows,
    rotary: int = 16,
    cache: CacheDtype | None = None,
    first_block: int = 0,
) -> None:
    """Every latent that no token has chosen is NaN, and the rest of a short list is no slot."""
    picks, total = [], 0
    for cached, new in rows:
        contexts = range(cached + 1, cached + new + 1)
        picks += [total + torch.randperm(seen)[:top_k].sort().values for seen in contexts]
        total += cached + new
    queries = [randn(backend, len(picks), heads, size) for size in (rank, rotary)]
    latents = randn(backend, total, rank + rotary)
    latents[~torch.isin(torch.arange(total), torch.cat(picks))] = torch.nan

    def compute(ops: Backend) -> list[Tensor]:
        paged = Paged(rows, 16, 1, rank + rotary, first_block if ops is backend else 0, cache)
        chosen = torch.full((len(picks), top_k), 1 << 30, dtype=torch.int32)
        for slots, pick in zip(chosen, picks, strict=True):
            slots[: len(pick)] = paged.all_slots[pick]
        inputs = (on(ops, each) for each in (*queries, chosen))
        where = (_filled(ops, paged, rank, latents), paged.batch(ops))
        kernel, options = ops.attention.sparse_attention, mla_options(2 * (rank + rotary) ** -0.5)
        return [output(ops, kernel, queries[0].shape, *inputs, *where, options)]

    compare(backend, compute)


def huge_pools(backend: Backend) -> None:
    """The slots in use lie past element 2**31 of their pools."""
    first_block = 2**31 // (12 * 32) + 1
    index_write(backend, 1, 32, 16, False, first_block)
    choice(backend, 1, 32, 2, [(3, 1)], first_block=first_block)
    attention(backend, 1, 16, 2, [(3, 1)], first_block=first_block)
