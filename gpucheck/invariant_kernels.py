"""The cases for `batch_invariant`: one token's results from one kernel, in steps of many shapes.

Each case also compares with `reference`, since equal bits could be equally wrong.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import ExpertWork
from engine.backends.base import Backend
from engine.backends.triton import segments, tiling
from engine.models.spec import CacheDtype
from engine.quantization.weight import DenseWeight
from gpucheck.comparing import Case, compare, named, on, oracle, output, randn, replaced
from gpucheck.op_kernels import Rows, latent_cache, stack_of
from gpucheck.paged import Paged, attention_options, mla_options
from gpucheck.quantized import random_weight

# It is given a step's rows, their cached tokens, and the step's queries.
_Attend = Callable[[Backend, Rows, Tensor, Tensor], Tensor]


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    """These are small enough for Triton's interpreter, if it is given segments of 64."""
    case = functools.partial(named, dtype)
    if dtype == "float32":
        yield case(attention, kv_heads=1, group=1, head_size=16)
        yield case(attention, kv_heads=1, group=2, head_size=16, window=70)
    if dtype == "float16":
        yield case(latent_attention, heads=1, rank=16, rotary=16)
        yield case(linear, outputs=40, depth=200, counts=(3, 70))
        yield case(linear, outputs=40, depth=200, counts=(40,), scheme="awq")
        yield case(head_linear, heads=2, outputs=24, depth=80, counts=(70,))
        yield case(experts, count=2, chosen=1, hidden=136, inner=24, counts=(34,))


def at_real_sizes(dtype: str) -> Iterator[tuple[str, Case]]:
    case, counts = functools.partial(named, dtype), (2, 33, 64, 200, 1500)
    yield case(attention, kv_heads=8, group=4, head_size=128)
    yield case(attention, kv_heads=8, group=4, head_size=128, cache="float8_e4m3fn")
    yield case(attention, kv_heads=8, group=8, head_size=64, window=128)
    yield case(attention, kv_heads=2, group=8, head_size=256)
    yield case(latent_attention, heads=16, rank=512, rotary=64)
    yield case(
        latent_attention, heads=16, rank=512, rotary=64, top_k=tiling.INVARIANT_SEGMENT + 100
    )
    for scheme in (None, "w8a8", "block_fp8", "awq"):
        yield case(linear, outputs=2112, depth=7168, counts=counts, scheme=scheme)
    yield case(head_linear, heads=16, outputs=128, depth=512, counts=counts)
    yield case(experts, count=16, chosen=8, hidden=2048, inner=256, counts=counts)


def require_same_bits(alone: Tensor, others: Mapping[str, Tensor]) -> None:
    assert alone.isfinite().all(), "the results are not finite"
    differing = [name for name, other in others.items() if not other.equal(alone)]
    assert not differing, f"the bits differ {', and '.join(differing)}"


