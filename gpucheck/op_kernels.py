"""The cases for experts, latent attention and recurrent state.

`cases` are small enough for Triton's interpreter. `at_real_sizes` are for a GPU.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import (
    Batch,
    ExpertWork,
    LatentCache,
    MlaOptions,
    Norm,
    ScanWeights,
    StateCache,
)
from engine.backends.base import Backend
from engine.backends.triton import matmul
from engine.models.spec import CacheDtype, LatentSpec, Routing, StateSpec
from engine.quantization.weight import DenseWeight
from gpucheck.comparing import Case, compare, named, on, output, randn, replaced, runtime_of
from gpucheck.paged import Paged, ints, mla_options

# These are rows of (cached, new) tokens.
Rows = Sequence[tuple[int, int]]


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    case = functools.partial(named, dtype)
    yield case(head_linear)
    yield case(gates, size=48, parts=3)
    yield case(latent_write, heads=3, rank=48, rotary=48)
    yield case(latent_write, heads=3, rank=48, rotary=48, is_interleaved=True)
    yield case(experts, count=5, chosen=2, hidden=40, inner=12, tokens=1)
    yield case(latent_attention, heads=3, rank=48, rotary=16, rows=((0, 1), (127, 2)), processors=1)
    yield case(recurrence, is_mamba=dtype == "float16", sizes=(1, 1, 16, 16, 2), counts=(2,))
    if dtype == "float32":
        yield case(route, count=5, chosen=5, groups=1, kept=1, has_bias=False)
        yield case(route, count=15, chosen=4, groups=5, kept=2, has_bias=True)
        yield case(route, count=6, chosen=3, groups=3, kept=1, has_bias=True)
        yield case(experts, count=4, chosen=2, hidden=72, inner=68, tokens=5)
        yield case(latent_attention, heads=20, rank=16, rotary=48, rows=((17, 2),), processors=0)
        yield case(recurrence, is_mamba=False, sizes=(2, 4, 48, 16, 4), counts=(1, 2))
        yield case(recurrence, is_mamba=True, sizes=(1, 2, 16, 32, 3), counts=(2,))
        yield case(long_convolution)
    if dtype == "float16":
        yield case(gates, size=600, parts=2)
        yield case(latent_write, heads=20, rank=16, rotary=128)
        yield case(latent_attention, heads=5, rank=32, rotary=16, rows=((30, 19),), processors=0)
        yield from map(case, (many_pairs, huge_stack, huge_latents, huge_states))
        yield case(sorted_pairs, count=5, tokens=101, block=32)


def at_real_sizes(dtype: str) -> Iterator[tuple[str, Case]]:
    """The sizes are those of one rank of DeepSeek-V3 or GLM-4.5, Qwen3-Next and Mamba2."""
    case = functools.partial(named, dtype)
    yield case(recurrence, is_mamba=False, sizes=(16, 32, 128, 128, 4), counts=(1, 70, 3))
    yield case(recurrence, is_mamba=True, sizes=(8, 128, 128, 64, 4), counts=(1, 70, 3))
    if dtype == "float32":
        yield case(route, count=256, chosen=8, groups=8, kept=4, has_bias=True)
        yield case(route, count=160, chosen=8, groups=1, kept=1, has_bias=True)
        yield case(route, count=512, chosen=10, groups=1, kept=1, has_bias=False)
        return
    yield case(gates, size=128, parts=32)
    yield from (case(sorted_pairs, count=n, tokens=20_001, block=1024) for n in (128, 160))
    yield case(latent_write, heads=16, rank=512, rotary=64, is_interleaved=True)
    for tokens in (1, 300):  # The experts are few, as the oracle holds them in float32.
        yield case(experts, count=16, chosen=8, hidden=7168, inner=256, tokens=tokens)
    for rows in (((4000, 1), (0, 1)), ((0, 300), (500, 40))):
        yield case(latent_attention, heads=16, rank=512, rotary=64, rows=rows, processors=132)


def stack_of(backend: Backend, matrices: Tensor) -> Any:
    return backend.matmul.prepare_stack(len(matrices), lambda i: DenseWeight(matrices[i]))


def head_linear(backend: Backend) -> None:
    x, matrices = randn(backend, 5, 3, 24, spread=0.2), randn(backend, 3, 40, 24)
    compare(
        backend,
        lambda ops: [
            output(ops, ops.matmul.head_linear, (5, 3, 40), on(ops, x), stack_of(ops, matrices))
        ],
    )


def gates(backend: Backend, size: int, parts: int) -> None:
    x, gate = randn(backend, 2, 2, parts * size, spread=2)
    norm_weight = randn(backend, parts * size)
    gate[0, :2] = torch.tensor([-1000, 30])

    def compute(ops: Backend) -> list[Tensor]:
        results = [on(ops, x) for _ in range(4)]
        ops.ops.sigmoid_gate(results[0], on(ops, gate))
        ops.ops.sigmoid_gate(results[1], on(ops, gate[:, 2:3].contiguous()))
        for result, gates_first in zip(results[2:], (False, True), strict=True):
            ops.ops.gated_norm(
                result, on(ops, gate), Norm(on(ops, norm_weight), 0.01), size, gates_first
            )
        return results

    compare(backend, compute)


def route(
    backend: Backend, count: int, chosen: int, groups: int, kept: int, has_bias: bool
) -> None:
    """The rows' logits differ, often tie, all tie, or are not numbers."""
    logits = torch.randn(7, count)
    if kept == groups:  # Sums that tie only on paper would be settled by rounding.
        logits[2].round_()
    logits[3], logits[4], logits[5, ::2], logits[6] = 0, torch.nan, torch.nan, -torch.inf
    logits[6, 1] = torch.inf
    bias = torch.randint(-3, 0, (count,)) / 4  # Most ranks are negative.
    rule = Routing(chosen < count, 2.5, groups, kept)

    def compute(ops: Backend) -> list[Tensor]:
        weights = torch.empty(7, chosen, device=ops.device)
        arguments = (logits.to(ops.device), bias.to(ops.device) if has_bias else None, rule)
        ids = output(ops, ops.ops.route, (7, chosen), weights, *arguments, dtype=torch.int32)
        assert all(len(set(row) & set(range(count))) == chosen for row in ids.tolist()), ids
        return [ids[:4], weights[:4]]

    compare(backend, compute)


