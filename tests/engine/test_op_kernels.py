"""The native expert, latent and state kernels against `reference`, on each instruction set."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from engine.backends.arguments import (
    Batch,
    ExpertWork,
    LatentCache,
    MlaOptions,
    Norm,
    ScanWeights,
    StateCache,
)
from engine.backends.base import Backend, BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.backend import cpu_backend
from engine.backends.cpu.native import ISA_VARIABLE, choose_instruction_set
from engine.backends.reference.backend import reference_backend
from engine.models.spec import LatentSpec, Routing, StateSpec
from engine.quantization.weight import DenseWeight
from gpucheck.paged import Paged, ints, mla_options

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The oracle works in float32 on values that the storage type holds exactly.
REFERENCE = reference_backend(BackendOptions(torch.float32))
Rows = Sequence[tuple[int, int]]  # Of cached and new tokens.


@pytest.fixture(params=_kernels.instruction_sets(), autouse=True)
def instruction_set(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    torch.manual_seed(0)


def cpu(dtype: torch.dtype = torch.float32, threads: int = 3) -> Backend:
    return cpu_backend(BackendOptions(dtype, threads))


def randn(*shape: int, dtype: torch.dtype = torch.float32, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype).float()


def nans(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype)


def close(actual: Tensor, expected: Tensor, tolerance: float = 2e-5) -> None:
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def same(actual: Tensor, expected: Tensor) -> None:
    close(actual, expected, 0)


def output(kernel: Callable[..., None], shape: Sequence[int], *arguments: object) -> Tensor:
    """Runs a kernel into a poisoned buffer with a guard behind it."""
    size = torch.Size(shape).numel()
    buffer = nans(size + 64)
    kernel(buffer[:size].view(*shape), *arguments)
    assert buffer[:size].isfinite().all()
    assert buffer[size:].isnan().all()
    return buffer[:size].view(*shape)


def stack(backend: Backend, matrices: Tensor) -> Any:
    return backend.matmul.prepare_stack(len(matrices), lambda i: DenseWeight(matrices[i]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear_with_a_few_outputs(dtype: torch.dtype) -> None:
    backend = cpu(dtype)
    for outputs, rows in itertools.product(range(1, 9), (1, 2, 13)):
        weight, x = randn(outputs, 68, dtype=dtype), randn(rows, 68, dtype=dtype)
        packed = backend.matmul.prepare_weight(DenseWeight(weight))
        close(output(backend.matmul.linear, (rows, outputs), x, packed, None), x @ weight.T)


def test_a_stack_holds_one_unpacked_matrix_at_a_time() -> None:
    seen: list[weakref.ref[Tensor]] = []

    def read(_: int) -> DenseWeight:
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(matrix := randn(64, 8)))
        return DenseWeight(matrix)

    cpu().matmul.prepare_stack(3, read)
    assert len(seen) == 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "depth"), [(128, 16), (12, 7), (68, 2100)])
def test_head_linear(dtype: torch.dtype, outputs: int, depth: int) -> None:
    matrices = randn(3, depth, outputs, dtype=dtype, scale=depth**-0.5).mT  # Not contiguous.
    x, shape = randn(31, 3, depth, dtype=dtype), (31, 3, outputs)
    packed = stack(cpu(dtype), matrices)
    whole = output(cpu(dtype).matmul.head_linear, shape, x, packed)
    close(whole, output(REFERENCE.matmul.head_linear, shape, x, stack(REFERENCE, matrices)))
    for rows in (1, 2, 7):
        part = output(cpu(dtype, 1).matmul.head_linear, (rows, 3, outputs), x[-rows:], packed)
        same(part, whole[-rows:])


class FusedMoe:
    """Tokens choose three of the odd experts. The even ones hold NaN."""

    def __init__(self, dtype: torch.dtype, tokens: int, hidden: int, inner: int) -> None:
        self.gate_up = randn(10, 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5)
        self.down = randn(10, hidden, inner, dtype=dtype, scale=inner**-0.5)
        self.gate_up[::2] = self.down[::2] = torch.nan
        self.x, self.weights = randn(tokens, hidden, dtype=dtype), torch.rand(tokens, 3)
        self.ids = (2 * torch.rand(tokens, 5).argsort()[:, :3] + 1).int()

    def run(
        self, backend: Backend, rows: slice = slice(None), onto: Tensor | None = None
    ) -> Tensor:
        x, inner = self.x[rows], self.down.shape[2]
        work = ExpertWork(*(nans(len(x), 3, width) for width in (2 * inner, inner, x.shape[1])))
        stacks = stack(backend, self.gate_up), stack(backend, self.down)
        out = nans(*x.shape) if onto is None else onto.clone()
        backend.matmul.run_experts(
            out, x, stacks, self.ids[rows], self.weights[rows], work, onto is not None
        )
        return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "inner"), [(64, 12), (77, 68), (2100, 5)])
def test_run_experts(dtype: torch.dtype, hidden: int, inner: int) -> None:
    experts, onto = FusedMoe(dtype, 50, hidden, inner), randn(50, hidden)
    # This set rounds the second product's input.
    rounds = dtype == torch.bfloat16 and choose_instruction_set() == "avx512_bf16"
    whole = experts.run(cpu(dtype))
    assert whole.isfinite().all()
    close(whole, experts.run(REFERENCE), 3e-2 if rounds else 2e-5)
    same(experts.run(cpu(dtype, 2), onto=onto), onto + whole)
    for rows in (slice(49, 50), slice(3, 12)):
        same(experts.run(cpu(dtype, 1), rows), whole[rows])


def route(
    backend: Backend, logits: Tensor, bias: Tensor | None, rule: Routing, chosen: int
) -> tuple[Tensor, Tensor]:
    ids = torch.full((len(logits), chosen), -1, dtype=torch.int32)
    weights = nans(len(logits), chosen)
    backend.ops.route(ids, weights, logits, bias, rule)
    return ids, weights


ROUTERS = [
    (256, 8, True, Routing(True, 2.5, 8, 4)),
    (512, 10, False, Routing(True)),
    (1024, 32, False, Routing(False, 2)),
    (6, 2, True, Routing(False, 1, 3, 1)),
    (20, 3, False, Routing(True, 1, 4, 2)),
    (3, 3, False, Routing(True)),
]


@pytest.mark.parametrize(("experts", "chosen", "has_bias", "rule"), ROUTERS)
def test_route(experts: int, chosen: int, has_bias: bool, rule: Routing) -> None:
    logits, bias = randn(20, experts, scale=2), randn(experts) - 1 if has_bias else None
    logits[0], logits[1] = 0, logits[1].round()  # Ties.
    ids, weights = route(cpu(), logits, bias, rule, chosen)
    expected_ids, expected_weights = route(REFERENCE, logits, bias, rule, chosen)
    same(ids, expected_ids)
    close(weights, expected_weights, 2e-6)
    same(route(cpu(threads=1), logits[7:8], bias, rule, chosen)[1], weights[7:8])


@pytest.mark.parametrize(("experts", "chosen", "has_bias", "rule"), ROUTERS)
def test_broken_logits_still_name_experts(
    experts: int, chosen: int, has_bias: bool, rule: Routing
) -> None:
    logits, bias = randn(6, experts), torch.zeros(experts) if has_bias else None
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[row] = logits[3 + row, -1] = value
    ids, weights = route(cpu(), logits, bias, rule, chosen)
    same(ids, route(REFERENCE, logits, bias, rule, chosen)[0])
    assert weights[[0, 3], 0].isnan().all()


@pytest.mark.parametrize(("width", "gate_width"), [(5, 5), (100, 100), (100, 1)])
def test_sigmoid_gate(width: int, gate_width: int) -> None:
    ours, gate = randn(7, width), randn(7, gate_width, scale=5)
    theirs, gate[:2, 0] = ours.clone(), torch.tensor([-1000, 1000])
    cpu().ops.sigmoid_gate(ours, gate)
    REFERENCE.ops.sigmoid_gate(theirs, gate)
    close(ours, theirs)


@pytest.mark.parametrize("size", [12, 48, 96])
@pytest.mark.parametrize("gates_first", [False, True])
def test_gated_norm(size: int, gates_first: bool) -> None:
    ours, gate, norm_weight = randn(7, 96), randn(7, 96, scale=3), randn(96)
    theirs = ours.clone()
    cpu().ops.gated_norm(ours, gate, Norm(norm_weight, 0.01), size, gates_first)
    REFERENCE.ops.gated_norm(theirs, gate, Norm(norm_weight, 0.01), size, gates_first)
    close(ours, theirs)


def latent_cache(backend: Backend, paged: Paged, rank: int, rotary_size: int) -> LatentCache:
    shape = (paged.batch(backend).block_tables.numel(), paged.block_size, rank + rotary_size)
    dtype: Any = str(backend.options.dtype).removeprefix("torch.")
    spec = LatentSpec(rank, rotary_size, dtype)
    return LatentCache(spec, nans(*shape, dtype=backend.options.dtype))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e4m3fn])
@pytest.mark.parametrize(("rank", "rotary_size"), [(16, 16), (80, 48), (512, 128)])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_latent_write(
    dtype: torch.dtype, rank: int, rotary_size: int, is_interleaved: bool
) -> None:
    paged = Paged([(0, 20), (33, 1), (5, 3)], 12, 1, 1)
    queries, latents = randn(24, 3, rotary_size), randn(24, rank + rotary_size)
    options = MlaOptions(
        scale=1,
        cos_sin=randn(40, rotary_size),
        is_interleaved=is_interleaved,
        latent_norm=Norm(randn(rank), 0.01),
    )
    results = []
    for backend in (cpu(dtype), cpu(threads=1), REFERENCE):
        cache, rotated = latent_cache(backend, paged, rank, rotary_size), queries.clone()
        backend.attention.latent_write(rotated, latents, cache, paged.batch(backend), options)
        results.append((rotated, cache.latents))
    (rotated, stored), (_, wide), (expected_rotated, expected) = results
    close(rotated, expected_rotated)
    close(wide, expected)
    same(stored.float(), wide.to(dtype).float())


def attend(backend: Backend, paged: Paged, latents: Tensor, queries: Tensor, rank: int) -> Tensor:
    cache = latent_cache(backend, paged, rank, latents.shape[1] - rank)
    cache.latents.flatten(0, 1)[paged.all_slots] = latents.to(backend.options.dtype)
    plain, rotary = (part.contiguous() for part in queries.tensor_split([rank], dim=-1))
    batch, scale = paged.batch(backend), latents.shape[1] ** -0.5
    return output(
        backend.attention.latent_attention,
        plain.shape,
        plain,
        rotary,
        cache,
        batch,
        mla_options(scale),
    )


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("rank", "rotary_size", "heads", "block_size"),
    [(16, 16, 1, 1), (48, 32, 5, 12), (512, 64, 16, 16), (512, 128, 3, 64), (32, 16, 128, 16)],
)
def test_latent_attention(
    dtype: torch.dtype, rank: int, rotary_size: int, heads: int, block_size: int
) -> None:
    paged = Paged([(0, 1), (0, 14), (47, 1), (48, 1), (45, 5), (150, 2)], block_size, 1, 1)
    latents = randn(len(paged.all_slots), rank + rotary_size, dtype=dtype)
    inputs = (paged, latents, randn(24, heads, rank + rotary_size), rank)
    close(attend(cpu(dtype), *inputs), attend(REFERENCE, *inputs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [3, 40])
def test_latent_attention_does_not_depend_on_chunks_block_size_or_threads(
    dtype: torch.dtype, heads: int
) -> None:
    latents, queries = randn(120, 48, dtype=dtype), randn(120, heads, 48, scale=10)
    whole = attend(cpu(dtype, 1), Paged([(0, 120)], 16, 1, 1), latents, queries, 32)
    for start, end, block_size in [
        (119, 120, 16),
        (48, 49, 5),
        (3, 60, 32),
        (0, 1, 1),
        (95, 98, 7),
    ]:
        paged = Paged([(start, end - start)], block_size, 1, 1)
        same(attend(cpu(dtype), paged, latents[:end], queries[start:end], 32), whole[start:end])


def test_latent_attention_follows_scores_that_leap_from_span_to_span() -> None:
    latents = randn(192, 32)
    latents[:, 16:] += torch.tensor([-40.0, 40, -40, 40.1]).repeat_interleave(48)[:, None]
    inputs = (Paged([(140, 52)], 16, 1, 1), latents, torch.ones(52, 2, 32), 16)
    close(attend(cpu(), *inputs), attend(REFERENCE, *inputs), 2e-4)


def state_batch(rows: Rows, states: Sequence[int]) -> Batch:
    return replace(Paged(rows, 16, 1, 1).batch(REFERENCE), states=ints(states))


class Ssm:
    """A layer's convolution and scan."""

    def __init__(self, spec: StateSpec, is_mamba: bool) -> None:
        self.spec, heads = spec, spec.heads
        self.gate_width = heads if is_mamba else 2 * heads
        self.taps = randn(spec.taps, spec.channels, scale=spec.taps**-0.5)
        self.bias = randn(spec.channels) if is_mamba else None
        skips, limits = (randn(heads), (0.05, 1.5)) if is_mamba else (None, (0, 1e30))
        self.weights = ScanWeights(torch.rand(heads), randn(heads), skips, limits)

    def cache(self, *filled: int) -> StateCache:
        """Five states, of which all but those named hold NaN. Every such cache is the same."""
        spec, noise = self.spec, torch.Generator().manual_seed(1)
        inputs = nans(5, spec.taps - 1, spec.channels)
        memories = nans(5, spec.heads, spec.key_size, spec.value_size)
        for pool, state in itertools.product((inputs, memories), filled):
            pool[state].normal_(generator=noise)
        return StateCache(spec, inputs, memories)

    def run(
        self, backend: Backend, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch
    ) -> Tensor:
        mixed = output(backend.ops.convolve, x.shape, x, self.taps, self.bias, cache, batch)
        mixed = mixed.unflatten(1, (self.spec.groups, -1))
        shape = (len(x), self.spec.heads * self.spec.value_size)
        return output(backend.ops.scan, shape, mixed, gates, self.weights, cache, batch)


