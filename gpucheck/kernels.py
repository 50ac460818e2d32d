"""Compares kernels with `reference`. The tests run the same cases in Triton's interpreter."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Norm,
    Sampling,
)
from engine.backends.base import Backend
from engine.backends.triton import segments
from engine.models.spec import HEAD_SIZES, Dtype
from engine.quantization.weight import DenseWeight
from engine.runner.input_batch import noise_key
from gpucheck import layer_features, lora, op_kernels, sparse
from gpucheck.comparing import Case, compare, named, on, oracle, output, randn, replaced, runtime_of
from gpucheck.paged import Paged, attention_options, ints
from gpucheck.penalties import penalize

DTYPES: tuple[Dtype, ...] = ("float32", "float16", "bfloat16")
# These are rows of (cached, new) tokens.
_DECODE = ((0, 1), (63, 1), (64, 1), (200, 1))
_SEVERAL = ((0, 3), (62, 5))
_PREFILL = ((0, 35), (63, 1), (50, 20))
_OVER_A_PREFIX = ((60, 9),)
_MIXED = ((5, 1), (140, 1), (530, 19), (0, 1))
# A rule is a temperature, a top-k and a top-p.
_RULES = (
    (0, 0, 1), (0, 5, 0.5), (1, 0, 1), (0.3, 0, 1), (1e-5, 0, 1), (1e-44, 3, 1), (1.5, 2, 1),
    (1, 1, 1), (1, 2**31 - 1, 1), (1, 0, 0.6), (1, 0, 0), (2, 40, 0.9), (0.6, 20, 0.95),
    (1, 4500, 0.99), (3, 0, 0.999),
)  # fmt: skip


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    """A case raises AssertionError if it fails. The head's shape changes with its size."""
    case = functools.partial(named, dtype)
    for head_size, block, group in zip(HEAD_SIZES, (12, 1, 16, 32), (7, 3, 4, 1), strict=True):
        yield case(attention, head_size=head_size, block_size=block, group=group)
        yield case(rotary_write, head_size=head_size, normed=head_size >= 128)
    yield case(rotary_write, head_size=256, normed=True, rotary_size=64)
    yield case(rotary_write, head_size=32, normed=False, rotary_size=18)
    yield from (case(add_norm, width=width) for width in (100, 4096))
    yield from (case(gated_activation, width=width) for width in (100, 1100))
    yield from (case(copy_tokens, heads=heads, head_size=128) for heads in (3, 10))
    yield from map(case, (linear, wide_linear))
    yield from (case(fp8_attention, has_fp8=has_fp8) for has_fp8 in (False, True))
    if dtype == "float32":
        yield from map(case, (many_heads, mixed_step, full_workspace, steps_in_turn))
        yield from (case(sample, vocab=vocab) for vocab in (3, 9000))
        yield from (case(penalize, vocab=vocab) for vocab in (7, 4500))
        yield case(skipped_samples)
        yield from map(case, (feed_tokens, checksum, many_rows, leaping_scores, broken_logits))
    if dtype == "float16":
        yield case(huge_pool)
    yield from op_kernels.cases(dtype)
    yield from layer_features.cases(dtype)
    yield from sparse.cases(dtype)
    yield from lora.cases(dtype)


def run(backend: Backend, case: Case) -> None:
    torch.manual_seed(0)
    case(backend)


def _attend(backend: Backend, paged: Paged, data: Tensor, qkv: Tensor) -> list[Tensor]:
    shape = (len(qkv), qkv.shape[1] - 2 * paged.heads * paged.head_size)
    arguments = (on(backend, qkv), paged.cache(backend, data), paged.batch(backend))
    options = attention_options(2 * paged.head_size**-0.5)
    return [output(backend, backend.attention.paged_attention, shape, *arguments, options)]


def _check_attention(backend: Backend, paged: Paged, tokens: int, group: int) -> None:
    data = randn(backend, 2, len(paged.all_slots), paged.heads, paged.head_size)
    qkv = randn(backend, tokens, (group + 2) * paged.heads * paged.head_size)
    compare(backend, lambda ops: _attend(ops, paged, data, qkv))