def _run_experts(backend: Backend, x: Tensor, stacks: Any, ids: Tensor, adds: bool) -> Tensor:
    inner, hidden = stacks[1][0].shape[1], x.shape[1]
    shapes = ((*ids.shape, width) for width in (2 * inner, inner, hidden))
    work = ExpertWork(*(on(backend, torch.full(shape, torch.nan)) for shape in shapes))
    weights = torch.linspace(0.5, 1, ids.numel(), device=backend.device).view(ids.shape)
    out = on(backend, x if adds else x * torch.nan)
    arguments = (stacks, on(backend, ids), weights / ids.shape[1], work, adds)
    backend.matmul.run_experts(out, on(backend, x), *arguments)
    return out


def _expert_weights(backend: Backend, count: int, hidden: int, inner: int) -> list[Tensor]:
    shapes = ((2 * inner, hidden), (hidden, inner))
    return [randn(backend, count, *shape, spread=shape[1] ** -0.5) for shape in shapes]


def experts(
    backend: Backend, count: int, chosen: int, hidden: int, inner: int, tokens: int
) -> None:
    """Every token chooses the last expert, and none the second. Those not chosen hold NaN."""
    x, matrices = randn(backend, tokens, hidden), _expert_weights(backend, count, hidden, inner)
    liking = torch.rand(tokens, count)
    liking[:, 1], liking[:, -1] = -1, 2
    ids = liking.topk(chosen).indices.int()
    for stack in matrices:
        stack[~torch.isin(torch.arange(count), ids)] = torch.nan
    compare(
        backend,
        lambda ops: [_run_experts(ops, x, [stack_of(ops, m) for m in matrices], ids, tokens > 1)],
    )


def many_pairs(backend: Backend) -> None:
    """There are more pairs than a program scans at once, and enough for the wide tiles."""
    with replaced(matmul, "BLOCK", 64):
        experts(backend, count=3, chosen=1, hidden=24, inner=12, tokens=66)


def sorted_pairs(backend: Backend, count: int, tokens: int, block: int) -> None:
    """Too many pairs for a scan are sorted. Some have no expert, and most choose the last one."""
    x, matrices = randn(backend, tokens, 16), _expert_weights(backend, count, 16, 16)
    ids = torch.randint(-1, 4 * count, (tokens, 2), dtype=torch.int32).clamp(max=count - 1)
    ids[ids == 1], ids[3] = -1, -1

    def compute(ops: Backend) -> list[Tensor]:
        work = ExpertWork(*(on(ops, torch.zeros(tokens, 2, width)) for width in (32, 16, 16)))
        stacks: Any = [stack_of(ops, each) for each in matrices]
        ops.matmul.run_choices(on(ops, x), stacks, on(ops, ids), work)
        return [work.outputs.cpu()[ids >= 0]]

    with replaced(matmul, "BLOCK", block):
        compare(backend, compute)