def _check_attention(
    backend: Backend, attend: _Attend, cached_shape: tuple[int, ...], query_size: int
) -> None:
    # The token is the second of a segment, so its tile may begin in the segment before.
    position = 2 * tiling.INVARIANT_SEGMENT + 1
    # These are rows of (cached, new) tokens. The token is in the last row.
    steps = {
        "in a crowd": ((tiling.INVARIANT_SEGMENT + 9, 1), (0, 1), (position, 1)),
        "among drafts": ((position - 2, 4),),
        "in a prompt": ((3, 1), (position - 4, 11)),
    }
    cached, query = randn(backend, position + 7, *cached_shape), randn(backend, query_size)

    def result(ops: Backend, rows: Rows) -> Tensor:
        queries = randn(backend, sum(new for _, new in rows), query_size)
        token = position - sum(rows[-1])  # It counts from the step's end.
        queries[token] = query
        others = randn(backend, sum(map(sum, rows[:-1])), *cached_shape)
        return attend(ops, rows, torch.cat([others, cached[: sum(rows[-1])]]), queries)[token]

    alone = result(backend, [(position, 1)])
    compare(backend, lambda ops: [alone if ops is backend else result(ops, [(position, 1)])])
    others = {name: result(backend, rows) for name, rows in steps.items()}
    # The workspace holds two partial results, so one program has to fold the first two segments.
    with replaced(segments, "PARTIAL_FLOATS", 5 * len(alone.flatten()) // 2):
        others["with a full workspace"] = result(backend, [(position, 1)])
    require_same_bits(alone, others)


def attention(
    backend: Backend,
    kv_heads: int,
    group: int,
    head_size: int,
    window: int | None = None,
    cache: CacheDtype | None = None,
) -> None:
    """With a window, it also has sinks."""
    sinks = torch.randn(kv_heads * group) + 3

    def attend(ops: Backend, rows: Rows, cached: Tensor, qkv: Tensor) -> Tensor:
        paged = Paged(rows, 16, kv_heads, head_size, dtype=cache, window=window)
        options = dataclasses.replace(
            attention_options(head_size**-0.5), sinks=sinks.to(ops.device) if window else None
        )
        where = (paged.cache(ops, cached.transpose(0, 1).contiguous()), paged.batch(ops))
        shape = (len(qkv), kv_heads * group * head_size)
        return output(ops, ops.attention.paged_attention, shape, on(ops, qkv), *where, options)

    _check_attention(backend, attend, (2, kv_heads, head_size), (group + 2) * kv_heads * head_size)


def latent_attention(
    backend: Backend, heads: int, rank: int, rotary: int, top_k: int | None = None
) -> None:
    """With `top_k`, it is sparse, and each token has chosen its row's first tokens."""

    def attend(ops: Backend, rows: Rows, cached: Tensor, queries: Tensor) -> Tensor:
        paged = Paged(rows, 16, 1, rank + rotary)
        cache, batch = latent_cache(ops, paged, rank), paged.batch(ops)
        cache.latents.flatten(0, 1)[on(ops, paged.all_slots)] = cached.to(cache.latents)
        parts = queries.view(len(queries), heads, -1).split([rank, rotary], 2)
        inputs = [on(ops, part.contiguous()) for part in parts]
        kernel: Any = ops.attention.latent_attention
        if top_k:
            kernel, chosen = ops.attention.sparse_attention, []
            for slots, (_, new) in zip(paged.all_slots.split([*map(sum, rows)]), rows, strict=True):
                chosen += [slots[torch.arange(top_k).clamp(max=len(slots) - 1)]] * new
            inputs.append(on(ops, torch.stack(chosen)))
        options = mla_options((rank + rotary) ** -0.5)
        return output(ops, kernel, parts[0].shape, *inputs, cache, batch, options)

    _check_attention(backend, attend, (rank + rotary,), heads * (rank + rotary))


def _check_product(
    backend: Backend,
    multiply: Callable[[Backend, Tensor], Tensor],
    counts: tuple[int, ...],
    compares: bool = True,
) -> None:
    """`multiply` is given the numbers of some input rows. Row 0 comes last in each step."""
    steps = {count: torch.arange(count).flip(0) for count in counts}
    others = {count: multiply(backend, rows) for count, rows in steps.items()}
    if compares:
        expected = multiply(oracle(), steps[counts[-1]])
        compare(backend, lambda ops: [others[counts[-1]] if ops is backend else expected])
    alone = multiply(backend, torch.arange(1))[0]
    require_same_bits(alone, {f"among {count} rows": out[-1] for count, out in others.items()})


def linear(
    backend: Backend, outputs: int, depth: int, counts: tuple[int, ...], scheme: str | None = None
) -> None:
    """Its results are float32, as logits are, so that no rounding hides a difference."""
    x, bias = randn(backend, max(counts), depth), randn(backend, outputs)
    dense = DenseWeight(randn(backend, outputs, depth, spread=depth**-0.5))
    weight = random_weight(scheme, outputs, depth) if scheme else dense

    def multiply(ops: Backend, rows: Tensor) -> Tensor:
        arguments = (on(ops, x[rows]), ops.matmul.prepare_weight(weight), on(ops, bias))
        return output(ops, ops.matmul.linear, (len(rows), outputs), *arguments, dtype=torch.float32)

    # The reference does not round inputs as quantised products do. quantized.py has their oracle.
    _check_product(backend, multiply, counts, compares=not scheme)


def head_linear(
    backend: Backend, heads: int, outputs: int, depth: int, counts: tuple[int, ...]
) -> None:
    x = randn(backend, max(counts), heads, depth)
    matrices = randn(backend, heads, outputs, depth, spread=depth**-0.5)

    def multiply(ops: Backend, rows: Tensor) -> Tensor:
        arguments = (on(ops, x[rows]), stack_of(ops, matrices))
        return output(ops, ops.matmul.head_linear, (len(rows), heads, outputs), *arguments)

    _check_product(backend, multiply, counts)


def experts(
    backend: Backend, count: int, chosen: int, hidden: int, inner: int, counts: tuple[int, ...]
) -> None:
    x, (shares, ids) = (
        randn(backend, max(counts), hidden),
        torch.rand(max(counts), count).topk(chosen),
    )
    shapes = ((2 * inner, hidden), (hidden, inner))
    matrices = [randn(backend, count, *shape, spread=shape[1] ** -0.5) for shape in shapes]

    def multiply(ops: Backend, rows: Tensor) -> Tensor:
        widths = (2 * inner, inner, hidden)
        work = ExpertWork(*(on(ops, torch.zeros(len(rows), chosen, width)) for width in widths))
        stacks = [stack_of(ops, each) for each in matrices]
        choices = (on(ops, ids[rows].int()), (shares[rows] / chosen).to(ops.device))
        arguments = (on(ops, x[rows]), stacks, *choices, work, False)
        return output(ops, ops.matmul.run_experts, (len(rows), hidden), *arguments)

    _check_product(backend, multiply, counts)
