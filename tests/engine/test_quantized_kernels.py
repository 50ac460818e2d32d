"""The native kernels for quantised weights and the FP8 cache, on each instruction set."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from engine.backends.base import BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.backend import cpu_backend
from engine.backends.cpu.native import ISA_VARIABLE
from engine.quantization.quantized import QuantizedWeight
from gpucheck import quantized
from gpucheck.comparing import oracle, output
from gpucheck.paged import Paged, attention_options, ints
from gpucheck.quantized import SCHEMES, product, random_weight

FP8 = "float8_e4m3fn"
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(params=_kernels.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    torch.manual_seed(0)


def cpu(dtype=torch.float32, threads=1):
    return cpu_backend(BackendOptions(dtype, threads))


def rounds(weight):
    return weight.format != "fp8"


def linear(backend, x, weight, bias=None):
    prepared = backend.matmul.prepare_weight(weight)
    return output(backend, backend.matmul.linear, (len(x), weight.shape[0]), x, prepared, bias)


def assert_near(ours, expected):
    assert_close(ours, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@every_scheme
@both_dtypes
def test_linear(scheme, dtype):
    """The longest depth takes several chunks. A rank's columns may start within a group."""
    backend, shapes = (
        cpu(dtype),
        [(1, 1, 0), (64, 128, 0), (70, 1100, 0), (130, 77, 45), (20, 192, 96)],
    )
    for shape, rows in itertools.product(shapes, (1, 2, 3, 5, 13)):
        weight, bias = random_weight(scheme, *shape), torch.randn(shape[0]) if rows % 2 else None
        x = torch.randn(rows, shape[1]).to(dtype).float()
        expected = product(x, weight, rounds(weight))
        assert_near(linear(backend, x, weight, bias), expected if bias is None else expected + bias)


@every_scheme
@both_dtypes
def test_a_rows_product_does_not_depend_on_its_batch_or_the_threads(scheme, dtype):
    one, three, x = cpu(dtype), cpu(dtype, 3), torch.randn(110, 1100)
    weight = one.matmul.prepare_weight(random_weight(scheme, 100, 1100, 20))
    alone = torch.cat([output(one, one.matmul.linear, (1, 100), r[None], weight, None) for r in x])
    for rows in (2, 3, 4, 5, 6, 7, 110):
        together = output(three, three.matmul.linear, (rows, 100), x[:rows], weight, None)
        assert together.equal(alone[:rows])


@every_scheme
def test_embed(scheme):
    backend, table, ids = cpu(), random_weight(scheme, 150, 300), ints([0, 149, 64, 63, 21])
    prepared = backend.matmul.prepare_weight(table)
    embedded = output(backend, backend.matmul.embed, (5, 300), prepared, ids)
    assert embedded.equal(table.dequantize(torch.float32)[ids])


@every_scheme
def test_heads_and_experts(scheme):
    """In activation order, each matrix of a stack has its own segments."""
    backend, x = cpu(threads=2), torch.randn(100, 3, 80)
    weights = [random_weight(scheme, 24, 80, 50) for _ in range(3)]
    stack = backend.matmul.prepare_stack(3, weights.__getitem__)
    expected = [product(x[:, head], each, rounds(each)) for head, each in enumerate(weights)]
    ours = output(backend, backend.matmul.head_linear, (100, 3, 24), x, stack)
    assert_near(ours, torch.stack(expected, 1))
    quantized.experts(backend, scheme, 9, lambda _, weight: rounds(weight))


@pytest.mark.parametrize(
    ("scheme", "value"), [("w8a8", -128), ("w8a8", 127), ("w4a8", -8), ("w4a8", 7)]
)
@pytest.mark.parametrize(("x", "rounded"), [(-127.5, -128), (127.5, 127)])
def test_the_largest_integer_sums_are_exact(scheme, value, x, rounded):
    weight = random_weight(scheme, 3, 1024)
    weight.values[:], weight.scales[:] = value, 1
    assert (linear(cpu(), torch.full((7, 1024), x), weight) == 1024 * value * rounded).all()


def test_rounding_keeps_a_nan_and_zeros():
    quantized.not_a_number(cpu())


@both_dtypes
def test_every_fp8_weight_is_exact_and_a_nan_stays_one(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    weight = QuantizedWeight("fp8", codes, torch.ones(256, 1), 1)
    for rows in (1, 6):
        ours = linear(cpu(dtype), torch.ones(rows, 1), weight)
        assert_close(ours, codes.float().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


def test_the_fp8_cache_rounds_as_torch_does():
    for backend in (cpu(), oracle()):
        quantized.every_fp8_value(backend)


def attend(backend, paged, data, qkv):
    arguments = (qkv, paged.cache(backend, data), paged.batch(backend), attention_options(0.17))
    shape = (len(qkv), qkv.shape[1] - 2 * paged.heads * paged.head_size)
    return output(backend, backend.attention.paged_attention, shape, *arguments)


@pytest.mark.parametrize(("head_size", "block_size"), [(32, 16), (64, 12), (256, 32)])
def test_attention_reads_an_fp8_cache(head_size, block_size):
    paged = Paged([(0, 1), (0, 70), (200, 5)], block_size, 2, head_size, dtype=FP8)
    data, qkv = torch.randn(2, 276, 2, head_size), torch.randn(76, 10 * head_size)
    assert_near(attend(cpu(), paged, data, qkv), attend(oracle(), paged, data, qkv))


def test_every_fp8_value_in_the_cache_widens_exactly():
    data = torch.zeros(2, 1, 1, 256)
    data[1] = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ours = attend(cpu(), Paged([(0, 1)], 16, 1, 256, dtype=FP8), data, torch.zeros(1, 768))
    assert_close(ours, data[1, 0], rtol=0, atol=0, equal_nan=True)
