"""The native kernels of sparse attention against `reference`, on each instruction set."""

import pytest
import torch

from engine.backends.arguments import IndexerOptions, Norm
from engine.backends.base import BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.attention import SHARED_SCORING_TOKENS
from engine.backends.cpu.backend import cpu_backend
from engine.backends.cpu.native import ISA_VARIABLE
from gpucheck import sparse
from gpucheck.op_kernels import latent_cache
from gpucheck.paged import Paged, mla_options

# The two that are left out are about Triton's workspace, and about a pool that it never touches.
CASES = [
    pytest.param(dtype, case, id=name)
    for dtype in ("float32", "float16", "bfloat16")
    for name, case in sparse.cases(dtype)
    if case.func not in (sparse.several_turns, sparse.huge_pools)
]


@pytest.fixture(params=_kernels.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    torch.manual_seed(0)


def cpu(dtype="float32", threads=3):
    return cpu_backend(BackendOptions(getattr(torch, dtype), threads))


@pytest.mark.parametrize(("dtype", "case"), CASES)
def test_a_kernel_equals_the_reference(dtype, case):
    case(cpu(dtype))


def test_a_step_of_many_tokens_chooses_as_the_reference_does():
    rows = ((0, SHARED_SCORING_TOKENS), (1000, 3))
    sparse.choice(cpu("bfloat16"), heads=64, size=128, top_k=20, rows=rows)


def test_the_longest_context_chooses_as_the_reference_does():
    sparse.choice(cpu(), heads=2, size=16, top_k=2048, rows=((131_071, 1),))


def test_a_choice_does_not_depend_on_chunks_block_size_or_threads():
    """The keys are so alike that rounding decides, so another order of any sum would show."""
    keys = torch.randn(32) + 1e-7 * torch.randn(1100, 32)
    queries, weights = torch.randn(1100, 40, 32), torch.randn(1100, 40)

    def chosen(start, end, block_size, threads):
        paged = Paged([(start, end - start)], block_size, 1, 32)
        inputs = keys[:end], queries[start:end], weights[start:end]
        return sparse.chosen_positions(cpu(threads=threads), paged, *inputs, 30)

    whole = chosen(1000, 1100, 16, 1)
    assert len({tuple(each) for each in whole}) > 90
    for start, end, block_size in [(1099, 1100, 16), (1003, 1008, 5), (1010, 1070, 1)]:
        assert chosen(start, end, block_size, 3) == whole[start - 1000 : end - 1000]


@pytest.mark.parametrize("heads", [3, 40])
def test_attention_does_not_depend_on_chunks_and_is_dense_within_the_top_k(heads):
    latents, (queries, rotary) = torch.randn(120, 32), 5 * torch.randn(2, 120, heads, 16)
    picks = torch.stack([torch.arange(60)] * 60 + [torch.randperm(60 + i)[:60] for i in range(60)])

    def attend(start, end, block_size, threads, is_dense=False):
        backend, paged = cpu(threads=threads), Paged([(start, end - start)], block_size, 1, 32)
        cache, out = latent_cache(backend, paged, 16), torch.empty(end - start, heads, 16)
        cache.latents.flatten(0, 1)[paged.all_slots] = latents[:end]
        inputs = out, queries[start:end], rotary[start:end]
        where = cache, paged.batch(backend), mla_options(0.2)
        if is_dense:
            backend.attention.latent_attention(*inputs, *where)
        else:
            chosen = paged.all_slots[picks[start:end].clamp(max=end - 1)]
            backend.attention.sparse_attention(*inputs, chosen, *where)
        return out

    whole = attend(0, 120, 16, 1)
    assert whole[:60].equal(attend(0, 60, 16, 1, is_dense=True))
    for start, end, block_size in [(119, 120, 16), (59, 61, 5), (3, 90, 32), (60, 61, 1)]:
        assert attend(start, end, block_size, 3).equal(whole[start:end])


def test_a_replay_of_drafts_leaves_its_padding_out():
    """The padding row is among the first `live tokens` rows, and all of its inputs are wild."""
    backend, paged = cpu(), Paged([(9, 3), (9, 3)], 4, 1, 16)
    batch, kernels = paged.batch(backend), backend.attention
    keys, latents = (latent_cache(backend, paged, 16) for _ in range(2))
    for cache in (keys, latents):
        cache.latents.normal_()
    batch.positions[3:] = batch.slots[3:] = batch.block_tables[1] = 1 << 30
    queries, new_keys, weights = torch.randn(6, 2, 16), torch.randn(6, 16), torch.randn(6, 2)
    options = IndexerOptions(
        cos_sin=torch.ones(12, 0),
        is_interleaved=False,
        key_norm=Norm(torch.ones(16), 0.01),
        key_bias=torch.zeros(16),
    )

    chosen, out = torch.full((6, 5), 1 << 30, dtype=torch.int32), torch.full((6, 2, 16), torch.nan)

    def step():
        kernels.index_write(queries, new_keys, keys, batch, options)
        kernels.choose_tokens(chosen, queries, weights, keys, batch)
        kernels.sparse_attention(out, queries, queries, chosen, latents, batch, mla_options(0.2))

    backend.runtime.replay(backend.runtime.capture(step, 3), 3)
    assert torch.isin(chosen[:3], paged.all_slots[:12]).all() and (chosen[3:] == 1 << 30).all()
    assert out[:3].isfinite().all() and out[3:].isnan().all()
