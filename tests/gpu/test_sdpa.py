"""`attention_backend: sdpa`, on the CPU backends and on the path that it takes on a GPU."""

import ast
import asyncio
import dataclasses
import inspect
from collections import Counter
from unittest import mock

import pytest
import torch

import kvbaton.backend
import kvbaton.kernels
from decode.graphs import GraphRunner
from engine.backends.base import Attention, BackendOptions
from engine.backends.loader import create_backend
from engine.backends.sdpa import dense
from engine.backends.sdpa.attention import SdpaAttention
from engine.backends.triton.backend import triton_backend
from engine.backends.wrapped_attention import WrappedAttention
from engine.protocol.messages import Capacity, Counters
from engine.runner.model_runner import ModelRunner
from gpucheck import kernels, sdpa
from gpucheck.graphs import decode_plan
from gpucheck.paged import Paged, attention_options
from gpucheck.shapes import REHEARSAL
from tests.support.capturing import WatchedDevice
from tests.support.clusters import ROOT
from tests.support.drafters import always_draft, with_method
from tests.support.engine_client import connected_client, generate
from tests.support.models import Oracle, engine_settings, random_prompt, write_checkpoint
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper

# The second outgrows a window as it is decoded, and the third has several chunks.
REQUESTS = [(random_prompt(size, "sdpa"), 8) for size in (1, 17, 70)]
PATHS = ("first_chunk", "later_chunk", "one_token", "masked")


@pytest.fixture
def paths(monkeypatch):
    """Counts the calls of each way into SDPA. Masks are made for a few queries at a time."""
    counts = Counter()

    def counting(name, call):
        return lambda *arguments: counts.update([name]) or call(*arguments)

    for name in PATHS:
        monkeypatch.setattr(dense, name, counting(name, getattr(dense, name)))
    monkeypatch.setattr(dense, "MASKED_QUERIES", 7)
    return counts


@pytest.fixture
def small_rows_count_as_long(monkeypatch):
    monkeypatch.setattr(SdpaAttention.__init__, "__defaults__", (4, 8))


def settings_of(folder, blocks=32, **options):
    options = {"attention_backend": "sdpa", "capture_sizes": (1, 4)} | options
    return engine_settings(folder, Capacity(blocks, 16, 4), **options)


def expected(oracle, requests=REQUESTS):
    return [oracle.greedy(*request) for request in requests]


@pytest.mark.parametrize(
    ("name", "dtype", "as_on_a_gpu", "taken"),
    [
        ("cpu", "bfloat16", False, {"first_chunk", "one_token", "masked"}),
        ("reference", "float32", False, {"first_chunk", "one_token", "masked"}),
        ("reference", "bfloat16", True, {"first_chunk", "later_chunk", "masked"}),
        ("reference", "float32", True, {"masked"}),
    ],
)
def test_every_path_agrees_with_the_reference(name, dtype, as_on_a_gpu, taken, paths):
    backend = create_backend(name, BackendOptions(getattr(torch, dtype)))
    backend.runtime.is_async = as_on_a_gpu
    backend = sdpa.with_sdpa(backend, 8)
    for _, case in sdpa.cases(dtype, 8):
        kernels.run(backend, case)
    assert set(paths) == taken


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("qwen3", "reference"),
        ("gemma4_text", "cpu"),  # It has windows, two head sizes, and layers that share a cache.
        ("qwen3_next", "cpu"),
        ("deepseek_v3", "reference"),
    ],
)
def test_it_gives_transformers_tokens_also_from_the_prefix_cache(
    architecture, backend, checkpoint, paths
):
    folder, oracle = checkpoint(architecture)
    engine = Stepper(settings_of(folder, backend=backend))
    for _ in ("cold", "warm"):
        assert engine.generate(REQUESTS) == expected(oracle)
    assert engine.counters.prefix_hit_tokens and paths["one_token"] and paths["masked"]
    assert bool(engine.counters.graph_steps) == (backend == "cpu")


def test_a_preempted_request_resumes(tiny, oracle, paths):
    requests = [(random_prompt(14, seed), 24) for seed in range(3)]
    engine = Stepper(settings_of(tiny, blocks=5))
    assert engine.generate(requests) == expected(oracle, requests)
    assert engine.counters.preemptions and paths


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v3"])
def test_an_fp8_cache_gives_the_tokens_of_the_backends_own_attention(
    architecture, checkpoint, paths
):
    folder, _ = checkpoint(architecture)
    own, theirs = (
        Stepper(settings_of(folder, has_fp8_cache=True, attention_backend=name)).generate(REQUESTS)
        for name in (None, "sdpa")
    )
    assert theirs == own and paths


