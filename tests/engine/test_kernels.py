"""Every native kernel against `reference`, on each instruction set that this machine runs."""

import dataclasses
import itertools

import pytest
import torch
from torch.testing import assert_close

from engine.backends.arguments import (
    AttentionOptions,
    Norm,
    Sampling,
)
from engine.backends.base import BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.backend import cpu_backend
from engine.backends.cpu.native import ISA_VARIABLE
from engine.backends.reference.backend import reference_backend
from engine.errors import ConfigError
from engine.models.spec import HEAD_SIZES, KVSpec
from engine.quantization.weight import DenseWeight
from engine.runner.input_batch import noise_key
from gpucheck import layer_features
from gpucheck.paged import Paged, attention_options, ints
from gpucheck.penalties import penalize

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The oracle works in float32 on values that the storage type holds exactly.
REFERENCE = reference_backend(BackendOptions(torch.float32))
CLOSE = {"rtol": 2e-5, "atol": 2e-5}


@pytest.fixture(params=_kernels.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    return request.param


def cpu(dtype=torch.float32, threads=1):
    return cpu_backend(BackendOptions(dtype, threads))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).float()


def output(kernel, shape, *arguments, dtype=torch.float32):
    """Runs a kernel into a buffer with a guard behind it."""
    size = torch.Size(shape).numel()
    buffer = torch.full((size + 64,), -7, dtype=dtype)
    kernel(buffer[:size].view(shape), *arguments)
    assert (buffer[size:] == -7).all()
    return buffer[:size].view(shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("outputs", "depth"), [(64, 32), (1, 1), (200, 77), (130, 576), (70, 1100)]
)
def test_linear(dtype, outputs, depth, threads):
    backend, weight = cpu(dtype, threads), randn(outputs, depth, dtype=dtype)
    packed = backend.matmul.prepare_weight(DenseWeight(weight))
    for rows, bias in itertools.product([*range(1, 14), 97, 300], [None, randn(outputs)]):
        x = (torch.randn(rows, depth) / depth**0.5).to(dtype).float()
        expected = output(REFERENCE.matmul.linear, (rows, outputs), x, weight, bias)
        assert_close(
            output(backend.matmul.linear, (rows, outputs), x, packed, bias), expected, **CLOSE
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_product_does_not_depend_on_its_batch_or_the_threads(dtype):
    one, three, x = cpu(dtype), cpu(dtype, 3), randn(110, 1100)
    weight = one.matmul.prepare_weight(DenseWeight(randn(200, 1100)))
    alone = torch.cat([output(one.matmul.linear, (1, 200), row[None], weight, None) for row in x])
    for rows in (2, 3, 4, 5, 6, 7, 110):
        assert output(three.matmul.linear, (rows, 200), x[:rows], weight, None).equal(alone[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(dtype, threads):
    backend, table, ids = (
        cpu(dtype, threads),
        randn(150, 37, dtype=dtype),
        ints([0, 149, 64, 63, 7]),
    )
    embedded = output(
        backend.matmul.embed, (5, 37), backend.matmul.prepare_weight(DenseWeight(table)), ids
    )
    assert embedded.equal(output(REFERENCE.matmul.embed, (5, 37), table, ids))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_exactly(dtype):
    backend, table = cpu(dtype), torch.arange(1 << 16).to(torch.int16).view(dtype).view(64, 1024)
    widened = output(
        backend.matmul.embed,
        (64, 1024),
        backend.matmul.prepare_weight(DenseWeight(table)),
        ints(range(64)),
    )
    assert_close(widened, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [5, 64, 100])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(width, adds, threads):
    residual, delta, norm_weight = randn(7, width), randn(7, width) if adds else None, randn(width)
    ours, theirs = residual.clone(), residual.clone()
    expected = output(REFERENCE.ops.add_norm, (7, width), theirs, delta, Norm(norm_weight, 0.01))
    actual = output(
        cpu(threads=threads).ops.add_norm, (7, width), ours, delta, Norm(norm_weight, 0.01)
    )
    assert_close(actual, expected, **CLOSE)
    assert ours.equal(theirs)


@pytest.mark.parametrize("width", [5, 64, 100])
def test_gated_activation(width, threads):
    gate_up = randn(7, 2 * width) * 5
    gate_up[0, :4] = torch.tensor([-1000, -70, 100, 1000])
    expected = output(REFERENCE.ops.gated_activation, (7, width), gate_up)
    actual = output(cpu(threads=threads).ops.gated_activation, (7, width), gate_up)
    assert_close(actual, expected, **CLOSE)


def test_select_rows(threads):
    x, indices = randn(9, 21), ints([8, 0, 3, 3])
    expected = output(REFERENCE.ops.select_rows, (4, 21), x, indices)
    assert output(cpu(threads=threads).ops.select_rows, (4, 21), x, indices).equal(expected)


def test_feed_tokens(threads):
    for backend in (cpu(threads=threads), REFERENCE):
        token_ids = ints([10, 11, 12, 13])
        backend.sampler.feed_tokens(token_ids, ints([-1, 2, 0, 1]), ints([20, -1, 22]))
        assert token_ids.tolist() == [10, 22, 20, 0]


def read(backend, cache, slots):
    shape = (2, len(slots), cache.spec.heads, cache.spec.head_size)
    return output(backend.attention.read_cache, shape, cache, slots, dtype=backend.options.dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e4m3fn])
@pytest.mark.parametrize(("block_size", "head_size"), [(16, 64), (24, 48), (40, 128), (3, 16)])
def test_runs_of_tokens_are_copied_as_single_tokens_are(dtype, block_size, head_size):
    attention = cpu().attention
    spec = KVSpec(3, head_size, str(dtype).removeprefix("torch."))
    runs = (
        range(3 * block_size + 1, 5 * block_size),
        [7, 2],
        range(block_size, 3 * block_size - 1),
    )
    slots = ints([*dict.fromkeys(itertools.chain(*runs))])
    data = torch.randint(1, 64, (2, len(slots), 3, head_size * dtype.itemsize), dtype=torch.uint8)
    whole, singly = (attention.allocate_cache(spec, 6, block_size) for _ in range(2))
    attention.write_cache(whole, slots, data.view(dtype))
    for token, slot in enumerate(slots.split(1)):
        attention.write_cache(singly, slot, data[:, token].contiguous().view(dtype))
    for ours, theirs in zip(whole.tensors, singly.tensors, strict=True):
        assert ours.view(torch.uint8).equal(theirs.view(torch.uint8))
    attention.read_cache((copied := torch.zeros_like(data)).view(dtype), singly, slots)
    assert copied.equal(data)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(("normed", "unrotated"), [(False, 0), (True, 0), (False, 14), (True, 24)])
def test_rotary_write(dtype, head_size, normed, unrotated, threads):
    paged = Paged([(0, 20), (33, 1), (5, 3)], 16, 2, head_size)
    qkv, cos_sin = randn(24, 10 * head_size), randn(40, head_size - unrotated)
    norm_weights = (randn(head_size), randn(head_size)) if normed else None
    options = AttentionOptions(
        scale=1, cos_sin=cos_sin, qk_norm_weights=norm_weights, qk_norm_epsilon=0.01
    )
    results = []
    for backend in (cpu(dtype, threads), REFERENCE):
        cache, rotated = paged.cache(backend), qkv.clone()
        backend.attention.rotary_write(rotated, cache, paged.batch(backend), options)
        results.append((rotated, read(backend, cache, paged.batch(backend).slots)))
        assert (~cache.keys.isnan()).sum() == (~cache.values.isnan()).sum() == 24 * 2 * head_size
    (rotated, cached), (expected, _) = results
    assert_close(rotated, expected, **CLOSE)
    keys_values = rotated.view(24, 10, head_size)[:, 6:].unflatten(1, (2, 2)).transpose(0, 1)
    assert cached.equal(keys_values.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(dtype):
    backend, paged = cpu(dtype), Paged([(0, 512)], 16, 1, 256)
    ties = (torch.arange(1 << 16, dtype=torch.int32) << 16) | 0x8000
    values = torch.cat([ties, ties | 0x1000]).view(torch.float32).view(512, 256)
    cache, qkv = paged.cache(backend), torch.cat([torch.zeros(512, 512), values], dim=1)
    options = AttentionOptions(scale=1, cos_sin=torch.ones(512, 256))
    backend.attention.rotary_write(qkv, cache, paged.batch(backend), options)
    stored = read(backend, cache, paged.batch(backend).slots)[1, :, 0]
    assert_close(stored, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [1, 12, 16, 32])
def test_cache_copies_keep_every_token(dtype, block_size):
    paged, data = Paged([(0, 50), (0, 3)], block_size, 3, 64), randn(2, 53, 3, 64, dtype=dtype)
    for backend in (cpu(dtype), REFERENCE):
        copied = read(backend, paged.cache(backend, data), paged.all_slots.flip(0))
        assert copied.float().equal(data.flip(1))


def attend(backend, paged, data, qkv):
    width = qkv.shape[1] - 2 * paged.heads * paged.head_size
    cache = paged.cache(backend, data)
    return output(
        backend.attention.paged_attention,
        (len(qkv), width),
        qkv,
        cache,
        paged.batch(backend),
        attention_options(0.17),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(("block_size", "group"), [(16, 3), (32, 1), (4, 7), (12, 2), (128, 4)])
def test_attention(dtype, head_size, block_size, group, threads):
    paged = Paged([(0, 1), (0, 70), (63, 1), (64, 1), (15, 2), (200, 5)], block_size, 2, head_size)
    data = randn(2, len(paged.all_slots), 2, head_size, dtype=dtype)
    qkv = randn(80, (2 * group + 4) * head_size)
    expected = attend(REFERENCE, paged, data, qkv)
    assert_close(attend(cpu(dtype, threads), paged, data, qkv), expected, **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_does_not_depend_on_chunks_block_size_or_threads(dtype):
    data, qkv = randn(2, 300, 2, 64, dtype=dtype), randn(300, 10 * 64)
    whole = attend(cpu(dtype), Paged([(0, 300)], 16, 2, 64), data, qkv)
    parts = [(299, 300, 16), (64, 65, 5), (3, 80, 32), (0, 1, 1), (128, 129, 16)]
    # The softmax runs over spans of 128 positions: these tiles and blocks straddle them.
    for start, end, block_size in [*parts, (127, 258, 48), (125, 290, 7), (255, 257, 256)]:
        paged = Paged([(start, end - start)], block_size, 2, 64)
        part = attend(cpu(dtype, 2), paged, data[:, :end].contiguous(), qkv[start:end])
        assert part.equal(whole[start:end])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_layer_features(dtype, threads):
    for _, case in layer_features.cases(dtype):
        case(cpu(getattr(torch, dtype), threads))


@pytest.mark.parametrize("window", [1, 7, 128, 150])
def test_a_window_does_not_depend_on_chunks_or_block_size(window):
    data, qkv = randn(2, 300, 2, 112, dtype=torch.bfloat16), randn(300, 10 * 112)
    backend = cpu(torch.bfloat16, 2)
    whole = attend(backend, Paged([(0, 300)], 16, 2, 112, window=window), data, qkv)
    expected = attend(REFERENCE, Paged([(0, 300)], 16, 2, 112, window=window), data, qkv)
    assert_close(whole, expected, **CLOSE)
    for start, end, block_size in [(299, 300, 16), (127, 258, 48), (125, 290, 7), (255, 257, 32)]:
        paged = Paged([(start, end - start)], block_size, 2, 112, window=window)
        part = attend(backend, paged, data[:, :end].contiguous(), qkv[start:end])
        assert part.equal(whole[start:end])


def test_attention_follows_scores_that_leap_from_span_to_span():
    paged = Paged([(380, 20), (399, 1)], 16, 1, 64)
    data, qkv = randn(2, 800, 1, 64), torch.ones(21, 3 * 64)
    leaps = torch.tensor([-15.0, 15, -15, 15.1]).repeat_interleave(128)[:400].repeat(2)
    data[0] = data[0] / 8 + leaps[:, None, None]
    expected = attend(REFERENCE, paged, data, qkv)
    assert_close(attend(cpu(), paged, data, qkv), expected, rtol=1e-4, atol=1e-4)


def sample(backend, logits, temperature=1.0, top_k=0, top_p=1.0, skips=None):
    rows = len(logits)
    sampling = Sampling(
        torch.full((rows,), float(temperature)),
        ints([top_k] * rows),
        torch.full((rows,), float(top_p)),
        ints(noise_key(7, 0, position) for position in range(rows)),
        skips,
    )
    return output(backend.sampler.sample, (rows,), logits.contiguous(), sampling, dtype=torch.int32)


@pytest.mark.parametrize(("vocab", "spread"), [(3, 2), (1001, 2), (1001, 0.01), (1001, 300)])
@pytest.mark.parametrize(
    "rule",
    [
        (0, 0, 1),
        (1, 0, 1),
        (0.3, 0, 1),
        (1.5, 2, 1),
        (1, 0, 0.6),
        (2, 40, 0.9),
        (1, 0, 0),
        (1e-5, 0, 1),
    ],
)
def test_sample(vocab, spread, rule, threads):
    logits = randn(60, vocab) * spread
    logits[::5, 1] = -torch.inf
    assert sample(cpu(threads=threads), logits, *rule).equal(sample(REFERENCE, logits, *rule))


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        ((1, 0, 1), [1, 8, 2, 4, 5]),
        ((0.5, 0, 1), [1, 64, 4, 16, 25]),
        ((1, 3, 1), [0, 8, 0, 4, 5]),
        ((1, 0, 0.6), [0, 8, 0, 0, 5]),
        ((1, 2, 0.6), [0, 1, 0, 0, 0]),  # Top-p applies to what top-k has left.
    ],
)
def test_samples_follow_the_distribution(rule, weights):
    logits = torch.tensor([1.0, 8, 2, 4, 5]).log().expand(20_000, 5)
    seen = sample(cpu(), logits, *rule).bincount(minlength=5) / len(logits)
    expected = torch.tensor(weights) / sum(weights)
    assert_close(seen, expected, rtol=0, atol=0.015)
    assert (seen == 0).equal(expected == 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_logits_give_no_token(temperature):
    logits = randn(3, 100)
    logits[0, 99], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    for backend in (cpu(), REFERENCE):
        assert sample(backend, logits, temperature).tolist() == [-1, -1, -1]


def test_a_skipped_sample_is_left_as_it_was():
    logits = randn(3, 100)
    first, _, last = sample(REFERENCE, logits).tolist()
    assert sample(cpu(), logits, skips=ints([0, 1, 0])).tolist() == [first, -7, last]


@pytest.mark.parametrize("vocab", [7, 1001])
def test_penalize(vocab, threads):
    for backend in (cpu(threads=threads), REFERENCE):
        penalize(backend, vocab)


def test_a_cache_may_have_another_dtype_than_the_weights():
    paged, data, qkv = Paged([(20, 3)], 16, 1, 32), randn(2, 23, 1, 32), randn(3, 96)
    mixed = dataclasses.replace(cpu(torch.float32), options=BackendOptions(torch.bfloat16))
    assert attend(mixed, paged, data, qkv).equal(attend(cpu(torch.bfloat16), paged, data, qkv))


def test_greedy_takes_the_first_of_equal_maxima():
    logits = torch.zeros(1, 100)
    logits[0, [37, 19, 83]] = 1
    assert sample(cpu(), logits, 0).tolist() == sample(REFERENCE, logits, 0).tolist() == [19]


def test_a_capture_runs_nothing_and_its_replay_reads_the_buffers_anew(threads):
    backend, x, out = cpu(threads=threads), randn(4, 8), torch.zeros(2, 8)
    replay = backend.runtime.capture(lambda: backend.ops.select_rows(out, x, ints([3, 1])))
    assert not out.any()
    x.neg_()
    replay()
    assert out.equal(x[[3, 1]])


def test_a_replay_leaves_its_padding_rows_out(threads):
    backend, x, weight, out = cpu(threads=threads), randn(8, 40), randn(70, 40), torch.zeros(8, 70)
    graph = backend.runtime.capture(
        lambda: backend.matmul.linear(
            out, x, backend.matmul.prepare_weight(DenseWeight(weight)), None
        )
    )
    backend.runtime.replay(graph, 5)
    assert_close(out[:5], x[:5] @ weight.T, **CLOSE)
    assert not out[5:].any()


def test_a_team_with_more_threads_than_cores_does_each_item_once():
    backend, residual, ones = cpu(threads=8), torch.zeros(50, 64), torch.ones(50, 64)
    out, norm_weight = torch.empty(50, 64), torch.ones(64)
    graph = backend.runtime.capture(
        lambda: [
            backend.ops.add_norm(out, residual, ones, Norm(norm_weight, 0)) for _ in range(100)
        ]
    )
    for _ in range(100):
        graph()
    assert (residual == 10_000).all()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "mmx")
    with pytest.raises(ConfigError, match=r"cannot run 'mmx'.*portable"):
        cpu()