def huge_stack(backend: Backend) -> None:
    """The chosen expert lies past element 2**31 of its stacks. The rest is never touched."""
    x, matrices = randn(backend, 1, 16), _expert_weights(backend, 1, 16, 16)
    far = 2**31 // 256
    pool = torch.empty(2 * (far + 1) * 256, dtype=backend.options.dtype, device=backend.device)
    stacks = (pool.view(-1, 32, 16), pool.view(-1, 16, 16))
    stacks[0][far], stacks[1][far] = matrices[0][0], matrices[1][0]
    launch = runtime_of(backend).launch

    def relabel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Groups the pairs as if for one expert: a program for each of millions would be slow."""
        is_grouping = kernel.__name__ == "group_pairs"
        launch(kernel, (1,) if is_grouping else grid, *arguments, **options)
        if is_grouping:
            arguments[1][0] = far

    with replaced(backend.runtime, "launch", relabel):
        compare(
            backend,
            lambda ops: [
                _run_experts(ops, x, stacks if ops is backend else matrices, ints([[0]]), False)
            ],
        )


def latent_cache(backend: Backend, paged: Paged, rank: int) -> LatentCache:
    """A pool of keys for one head has the size of a latent pool."""
    cache = paged.cache(backend)
    spec = LatentSpec(rank, paged.head_size - rank, cache.spec.dtype)
    return LatentCache(spec, cache.keys.view(-1, paged.block_size, paged.head_size))


def latent_write(
    backend: Backend,
    heads: int,
    rank: int,
    rotary: int,
    first_block: int = 0,
    is_interleaved: bool = False,
    dtype: CacheDtype | None = None,
) -> None:
    queries, latents = randn(backend, 3, heads, rotary), randn(backend, 3, rank + rotary)
    cos_sin, norm_weight = torch.randn(14, rotary), randn(backend, rank)

    def compute(ops: Backend) -> list[Tensor]:
        torch.manual_seed(0)  # Both backends get the same order of blocks.
        first = first_block if ops is backend else 0
        paged = Paged([(11, 2), (0, 1)], 12, 1, rank + rotary, first, dtype)
        cache, rotated = latent_cache(ops, paged, rank), on(ops, queries)
        norm = Norm(on(ops, norm_weight), 0.01)
        options = MlaOptions(
            scale=1, cos_sin=cos_sin.to(ops.device), is_interleaved=is_interleaved, latent_norm=norm
        )
        ops.attention.latent_write(rotated, on(ops, latents), cache, paged.batch(ops), options)
        return [rotated, cache.latents[first:].float().nan_to_num(77)]

    compare(backend, compute)


def latent_attention(
    backend: Backend,
    heads: int,
    rank: int,
    rotary: int,
    rows: Rows,
    processors: int,
    first_block: int = 0,
    dtype: CacheDtype | None = None,
) -> None:
    """`processors` sets the number of parts."""
    tokens, width = sum(new for _, new in rows), rank + rotary
    queries = [randn(backend, tokens, heads, size) for size in (rank, rotary)]
    latents = randn(backend, sum(map(sum, rows)), width)

    def compute(ops: Backend) -> list[Tensor]:
        paged = Paged(rows, 16, 1, width, first_block if ops is backend else 0, dtype)
        cache = latent_cache(ops, paged, rank)
        cache.latents.flatten(0, 1)[on(ops, paged.all_slots)] = latents.to(cache.latents)
        arguments = (*(on(ops, part) for part in queries), cache, paged.batch(ops))
        return [
            output(
                ops,
                ops.attention.latent_attention,
                queries[0].shape,
                *arguments,
                mla_options(2 * width**-0.5),
            )
        ]

    with replaced(backend.runtime, "processors", processors):
        compare(backend, compute)


def huge_latents(backend: Backend) -> None:
    first_block = 2**31 // (12 * 32) + 1
    latent_write(backend, 1, 16, 16, first_block)
    latent_attention(backend, 1, 16, 16, [(3, 1)], 0, first_block)


def state_batch(backend: Backend, rows: Rows, states: Sequence[int]) -> Batch:
    batch = Paged(rows, 16, 1, 32).batch(backend)
    return dataclasses.replace(batch, states=on(backend, ints(states)))


def state_cache(backend: Backend, spec: StateSpec, count: int, first: int = 0) -> StateCache:
    """The states from `first` on hold NaN. Those before it are never touched."""
    shapes = ((spec.taps - 1, spec.channels), (spec.heads, spec.key_size, spec.value_size))
    pools = [torch.empty(first + count, *shape, device=backend.device) for shape in shapes]
    for pool in pools:
        pool[first:] = torch.nan
    return StateCache(spec, *pools)


def recurrence(
    backend: Backend,
    is_mamba: bool,
    sizes: tuple[int, int, int, int, int],
    counts: Sequence[int],
    first_state: int = 0,
) -> None:
    """Runs rows of `counts` tokens, and then one more token each beside a row of padding.

    The oracle takes each row whole. `sizes` are StateSpec's.
    """
    spec, rows, total = StateSpec(*sizes), len(counts), sum(counts) + len(counts)
    # The last token is the padding's.
    x = randn(backend, total + 1, spec.channels, spread=2 * spec.key_size**-0.5)
    steps = 3 * torch.randn(total + 1, spec.heads * (1 if is_mamba else 2))
    taps, bias = torch.randn(spec.taps, spec.channels), torch.randn(spec.channels)
    by_head = torch.rand(3, spec.heads)
    lasts = [end - 1 for end in itertools.accumulate(count + 1 for count in counts)]
    states = list(range(2 * rows, 0, -2))

    def compute(ops: Backend) -> list[Tensor]:
        first = first_state if ops is backend else 0
        cache, own = state_cache(ops, spec, 2 * rows + 2, first), [first + s for s in states]
        rates, step_biases, skips = (each.to(ops.device, copy=True) for each in by_head)
        weights = ScanWeights(rates, step_biases, skips if is_mamba else None, (0.005, 2.0))
        filters = (taps.to(ops.device), bias.to(ops.device) if is_mamba else None)
        convolved, scanned = torch.empty_like(x), torch.empty(len(x), spec.heads * spec.value_size)

        def step(tokens: list[int], batch: Batch) -> None:
            inputs, count = on(ops, x[tokens]), len(tokens)
            arguments: Any = (inputs, *filters, cache, batch)
            convolved[tokens] = output(ops, ops.ops.convolve, inputs.shape, *arguments).float()
            arguments = (inputs.view(count, spec.groups, -1), steps[tokens].to(ops.device), weights)
            shape = (count, scanned.shape[1])
            scanned[tokens] = output(ops, ops.ops.scan, shape, *arguments, cache, batch).float()

        if ops is backend:
            early = [token for token in range(total) if token not in lasts]
            step(early, state_batch(ops, [(0, count) for count in counts], own))
            later = [*((count, 1) for count in counts), (0, 1)]
            step([*lasts, total], state_batch(ops, later, [*own, 0]))
        else:
            step(list(range(total)), state_batch(ops, [(0, count + 1) for count in counts], own))
        pools = (pool[first + 1 :].nan_to_num(77) for pool in (cache.inputs, cache.memories))
        return [convolved[:total], scanned[:total], *pools]

    compare(backend, compute)


def long_convolution(backend: Backend) -> None:
    """The convolution has the most taps, and chunks both longer and shorter than a turn."""
    spec = StateSpec(1, 1, 16, 16, 8)
    x, taps = randn(backend, 21, spec.channels), torch.randn(8, spec.channels)

    def compute(ops: Backend) -> list[Tensor]:
        cache, chunks = state_cache(ops, spec, 2), []
        for start, end in itertools.pairwise((0, 9, 11, 21) if ops is backend else (0, 21)):
            inputs, batch = on(ops, x[start:end]), state_batch(ops, [(start, end - start)], [1])
            arguments = (inputs, taps.to(ops.device), None, cache, batch)
            chunks.append(output(ops, ops.ops.convolve, inputs.shape, *arguments))
        return [torch.cat(chunks), cache.inputs[1]]

    compare(backend, compute)


def huge_states(backend: Backend) -> None:
    """The memory in use lies past element 2**31 of its pool."""
    recurrence(backend, True, (1, 1, 256, 16, 2), (1,), first_state=2**31 // (256 * 16))
