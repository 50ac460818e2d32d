"""The cases for windows, sinks, caps, further activations and saved states.

They hold for any backend, so the tests run them on `cpu` too.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import AttentionOptions, ExpertWork, Norm, ScanWeights
from engine.backends.base import Backend
from engine.models.spec import Activation, StateSpec
from gpucheck.comparing import Case, compare, named, on, output, randn
from gpucheck.op_kernels import Rows, stack_of, state_batch, state_cache
from gpucheck.paged import Paged, attention_options, ints

CLAMPED = Activation("clamped_silu", alpha=1.702, limit=1.5)
_ACTIVATIONS = (
    Activation(),
    Activation("gelu_tanh"),
    Activation("gelu_tanh", is_gated=False),
    Activation("relu2", is_gated=False),
    CLAMPED,
)


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    case = functools.partial(named, dtype)
    yield case(attention, head_size=80, window=20, rows=((0, 1), (140, 1), (19, 3)))
    yield case(attention, head_size=48, window=5, rows=((120, 19),), has_sinks=True, cap=3.0)
    yield case(rotary_options, head_size=80, rotary_size=80)
    if dtype == "float32":
        yield case(attention, head_size=512, window=None, rows=((17, 2),), queries_only=True)
        yield case(attention, head_size=16, window=None, rows=((150, 1),), has_sinks=True)
        yield case(rotary_options, head_size=512, rotary_size=0)
        yield case(rotary_options, head_size=48, rotary_size=36, queries_only=True)
        yield case(experts, activation=CLAMPED, has_bias=True)
        yield case(experts, activation=Activation("relu2", is_gated=False), has_bias=False)
        yield case(divided_experts, tokens=5)
        yield from (case(saved_states, kind=kind) for kind in ("mamba", "delta", "convolution"))
    if dtype != "float16":
        yield case(elementwise)


def attention(
    backend: Backend,
    head_size: int,
    window: int | None,
    rows: Rows,
    has_sinks: bool = False,
    cap: float | None = None,
    queries_only: bool = False,
) -> None:
    paged, tokens = Paged(rows, 16, 2, head_size, window=window), sum(new for _, new in rows)
    data = randn(backend, 2, len(paged.all_slots), 2, head_size)
    qkv, sinks = randn(backend, tokens, (6 if queries_only else 10) * head_size), torch.randn(6) + 3

    def compute(ops: Backend) -> list[Tensor]:
        options = dataclasses.replace(
            attention_options(2 * head_size**-0.5),
            sinks=sinks.to(ops.device) if has_sinks else None,
            soft_cap=cap,
            queries_only=queries_only,
        )
        arguments = (on(ops, qkv), paged.cache(ops, data), paged.batch(ops), options)
        return [output(ops, ops.attention.paged_attention, (tokens, 6 * head_size), *arguments)]

    compare(backend, compute)


def rotary_options(
    backend: Backend, head_size: int, rotary_size: int, queries_only: bool = False
) -> None:
    paged = Paged([(11, 2), (0, 1)], 16, 2, head_size)
    qkv = randn(backend, 3, (4 if queries_only else 8) * head_size)
    cos_sin, scales = torch.rand(13, rotary_size), 1 + torch.rand(13)
    query_norm, key_norm = randn(backend, 2, head_size, spread=0.5)

    def compute(ops: Backend) -> list[Tensor]:
        options = AttentionOptions(
            scale=1,
            cos_sin=cos_sin.to(ops.device),
            qk_norm_weights=(on(ops, query_norm), on(ops, key_norm)),
            norms_values=True,
            query_scales=scales.to(ops.device),
            queries_only=queries_only,
        )
        cache, rotated, batch = paged.cache(ops), on(ops, qkv), paged.batch(ops)
        ops.attention.rotary_write(rotated, cache, batch, options)
        read = functools.partial(output, ops, dtype=ops.options.dtype)
        cached = read(ops.attention.read_cache, (2, 3, 2, head_size), cache, batch.slots)
        return [rotated[:, : 4 * head_size], cached.nan_to_num(77)]

    compare(backend, compute)


def elementwise(backend: Backend) -> None:
    x, y = randn(backend, 2, 3, 1100, spread=2)
    x[0, :2] = torch.tensor([-1000, 30])
    weight, columns = randn(backend, 1050), range(30, 1080)

    def compute(ops: Backend) -> list[Tensor]:
        results = [
            output(ops, ops.ops.activate, (3, 1100 // each.inputs), on(ops, x), each)
            for each in _ACTIVATIONS
        ]
        scaled, added, multiplied, normed = (on(ops, x) for _ in range(4))
        ops.ops.scale_add(scaled, 0.3)
        ops.ops.scale_add(added, 2, on(ops, y))
        ops.ops.multiply(multiplied, on(ops, y))
        ops.ops.soft_cap(capped := x.to(ops.device, copy=True), 3)
        ops.ops.sum_squares(squares := torch.empty(3, 1, device=ops.device), normed, columns)
        ops.ops.norm_by_squares(normed, columns, squares, 2100, Norm(on(ops, weight), 0.01))
        return [*results, scaled, added, multiplied, capped, squares, normed]

    compare(backend, compute)


def experts(backend: Backend, activation: Activation, has_bias: bool) -> None:
    hidden, inner, wide = 40, 12, 12 * activation.inputs
    x, ids, weights = randn(backend, 3, hidden), ints([[3, 0], [2, 3], [0, 2]]), torch.rand(3, 2)
    matrices = (
        randn(backend, 4, *shape, spread=0.2) for shape in ((wide, hidden), (hidden, inner))
    )
    gate_up, down = matrices
    extras = {"scales": torch.rand(4)}
    if has_bias:
        extras |= {"gate_up_bias": torch.randn(4, wide), "down_bias": torch.randn(4, hidden)}

    def compute(ops: Backend) -> list[Tensor]:
        buffers = (on(ops, torch.full((3, 2, width), torch.nan)) for width in (wide, inner, hidden))
        given: dict[str, Any] = {name: each.to(ops.device) for name, each in extras.items()}
        work = ExpertWork(*buffers, activation=activation, **given)
        stacks = stack_of(ops, gate_up), stack_of(ops, down)
        arguments = (on(ops, x), stacks, on(ops, ids), weights.to(ops.device), work, False)
        return [output(ops, ops.matmul.run_experts, x.shape, *arguments)]

    compare(backend, compute)


def divided_experts(backend: Backend, tokens: int) -> None:
    """Most choices are another rank's, as in a graph. The last expert moves to the first slot."""
    hidden, inner, shape = 40, 12, (tokens, 8)
    x, ids = randn(backend, tokens, hidden), torch.randint(-6, 3, shape).clamp(min=-1).int()
    ids[0, 0], weights = 0, torch.rand(shape)
    matrices = [randn(backend, 3, *s, spread=0.2) for s in ((2 * inner, hidden), (hidden, inner))]
    biases = [torch.randn(stack.shape[:2]) for stack in matrices]

    def compute(ops: Backend) -> list[Tensor]:
        gate_up, down = (stack_of(ops, stack) for stack in matrices)
        for stack in (gate_up, down):
            first, last = (ops.matmul.matrix_memory(stack, index) for index in (0, 2))
            for to, source in zip(first, last, strict=True):
                to.copy_(source)
        buffers = (on(ops, torch.full((*shape, n), torch.nan)) for n in (2 * inner, inner, hidden))
        gate_up_bias, down_bias = (bias.to(ops.device) for bias in biases)
        work = ExpertWork(
            *buffers, activation=CLAMPED, gate_up_bias=gate_up_bias, down_bias=down_bias
        )
        ops.matmul.run_choices(on(ops, x), (gate_up, down), on(ops, ids), work)
        outputs, total = work.outputs.masked_fill(on(ops, ids)[..., None] < 0, 0), on(ops, x)
        ops.ops.sum_choices(total, outputs, weights.to(ops.device))
        return [outputs, total]

    compare(backend, compute)


