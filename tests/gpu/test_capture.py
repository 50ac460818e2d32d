"""A step that a CUDA graph can hold: no waiting for the GPU, and the same launches every time."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from decode.graphs import GraphRunner
from engine.backends.base import BackendOptions
from engine.backends.info import ALL_FORMATS
from engine.backends.triton.attention import TritonAttention
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import GpuRuntime
from engine.errors import ConfigError
from engine.protocol.messages import Capacity, Counters
from engine.runner.model_runner import ModelRunner
from gpucheck.graphs import decode_plan
from gpucheck.shapes import (
    DEEPSEEK_V3,
    MAMBA2,
    QWEN3_NEXT,
    REHEARSAL,
    in_few_bits,
    toy,
    with_layers,
)
from tests.support.capturing import NotCapturable, WatchedDevice

BUCKETS = (1, 4, 16)


def captured(plant=lambda batch, scale: scale, model=None):
    class Planted(TritonAttention):
        def paged_attention(self, out, qkv, cache, batch, options):
            planted = dataclasses.replace(options, scale=plant(batch, options.scale))
            super().paged_attention(out, qkv, cache, batch, planted)

    device, model = WatchedDevice(), model or with_layers(REHEARSAL.model, 2)
    settings = REHEARSAL.engine(0, model=model, capacity=Capacity(4096, 16, 16), max_model_len=4096)
    backend = triton_backend(BackendOptions(torch.bfloat16), device)
    runner = ModelRunner(
        settings, dataclasses.replace(backend, attention=Planted(device), formats=ALL_FORMATS)
    )
    return device, GraphRunner(runner, BUCKETS, Counters())


def replays(device, graphs, batches):
    for contexts in batches:
        graphs.start(decode_plan(contexts, 256, 300))
    return device.runs[-len(batches) :]


@pytest.mark.parametrize(
    ("bucket", "batches"),
    [
        (1, [[1], [16], [4095]]),
        (4, [[1, 1], [4095, 15, 16], [700, 3000, 64, 65]]),
        (16, [[9] * 5, [4095] * 16, range(0, 4000, 300)]),
    ],
)
def test_a_step_launches_what_its_capture_did_whatever_the_lengths(bucket, batches):
    device, graphs = captured()
    at_capture = device.runs[sorted(BUCKETS, reverse=True).index(bucket)]
    names = {launch[0] for launch in at_capture}
    assert names >= {"feed_tokens", "paged_attention", "merge_parts", "aten.mm.out", "sample"}
    assert replays(device, graphs, batches) == [at_capture] * len(batches)


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (DEEPSEEK_V3, {"latent_attention", "merge_parts", "aten.bmm.out", "expert_linear"}),
        (QWEN3_NEXT, {"scan", "paged_attention", "sigmoid_gate", "route", "group_pairs"}),
        (MAMBA2, {"convolve", "scan", "gated_norm"}),
        (in_few_bits(DEEPSEEK_V3), {"quantized_linear", "round_inputs", "latent_attention"}),
    ],
    ids=["deepseek_v3", "qwen3_next", "mamba2", "quantised"],
)
def test_so_does_a_step_of_each_architecture(model, kernels):
    device, graphs = captured(model=toy(model))
    at_capture = device.runs[1]
    assert {launch[0] for launch in at_capture} >= kernels
    assert replays(device, graphs, [[0, 1], [700, 4095, 64, 65]]) == [at_capture] * 2


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda batch: batch.lengths.max().item(), "a host sync: aten._local_scalar_dense"),
        (lambda batch: bool(batch.lengths[0]), "a host sync"),
        (lambda batch: batch.lengths.tolist(), "a host sync: tolist"),
        (lambda batch: batch.lengths.cpu(), "a host sync: cpu"),
        (lambda batch: batch.lengths.nonzero(), "a data-dependent shape"),
        (lambda batch: batch.slots[batch.slots > 0], "a data-dependent shape"),
        (lambda batch: torch.tensor([1, 2]), "from the host's data"),
    ],
)
def test_the_check_catches_a_planted_fault(plant, message):
    with pytest.raises(NotCapturable, match=message):
        captured(lambda batch, scale: [plant(batch), scale][1])


def test_the_check_catches_a_scalar_that_follows_the_lengths():
    mirror = {"length": 1}
    device, graphs = captured(lambda batch, scale: scale * mirror["length"])
    mirror["length"] = 9
    assert replays(device, graphs, [[8]]) != [device.runs[2]]


def test_a_gpu_warms_each_step_up_on_the_stream_that_captures_it_into_one_pool():
    """torch.cuda is a stand-in with torch's own signatures: this checks the order of the calls."""
    cuda, events = mock.create_autospec(torch.cuda), []

    @contextlib.contextmanager
    def within(*what):
        events.append(what)
        yield
        events.append("end")

    cuda.get_device_properties.return_value.multi_processor_count = 132
    cuda.get_device_properties.return_value.configure_mock(
        major=8, minor=6, name="NVIDIA A10", shared_memory_per_block_optin=99 << 10
    )
    cuda.current_device.return_value = 0
    cuda.Stream.side_effect = lambda priority=0: f"stream {priority}"
    cuda.stream.side_effect = within
    cuda.graph.side_effect = lambda graph, pool, stream: within("capture", pool, stream)
    cuda.graph_pool_handle.side_effect = ["pool", "another pool"]
    cuda.synchronize.side_effect = lambda: events.append("wait")
    with mock.patch("torch.cuda", cuda):
        gpu = GpuRuntime()
        graphs = [gpu.capture(lambda: events.append("step")) for _ in range(2)]
    warm_up, capture = (
        [("stream 0",), "step", "end"],
        [("capture", "pool", "stream 0"), "step", "end"],
    )
    assert (gpu.processors, gpu.device, gpu.is_async) == (132, torch.device("cuda", 0), True)
    assert not gpu.has_fp8
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    assert events == ["wait", *warm_up, *capture] * 2
    assert graphs == [cuda.CUDAGraph.return_value.replay] * 2


def test_a_worker_without_a_gpu_says_so():
    with pytest.raises(ConfigError, match=r"needs a GPU, but torch .* finds none"):
        GpuRuntime()
