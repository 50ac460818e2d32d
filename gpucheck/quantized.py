"""The cases for quantised weights and the FP8 cache.

`cases` are small enough for Triton's interpreter. `at_real_sizes` are for a GPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import AttentionOptions, ExpertWork
from engine.backends.base import Backend
from engine.models.spec import FP8_LIMIT
from engine.quantization.layouts import ON_LOAD
from engine.quantization.quantized import QuantizedWeight
from engine.quantization.rounding import quantize, round_activations
from engine.quantization.scheme import Activations, Scheme
from gpucheck.comparing import Case, named, on, output, randn, replaced, runtime_of
from gpucheck.paged import Paged, ints

# These are the schemes of the checkpoints that people deploy.
SCHEMES = MappingProxyType(
    {
        "w8a8": Scheme("int8", 0, False, "bfloat16", Activations("int8")),
        "int8": ON_LOAD["int8"][0],
        "w8a16": Scheme("int8", 128, True, "float16"),
        "fp8": ON_LOAD["fp8"][0],
        "block_fp8": Scheme("fp8", 128, activations=Activations("fp8", 128)),
        "gptq": Scheme("int4", 128, False, "float16"),
        "awq": Scheme("int4", 128, True, "float16"),
        "act_order": Scheme("int4", 32, True, "float16"),
        "w4a8": Scheme("int4", activations=Activations("int8")),
        "int4": ON_LOAD["int4"][0],
        "mxfp4": Scheme("fp4", 32, scale_dtype="bfloat16"),
        "nvfp4": Scheme("fp4", 16, scale_dtype="float8_e4m3fn"),
    }
)
_TOLERANCES = MappingProxyType({torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3})


def random_weight(name: str, outputs: int, depth: int, skipped: int = 0) -> QuantizedWeight:
    """The matrix is a rank's part of one that has `skipped` more columns before it.

    Sizes differ between rows and between columns, so that a misplaced scale shows.
    """
    columns = skipped + depth
    sizes = (0.2 + torch.rand(outputs, 1)) * (1.2 + torch.sin(torch.arange(columns) / 20))
    values = (torch.randn(outputs, columns) + 0.3) * sizes / depth**0.5
    weight = quantize(values * 64 if name == "nvfp4" else values, SCHEMES[name])
    if name == "nvfp4":
        weight = dataclasses.replace(weight, row_scales=(1 + torch.rand(outputs)) / 64)
    if name == "act_order":
        order = torch.randperm(columns)
        shuffled = {
            "values": weight.values[:, order],
            "scattered_groups": weight.column_groups[order],
        }
        weight = dataclasses.replace(weight, **shuffled)  # type: ignore[arg-type]
    part = weight.select_columns(range(skipped, columns))
    assert isinstance(part, QuantizedWeight)
    return part


def product(x: Tensor, weight: QuantizedWeight, rounds: bool) -> Tensor:
    """The oracle. `rounds` says whether the backend rounds the input as the weight allows."""
    if rounds and weight.activations:
        x = round_activations(x, weight.activations)
    return (x.double() @ weight.dequantize(torch.float32).double().T).float()


def cases(dtype: str) -> Iterator[tuple[str, Case]]:
    case = functools.partial(named, dtype)
    if dtype == "float32":
        yield from (case(linear, scheme=name, rows=3, outputs=40, depth=144) for name in SCHEMES)
        yield from (case(experts, scheme=name, tokens=3) for name in ("block_fp8", "act_order"))
        yield from (case(heads, scheme=name) for name in ("int8", "nvfp4"))
        yield from map(case, (largest_sums, not_a_number, every_fp8_value))
    for name in ("w8a8", "block_fp8", "awq", "nvfp4") if dtype != "float32" else ():
        yield case(
            linear, scheme=name, rows=3 if dtype == "bfloat16" else 70, outputs=70, depth=272
        )
    if dtype == "float16":
        for name, skipped in (("int8", 32), ("block_fp8", 72), ("int4", 5), ("act_order", 100)):
            yield case(linear, scheme=name, rows=1, outputs=20, depth=150, skipped=skipped)
        yield case(experts, scheme="w8a8", tokens=40)
        yield case(without_fp8, scheme="block_fp8")


def at_real_sizes(dtype: str) -> Iterator[tuple[str, Case]]:
    case = functools.partial(named, dtype)
    for name in ("w8a8", "block_fp8", "awq", "nvfp4") if dtype == "bfloat16" else ():
        yield from (case(linear, scheme=name, rows=r, outputs=2112, depth=7168) for r in (1, 300))


def _rounds(backend: Backend, weight: QuantizedWeight) -> bool:
    """Tensor cores take 8-bit weights whose groups start at a multiple of 32 columns."""
    has_cores = weight.format == "int8" or (weight.format == "fp8" and runtime_of(backend).has_fp8)
    return has_cores and (weight.scales.shape[1] == 1 or weight.offset % 32 == 0)


def _assert_close(backend: Backend, ours: Tensor, expected: Tensor, limit: float = 0) -> None:
    error = float((ours.float() - expected).abs().max() / expected.abs().max())
    limit = limit or _TOLERANCES[backend.options.dtype]
    if backend.device.type == "cuda":  # Tensor cores sum FP8 products with 14 bits or so.
        limit += 5e-4
    assert error < limit, f"the largest error is {error:.1e} of the largest value"


def linear(
    backend: Backend, scheme: str, rows: int, outputs: int, depth: int, skipped: int = 0
) -> None:
    """It covers a bias, float32 logits, and the matrix as an embedding."""
    weight, x = random_weight(scheme, outputs, depth, skipped), randn(backend, rows, depth)
    prepared, bias = backend.matmul.prepare_weight(weight), randn(backend, outputs)
    expected, shape = product(x, weight, _rounds(backend, weight)), (rows, outputs)
    run = functools.partial(output, backend, backend.matmul.linear, shape, on(backend, x), prepared)
    _assert_close(backend, run(on(backend, bias)), expected + bias)
    if rows == 1 or backend.options.dtype == torch.bfloat16:
        _assert_close(backend, run(None, dtype=torch.float32), expected)
    if not skipped:
        ids = ints([outputs - 1, 0, 7])
        embedded = output(backend, backend.matmul.embed, (3, depth), prepared, on(backend, ids))
        _assert_close(backend, embedded, weight.dequantize(torch.float32)[ids])


def without_fp8(backend: Backend, scheme: str) -> None:
    with replaced(backend.runtime, "has_fp8", False):
        linear(backend, scheme, 2, 20, 150)


def heads(backend: Backend, scheme: str) -> None:
    weights, x = [random_weight(scheme, 24, 80) for _ in range(3)], randn(backend, 18, 3, 80)
    stack = backend.matmul.prepare_stack(3, weights.__getitem__)
    expected = [product(x[:, h], each, _rounds(backend, each)) for h, each in enumerate(weights)]
    ours = output(backend, backend.matmul.head_linear, (18, 3, 24), on(backend, x), stack)
    _assert_close(backend, ours, torch.stack(expected, 1))


def experts(
    backend: Backend,
    scheme: str,
    tokens: int,
    rounds: Callable[[Backend, QuantizedWeight], bool] = _rounds,
) -> None:
    count, chosen, hidden, inner = 3, 2, 136, 40
    shapes = ((2 * inner, hidden), (hidden, inner))
    gate_ups, downs = ([random_weight(scheme, *shape) for _ in range(count)] for shape in shapes)
    stacks: Any = [
        backend.matmul.prepare_stack(count, each.__getitem__) for each in (gate_ups, downs)
    ]
    x, (shares, ids) = randn(backend, tokens, hidden), torch.rand(tokens, count).topk(chosen)
    work = ExpertWork(
        *(on(backend, torch.zeros(tokens, chosen, n)) for n in (2 * inner, inner, hidden))
    )
    arguments = (on(backend, x), stacks, on(backend, ids.int()), shares.to(backend.device), work)
    ours = output(backend, backend.matmul.run_experts, x.shape, *arguments, False)
    dtype, expected = backend.activation_dtype, torch.zeros_like(x)
    for token, choice in torch.cartesian_prod(torch.arange(tokens), torch.arange(chosen)):
        gate_up, down = gate_ups[ids[token, choice]], downs[ids[token, choice]]
        gate, up = product(x[token], gate_up, rounds(backend, gate_up)).to(dtype).float().chunk(2)
        gated = (functional.silu(gate) * up).to(dtype).float()
        expected[token] += shares[token, choice] * product(gated, down, rounds(backend, down))
    # A last-bit difference in the first product can round an input of the second the other way.
    limit = 0.03 if SCHEMES[scheme].activations else 4 * _TOLERANCES[dtype]
    _assert_close(backend, ours, expected, limit)


def largest_sums(backend: Backend) -> None:
    """Every product is -128 times -128."""
    weight = random_weight("w8a8", 16, 1024)
    weight.values[:], weight.scales[:] = -128, 1
    arguments = (on(backend, torch.full((1, 1024), -127.5)), backend.matmul.prepare_weight(weight))
    ours = output(backend, backend.matmul.linear, (1, 16), *arguments, None)
    assert (ours == 1024 * 128**2).all(), "a sum saturated"


def not_a_number(backend: Backend) -> None:
    """Rounding does not turn a NaN into a number. It leaves other rows alone, and zeros zero."""
    x = randn(backend, 3, 64)
    x[0, 50], x[2] = torch.nan, 0
    for name in ("w8a8", "fp8"):
        prepared = backend.matmul.prepare_weight(random_weight(name, 16, 64))
        ours = output(backend, backend.matmul.linear, (3, 16), on(backend, x), prepared, None)
        assert ours.isfinite().any(1).tolist() == [False, True, True] and not ours[2].any(), ours


def every_fp8_value(backend: Backend) -> None:
    """The cache rounds as torch does, also at ties, below the normal values and past the limit."""
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes + codes.roll(1)) / 2
    values = torch.stack([codes, ties, ties * 1.001, ties * 0.999, codes * 300, codes / 0])
    paged = Paged([(0, 6)], 16, 1, 256, dtype="float8_e4m3fn")
    cache, batch = paged.cache(backend), paged.batch(backend)
    qkv = on(backend, torch.cat([torch.zeros(6, 512), values], 1))
    options = AttentionOptions(scale=1, cos_sin=torch.ones(6, 256, device=backend.device))
    backend.attention.rotary_write(qkv, cache, batch, options)
    arguments = ((2, 6, 1, 256), cache, batch.slots)
    stored = output(backend, backend.attention.read_cache, *arguments, dtype=cache.keys.dtype)
    expected = values.clamp(-FP8_LIMIT, FP8_LIMIT).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(stored[1, :, 0].float(), expected, rtol=0, atol=0, equal_nan=True)