def saved_states(backend: Backend, kind: str) -> None:
    """A row of 11 tokens saves two states. Two more rows then go on from those, in other states.

    Their results must be those of the first row's later tokens.
    """
    spec = StateSpec(1, 2, 0 if kind == "convolution" else 16, 16, 4)
    x, steps = randn(backend, 11, spec.channels), torch.randn(11, 2 if kind == "mamba" else 4)
    taps, by_head = torch.randn(4, spec.channels), torch.rand(3, 2)

    def compute(ops: Backend) -> list[Tensor]:
        cache = state_cache(ops, spec, 6)
        rates, step_biases, skips = (each.to(ops.device, copy=True) for each in by_head)
        weights = ScanWeights(rates, step_biases, skips if kind == "mamba" else None, (0.0, 9.0))

        def step(tokens: list[int], rows: Rows, *states: list[int]) -> Tensor:
            own, firsts, saved = states
            batch = dataclasses.replace(
                state_batch(ops, rows, own),
                first_states=on(ops, ints(firsts)),
                saved_states=on(ops, ints(saved)),
            )
            inputs, gates = on(ops, x[tokens]), steps[tokens].to(ops.device)
            arguments: Any = (inputs, taps.to(ops.device), None, cache, batch)
            if kind == "convolution":
                return output(ops, ops.ops.short_convolve, inputs.shape, *arguments)
            convolved = output(ops, ops.ops.convolve, inputs.shape, *arguments)
            arguments = (inputs[:, None], gates, weights, cache, batch)
            return torch.cat(
                [convolved, output(ops, ops.ops.scan, (len(gates), 32), *arguments)], 1
            )

        whole = step([*range(11)], [(0, 11)], [1], [1], [0, 4, 0, 0, 0, 0, 0, 0, 5, 0, 0])
        resumed = step([2, 3, 9], [(2, 2), (9, 1)], [2, 3], [4, 5], [0, 0, 0])
        torch.testing.assert_close(resumed, whole[[2, 3, 9]])
        return [whole, *(pool[1:] for pool in cache.tensors)]

    compare(backend, compute)