def attention(backend: Backend, head_size: int, block_size: int, group: int) -> None:
    """A GPU's size sets the number of parts, so this pretends to several sizes."""
    runtime = runtime_of(backend)
    shapes = ((_DECODE, 0), (_SEVERAL, 1), (_PREFILL, 0), (_OVER_A_PREFIX, 10))
    for rows, processors in (*shapes, (_DECODE[-1:], runtime.processors)):
        with replaced(runtime, "processors", processors):
            paged = Paged(rows, block_size, 2, head_size)
            _check_attention(backend, paged, sum(new for _, new in rows), group)


def fp8_attention(backend: Backend, has_fp8: bool) -> None:
    """A GPU with FP8 also runs the kernels of one without."""
    with replaced(backend.runtime, "has_fp8", has_fp8 and runtime_of(backend).has_fp8):
        for rows in (((0, 1), (70, 1)), ((5, 20),)):
            paged = Paged(rows, 16, 1, 64, dtype="float8_e4m3fn")
            _check_attention(backend, paged, sum(new for _, new in rows), 2)
        op_kernels.latent_write(backend, 2, 32, 16, dtype="float8_e4m3fn")
        op_kernels.latent_attention(backend, 3, 48, 16, ((33, 2),), 0, dtype="float8_e4m3fn")


def many_heads(backend: Backend) -> None:
    """A KV head has more query heads than the least tile holds."""
    _check_attention(backend, Paged([(70, 2)], 16, 1, 32), 2, 24)


def mixed_step(backend: Backend) -> None:
    """Decode rows and a prompt are launched apart, and a context of each kind is cut in two."""
    _check_attention(backend, Paged(_MIXED, 16, 1, 32), 22, 1)


def full_workspace(backend: Backend) -> None:
    """The workspace holds three of the five segments' results, or none."""
    for slots in (3, 0):
        with replaced(segments, "PARTIAL_FLOATS", slots * (32 + 2) + 4):
            _check_attention(backend, Paged([(3, 1), (520, 1)], 16, 1, 32), 2, 1)


def steps_in_turn(backend: Backend) -> None:
    """A step of the same shape as the last one does not take over its list of parts."""
    for rows in ([(3, 1), (130, 1)], [(130, 1), (3, 1)]):
        _check_attention(backend, Paged(rows, 16, 1, 32), 2, 1)


def many_rows(backend: Backend) -> None:
    """There are more tiles than the plan takes at once."""
    rows = [(index % 5, 1 + index % 2) for index in range(140)]
    _check_attention(backend, Paged(rows, 4, 1, 32), 210, 2)


def leaping_scores(backend: Backend) -> None:
    paged, data = Paged([(380, 2), (399, 1)], 16, 1, 64), torch.randn(2, 782, 1, 64) / 8
    data[0] += torch.tensor([-1.0, 1, -1, 1.01]).repeat_interleave(100).repeat(2)[:782, None, None]
    compare(backend, lambda ops: _attend(ops, paged, data, torch.full((3, 3 * 64), 4.0)))


def _rotate(backend: Backend, paged: Paged, qkv: Tensor, *tables: Tensor) -> list[Tensor]:
    """Returns the rotated heads and the cached tokens. `tables` are cos_sin and any norms."""
    cache, batch, qkv = paged.cache(backend), paged.batch(backend), on(backend, qkv)
    norm_weights: Any = tuple(on(backend, norm_weight) for norm_weight in tables[1:]) or None
    cos_sin = tables[0].to(backend.device)
    options = AttentionOptions(
        scale=1, cos_sin=cos_sin, qk_norm_weights=norm_weights, qk_norm_epsilon=0.01
    )
    backend.attention.rotary_write(qkv, cache, batch, options)
    shape = (2, len(qkv), paged.heads, paged.head_size)
    cached = output(backend, backend.attention.read_cache, shape, cache, batch.slots)
    first = int(batch.block_tables.min())
    written = sum(int((~pool[first:].isnan()).sum()) for pool in (cache.keys, cache.values))
    assert written == cached.numel(), "it wrote other slots"
    return [qkv, cached]