@pytest.mark.parametrize("is_mamba", [False, True])
@pytest.mark.parametrize(
    "spec",
    [StateSpec(1, 1, 16, 16, 2), StateSpec(2, 4, 128, 128, 4), StateSpec(2, 6, 48, 112, 8)],
)
def test_convolve_and_scan(spec: StateSpec, is_mamba: bool) -> None:
    layer = Ssm(spec, is_mamba)
    x, gates = randn(17, spec.channels), randn(17, layer.gate_width, scale=3)
    gates[3], gates[5] = 100, -100
    batch = state_batch([(0, 12), (9, 1), (0, 1), (4, 3)], [3, 1, 0, 4])
    ours, theirs = layer.cache(1, 4), layer.cache(1, 4)
    expected = layer.run(REFERENCE, x, gates, theirs, batch)
    close(layer.run(cpu(), x, gates, ours, batch), expected, 1e-4)
    same(ours.inputs, theirs.inputs)
    close(ours.memories, theirs.memories)


@pytest.mark.parametrize("is_mamba", [False, True])
def test_a_scan_does_not_depend_on_chunks_neighbours_or_threads(is_mamba: bool) -> None:
    layer = Ssm(StateSpec(2, 4, 32, 80, 4), is_mamba)
    x, gates = randn(30, layer.spec.channels), randn(30, layer.gate_width)
    alone, among = layer.cache(), layer.cache()
    whole = layer.run(cpu(threads=1), x, gates, alone, state_batch([(0, 30)], [2]))
    for start, end in itertools.pairwise([0, 1, 3, 4, 17, 29, 30]):
        batch, tokens = state_batch([(0, 2), (start, end - start)], [1, 4]), [8, 9]
        tokens += range(start, end)
        same(layer.run(cpu(), x[tokens], gates[tokens], among, batch)[2:], whole[start:end])
    same(among.inputs[4], alone.inputs[2])
    same(among.memories[4], alone.memories[2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_replay_leaves_its_stale_padding_rows_out(dtype: torch.dtype) -> None:
    backend, experts = cpu(dtype), FusedMoe(dtype, 4, 64, 12)
    layer, paged = Ssm(StateSpec(1, 2, 16, 16, 4), False), Paged([(0, 1)] * 4, 4, 1, 1)
    x, cos_sin, norm_weight, gates = experts.x, randn(1, 16), randn(32), randn(4, 4)
    logits, latents, rotary = randn(4, 10), randn(4, 32), randn(4, 2, 16)
    logits[:, ::2] = -100
    options = MlaOptions(
        scale=0.2, cos_sin=cos_sin, is_interleaved=False, latent_norm=Norm(norm_weight[:16], 0.01)
    )
    stacks = stack(backend, experts.gate_up), stack(backend, experts.down)
    heads = stack(backend, randn(2, 16, 32, dtype=dtype))
    batch = replace(paged.batch(backend), states=ints([1, 2, 1, 2]))
    # The last two rows name live states, and everything else of theirs is out of bounds.
    batch.positions[2:] = batch.slots[2:] = batch.block_tables[2:] = 1 << 30

    def step(rows: int) -> tuple[list[Tensor], list[Tensor]]:
        """Returns what has a row for each token, and the caches."""
        states, cache = layer.cache(), latent_cache(backend, paged, 16, 16)
        ids, weights = torch.full((rows, 3), 1 << 30, dtype=torch.int32), nans(rows, 3)
        summed, mixed, scanned = nans(rows, 64), nans(rows, 64), nans(rows, 32)
        queries, attended, rotated = nans(rows, 2, 16), nans(rows, 2, 16), rotary[:rows].clone()
        work = ExpertWork(nans(rows, 3, 24), nans(rows, 3, 12), nans(rows, 3, 64))
        view = replace(batch, lengths=batch.lengths[:rows], block_tables=batch.block_tables[:rows])
        backend.ops.route(ids, weights, logits[:rows], None, Routing(True))
        backend.matmul.run_experts(summed, x[:rows], stacks, ids, weights, work, False)
        backend.matmul.head_linear(queries, summed.view(rows, 2, 32), heads)
        backend.attention.latent_write(rotated, latents[:rows], cache, view, options)
        backend.attention.latent_attention(attended, queries, rotated, cache, view, options)
        backend.ops.convolve(mixed, summed, layer.taps, None, states, view)
        backend.ops.scan(scanned, mixed[:, None], gates[:rows], layer.weights, states, view)
        backend.ops.gated_norm(scanned, latents[:rows], Norm(norm_weight, 0.01), 16, True)
        backend.ops.sigmoid_gate(scanned, attended.flatten(1))
        results = [weights, summed, queries, attended, mixed, scanned]
        return results, [cache.latents, states.inputs, states.memories]

    captured: list[list[Tensor]] = []
    graph = backend.runtime.capture(lambda: captured.extend(step(4)))
    assert all(tensor.isnan().all() for tensor in itertools.chain(*captured))
    x.neg_()
    backend.runtime.replay(graph, 2)
    results, caches = step(2)
    for replayed, eager in zip(captured[0], results, strict=True):
        assert replayed[:2].equal(eager)
        assert replayed[2:].isnan().all()
    for replayed, eager in zip(captured[1], caches, strict=True):
        same(replayed, eager)


@pytest.mark.parametrize("host_calls", [0, 2])
def test_host_calls_replay_in_their_place(host_calls: int, monkeypatch: pytest.MonkeyPatch) -> None:
    backend, x, gate = cpu(), torch.full((2, 1), 64.0), torch.zeros(2, 1)
    seen: list[float] = []

    def step() -> None:
        for _ in range(host_calls):
            backend.ops.sigmoid_gate(x, gate)
            backend.runtime.host_call(lambda: seen.append(float(x[0])))
        backend.ops.sigmoid_gate(x, gate)
        backend.ops.sigmoid_gate(x, gate)

    graph = backend.runtime.capture(step)
    assert backend.runtime.can_capture_host_calls
    assert not seen
    runs, run = list[None](), _kernels.run
    monkeypatch.setattr(_kernels, "run", lambda *arguments: runs.append(run(*arguments)))
    backend.runtime.replay(graph, 1)
    assert len(runs) == host_calls + 1
    assert x.flatten().tolist() == [16 >> host_calls, 64]
    for again in (graph, step):
        x.fill_(64)
        again()
    assert seen == [32, 16][:host_calls] * 3