def test_a_draft_model_is_verified_in_graphs(tiny, oracle, monkeypatch, paths):
    always_draft(monkeypatch)
    engine = Stepper(with_method(settings_of(tiny, capture_sizes=(1, 4, 16)), "draft_model", tiny))
    assert engine.generate(REQUESTS) == expected(oracle)
    counters = engine.counters
    # The model drafts for itself, so its own attention is right only if most drafts hold.
    assert counters.spec_accepted_tokens > 0.8 * counters.spec_draft_tokens > 0
    assert counters.graph_steps and not counters.eager_steps and paths["masked"]


@pytest.mark.parametrize(
    ("architecture", "tp_sizes"), [("mistral", (2, 1)), ("deepseek_v3", (1, 2))]
)
def test_a_handoff_between_several_ranks(architecture, tp_sizes, checkpoint, tmp_path, paths):
    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, *request) for request in REQUESTS))

    folder, oracle = checkpoint(architecture)
    with workers_of(folder, tp_sizes, tmp_path, attention_backend="sdpa") as workers:
        assert asyncio.run(ask(workers)) == expected(oracle)
        counters = workers[1][0].counters
    assert counters.graph_steps and not (counters.eager_steps or counters.prefill_tokens)
    assert paths["first_chunk"] and paths["one_token"]


@pytest.mark.usefixtures("small_rows_count_as_long")
def test_in_tritons_interpreter_it_takes_the_long_rows_of_a_mixed_step(tmp_path, paths):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = write_checkpoint(tmp_path, "qwen3", **sizes)
    options = {"max_num_batched_tokens": 8, "max_model_len": 16, "capture_sizes": (2,)}
    options |= {"backend": "triton", "attention_backend": "sdpa"}
    engine = Stepper(engine_settings(folder, Capacity(4, 16, 2), **options))
    paths.clear()
    requests = [(random_prompt(2, 0), 3), (random_prompt(12, 0), 2)]
    assert engine.generate(requests) == expected(Oracle(folder), requests)
    assert paths == {"masked": 2} and engine.counters.graph_steps


def test_a_gpus_graph_holds_only_the_backends_own_kernels():
    device = WatchedDevice()
    settings = REHEARSAL.engine(64, attention_backend="sdpa")
    runner = ModelRunner(settings, triton_backend(BackendOptions(torch.bfloat16), device))
    graphs = GraphRunner(runner, (3,), Counters())
    graphs.start(decode_plan([20, 1], 2, 300))
    at_capture, replayed = device.runs
    assert replayed == at_capture and "paged_attention" in {launch[0] for launch in replayed}


def test_on_a_gpu_a_step_reads_its_lengths_once_and_first_chunks_have_few_shapes(monkeypatch):
    backend = create_backend("reference", BackendOptions(torch.bfloat16))
    backend.runtime.is_async = True
    backend, lengths = sdpa.with_sdpa(backend, 4), []
    first_chunk = dense.first_chunk
    monkeypatch.setattr(
        dense, "first_chunk", lambda *args: lengths.append(len(args[1])) or first_chunk(*args)
    )
    sdpa.grouped(backend, [(0, 30)], 32)
    assert lengths == [8, 16, 24, 32, 32]  # The longest has made the plans of the shorter ones.
    sdpa.grouped(backend, [(0, 9), (0, 17)], 32)
    assert lengths[5:] == [16, 24]

    paged = Paged([(0, 5)], 16, 1, 32)
    batch = dataclasses.replace(paged.batch(backend), has_prompts=True)
    cache, qkv = paged.cache(backend, torch.randn(2, 5, 1, 32)), torch.randn(5, 96).bfloat16()
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda each: reads.append(each) or tolist(each))
    for _ in range(3):
        out = qkv.new_empty(5, 32)
        backend.attention.paged_attention(out, qkv, cache, batch, attention_options(1))
    assert len(reads) == 2  # The first layer reads the rows' starts and their lengths.


def test_a_wrapper_passes_on_every_method_of_attention():
    methods = [name for name, each in vars(Attention).items() if inspect.isfunction(each)]
    wrapper = WrappedAttention(inner := mock.Mock(Attention))
    for name in methods:
        getattr(wrapper, name)(name, key=1)
    assert inner.method_calls == [getattr(mock.call, name)(name, key=1) for name in methods]


def test_it_uses_only_the_names_that_a_plug_in_can():
    imported = {
        each.name
        for path in (ROOT / "engine/backends/sdpa").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("engine")
        if not node.module.startswith("engine.backends.sdpa")
        for each in node.names
    }
    assert {"Batch"} < imported <= {*kvbaton.backend.__all__, *kvbaton.kernels.__all__}