def rotary_write(
    backend: Backend, head_size: int, normed: bool, rotary_size: int | None = None
) -> None:
    paged = Paged([(0, 7), (33, 1), (14, 3)], 16, 3, head_size)
    qkv, cos_sin = randn(backend, 11, 21 * head_size), torch.randn(40, rotary_size or head_size)
    norm_weights = [randn(backend, head_size) for _ in range(2)] if normed else []
    compare(backend, lambda ops: _rotate(ops, paged, qkv, cos_sin, *norm_weights))


def huge_pool(backend: Backend) -> None:
    """The blocks in use lie past element 2**31 of each pool. The rest is never touched."""
    rows, heads, size = [(40, 1), (3, 2)], 2, 128
    near, far = (Paged(rows, 16, heads, size, first) for first in (0, 2**31 // (16 * heads * size)))
    data, qkv = randn(backend, 2, 46, heads, size), randn(backend, 3, 4 * heads * size)
    cos_sin = torch.randn(41, size)

    def compute(ops: Backend) -> list[Tensor]:
        paged = far if ops is backend else near
        return _attend(ops, paged, data, qkv) + _rotate(ops, paged, qkv, cos_sin)

    compare(backend, compute)


def add_norm(backend: Backend, width: int) -> None:
    residual, delta = randn(backend, 2, 5, width)
    norm_weight = randn(backend, width)

    def compute(ops: Backend) -> list[Tensor]:
        updated, norm = on(ops, residual), Norm(on(ops, norm_weight), 0.01)
        outputs = [
            output(ops, ops.ops.add_norm, (5, width), updated, added, norm)
            for added in (None, on(ops, delta))
        ]
        return [*outputs, updated]

    compare(backend, compute)


def gated_activation(backend: Backend, width: int) -> None:
    gate_up = randn(backend, 3, 2 * width, spread=5)
    gate_up[0, :4] = torch.tensor([-1000, -70, 100, 1000])
    compare(
        backend, lambda ops: [output(ops, ops.ops.gated_activation, (3, width), on(ops, gate_up))]
    )


def linear(backend: Backend) -> None:
    """This case also covers the other work that torch does."""
    weight, bias = randn(backend, 200, 72), randn(backend, 200)
    x, ids = randn(backend, 5, 72, spread=0.1), ints([0, 199, 7, 7])

    def compute(ops: Backend) -> list[Tensor]:
        prepared, inputs = ops.matmul.prepare_weight(DenseWeight(weight)), on(ops, x)
        return [
            output(ops, ops.matmul.linear, (5, 200), inputs, prepared, on(ops, bias)),
            output(ops, ops.matmul.linear, (5, 200), inputs, prepared, None, dtype=torch.float32),
            output(ops, ops.matmul.embed, (4, 72), prepared, on(ops, ids)),
            output(ops, ops.ops.select_rows, (4, 72), inputs, on(ops, ids % 5)),
        ]

    compare(backend, compute)


def wide_linear(backend: Backend) -> None:
    """A router's logits are never rounded to 16 bits."""
    weight, bias = randn(backend, 40, 1000, spread=0.03), randn(backend, 40)
    for tokens, has_bias in itertools.product((1, 5, 70), (False, True)):
        x = randn(backend, tokens, 1000)
        arguments = (on(backend, x), on(backend, weight), on(backend, bias) if has_bias else None)
        ours = output(backend, backend.matmul.linear, (tokens, 40), *arguments, dtype=torch.float32)
        expected = x @ weight.T + bias if has_bias else x @ weight.T
        torch.testing.assert_close(ours, expected, rtol=3e-5, atol=3e-5)


def feed_tokens(backend: Backend) -> None:
    token_ids, rows = on(backend, ints(range(200))), ints([-1, 2, 0, 1] * 50)
    backend.sampler.feed_tokens(token_ids[:196], on(backend, rows), on(backend, ints([20, -1, 22])))
    fed = [token for first in range(0, 196, 4) for token in (first, 22, 20, 0)]
    assert token_ids.tolist() == [*fed, 196, 197, 198, 199], "the tokens differ"


def copy_tokens(backend: Backend, heads: int, head_size: int) -> None:
    paged = Paged([(0, 18), (0, 3)], 16, heads, head_size)
    data = randn(backend, 2, 21, heads, head_size)
    cache, slots = paged.cache(backend, data), paged.all_slots
    pools = torch.stack([cache.keys, cache.values]).cpu().flatten(1, 2).float()
    assert pools[:, slots].equal(data), "the pool does not hold what was unpacked"
    assert int((~pools.isnan()).sum()) == data.numel(), "it wrote other slots"
    read = output(
        backend, backend.attention.read_cache, data.shape, cache, on(backend, slots.flip(0))
    )
    assert read.float().equal(data.flip(1)), "the frame does not hold the pool's tokens"


def checksum(backend: Backend) -> None:
    for size in (8, 128, 8 * 4096, 8 * 9001):
        data = torch.randint(256, (size,), dtype=torch.uint8)
        x = data.numpy().view(np.uint64)
        x = x + np.arange(1, len(x) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
        total = output(
            backend, backend.runtime.checksum, (1,), on(backend, data), dtype=torch.int64
        )
        plain = output(oracle(), oracle().runtime.checksum, (1,), data, dtype=torch.int64)
        assert int(total) % 2**64 == int(plain) % 2**64 == int(x.sum()), f"{size} bytes differ"


def _draw(
    backend: Backend, logits: Tensor, rules: Sequence[Sequence[float]], skips: Tensor | None = None
) -> list[int]:
    temperatures, top_ks, top_ps = zip(*rules, strict=True)
    tensors = (
        torch.tensor(temperatures, dtype=torch.float32),
        ints(top_ks),
        torch.tensor(top_ps, dtype=torch.float32),
        ints(noise_key(7, 0, position) for position in range(len(rules))),
    )
    sampling = Sampling(*(tensor.to(backend.device) for tensor in tensors))
    if skips is not None:
        sampling = dataclasses.replace(sampling, skips=on(backend, skips))
    shape, logits = (len(rules),), logits.to(backend.device)
    return output(
        backend, backend.sampler.sample, shape, logits, sampling, dtype=torch.int32
    ).tolist()


def sample(backend: Backend, vocab: int) -> None:
    """Some logits are nearly flat, some are steep, and some tie as they do in 16 bits."""
    rules = _RULES * 3
    spreads = torch.tensor([0.01, 3, 2]).repeat_interleave(len(_RULES))
    logits = torch.randn(len(rules), vocab) * spreads[:, None]
    logits[-len(_RULES) :].round_()
    logits[::4, 1] = -torch.inf
    ours, theirs = _draw(backend, logits, rules), _draw(oracle(), logits, rules)
    wrong = [rule for rule, a, b in zip(rules, ours, theirs, strict=True) if a != b]
    assert not wrong, f"the tokens differ under the rules {wrong}"


def skipped_samples(backend: Backend) -> None:
    """A skipped sample keeps what `output` filled its buffer with."""
    logits, rules = torch.randn(3, 700), [(1, 5, 0.9)] * 3
    first, _, last = _draw(oracle(), logits, rules)
    assert _draw(backend, logits, rules, ints([0, 1, 0])) == [first, -7, last], "the tokens differ"


def broken_logits(backend: Backend) -> None:
    logits = torch.randn(4, 1001)
    logits[0, 1000], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, [700, 19, 531]] = 50
    assert _draw(backend, logits, [(0, 0, 1)] * 4) == [-1, -1, -1, 19], "greedy differs"
    assert _draw(backend, logits[:3], [(1, 5, 0.9)] * 3) == [-1] * 3, "sampling differs"
