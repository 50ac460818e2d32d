"""No request is the first to need a Triton specialisation, a torch operator or pinned memory."""

import dataclasses
import functools
import mmap
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from engine.backends.base import BackendOptions
from engine.backends.info import ALL_FORMATS
from engine.backends.runtime import DeviceMemory
from engine.backends.sdpa.attention import SdpaAttention
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import Interpreter
from engine.config import TransferSettings, WorkerSettings
from engine.errors import ConfigError
from engine.models.prefill_options import with_prefill_options
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from engine.protocol.messages import Capacity
from engine.runner import model_runner, warm_up
from engine.worker.loop_queue import LoopQueue
from gpucheck.shapes import DEEPSEEK_V3, QWEN3_NEXT, REHEARSAL, in_few_bits, toy
from kvtransfer.store import endpoint
from kvtransfer.store.layout import Slice
from kvtransfer.store.ops import CopyIn, CopyOut, Outcome
from tests.support.clusters import free_ports
from tests.support.drafters import always_draft, random_eagle3, with_method
from tests.support.lagging import lagging_backend
from tests.support.models import engine_settings, random_prompt
from tests.support.ranks import start_rank
from tests.support.stepping import Stepper

# No Triton kernel runs here, so every sample is token 0, which is "!".
OPTIONS = (
    {},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2},
    {"logit_bias": ((3, 2.0),), "min_tokens": 2, "stop_token_ids": (9,), "logprobs": 0},
    {"grammar": "start: /!+/", "logprobs": 20, "frequency_penalty": 1.0},
    {"prompt_logprobs": 3},
)
PROMPTS = [[5], [0] * 17, random_prompt(100, 0)]
STEPS_IN_FLIGHT = 3


@functools.cache
def _binder(kernel):
    """Returns the function with which Triton tells one compiled kernel from another on a GPU."""
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    target = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(compiled.signature, compiled.params, target)


def _is_memcpy(operator, *tensors):
    if operator is not torch.ops.aten.copy_.default:
        return False
    to, source = tensors[:2]
    is_alike = (to.dtype, to.shape) == (source.dtype, source.shape)
    return is_alike and to.is_contiguous() and source.is_contiguous()


class Watch(Interpreter, TorchDispatchMode):
    """A GPU that runs no Triton kernel. It notes what it is asked for."""

    def __init__(self):
        Interpreter.__init__(self, processors=132)
        TorchDispatchMode.__init__(self)
        self.launched = set()
        # These count pieces of pinned memory by their size, as torch rounds it.
        self.cached, self._held, self.asked = Counter(), Counter(), [Counter()]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or "empty" in str(operator) or _is_memcpy(operator, *args)):
            tensors = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            self.launched.add((str(operator), *dict.fromkeys(x.dtype for x in tensors)))
        return operator(*args, **kwargs or {})

    def run_kernel(self, kernel, grid, *arguments, **options):
        _, specialisation, rest = _binder(kernel)(*arguments, **options)
        self.launched.add((kernel.__name__, str(specialisation), str(rest)))

    def host_tensor(self, shape, dtype):
        tensor = super().host_tensor(shape, dtype)
        if tensor.nbytes:
            size = 1 << (tensor.nbytes - 1).bit_length()
            self.asked[-1][size] += 1
            self._held[size] += 1
            weakref.finalize(tensor, self._held.subtract, [size])
            self.cached |= self._held
        return tensor

    def reserve(self, settings):
        """Returns the pieces that this leaves in torch's cache, beside those in use."""
        self.cached, in_use = Counter(), self._held.copy()
        warm_up.reserve_pinned_memory(settings, self)
        self.asked = [Counter()]
        return self.cached - in_use


def backend_on(gpu):
    backend = triton_backend(BackendOptions(torch.bfloat16), gpu)
    return dataclasses.replace(backend, formats=ALL_FORMATS)


def first_used_by_requests(settings):
    """Returns the launches that only requests made, and the pinned pieces that they lacked."""
    gpu = Watch()
    backend, fill = backend_on(gpu), model_runner.ModelRunner.fill

    def counting_fill(*arguments):
        gpu.asked.append(Counter())
        return fill(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        loaded = model_runner.LoadedModel(settings, backend)  # Its operators do not count.
        patch.setattr(model_runner, "LoadedModel", lambda *_: loaded)
        patch.setattr(model_runner.ModelRunner, "fill", counting_fill)
        with gpu:
            engine = Stepper(settings)
            engine.runner.cache.poison(0)  # Only tests poison blocks.
            reserved, warmed = gpu.reserve(settings), gpu.launched.copy()
            for options in OPTIONS:
                engine.generate([(prompt, 6) for prompt in PROMPTS], **options)
            engine.generate([(PROMPTS[-1], 2)])
    assert engine.counters.prefix_hit_tokens and engine.counters.graph_steps
    assert engine.counters.spec_draft_tokens or not settings.speculative_tokens
    lacking = Counter()
    for at in range(len(gpu.asked)):
        lacking |= sum(gpu.asked[at : at + STEPS_IN_FLIGHT], Counter()) - reserved
    return gpu.launched - warmed, lacking


def dummy_settings(model, **options):
    sizes = {"capacity": Capacity(64, 16, 3), "max_model_len": 128, "max_num_batched_tokens": 48}
    return REHEARSAL.engine(0, model=model, **sizes | options)


@pytest.mark.parametrize(
    "settings",
    [
        dummy_settings(REHEARSAL.model, speculative_tokens=3, capture_sizes=(1, 8)),
        dummy_settings(in_few_bits(toy(DEEPSEEK_V3, layers=1))),
        dummy_settings(with_prefill_options(toy(QWEN3_NEXT), True, False)),
    ],
    ids=["suffix drafts", "quantised experts and latents", "saved states and chunked_scan"],
)
def test_requests_of_every_kind_launch_nothing_new(settings, monkeypatch):
    always_draft(monkeypatch)
    assert first_used_by_requests(settings) == (set(), {})


@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
def test_nor_do_a_drafters_passes(method, tiny, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    options = {"capture_sizes": (1, 8), "max_model_len": 128, "max_num_batched_tokens": 48}
    settings = engine_settings(tiny, Capacity(64, 16, 3), "bfloat16", "triton", **options)
    draft = random_eagle3().save(tmp_path) if method == "eagle3" else tiny
    assert first_used_by_requests(with_method(settings, method, draft)) == (set(), {})


def test_nor_does_sdpa_with_a_window(monkeypatch):
    monkeypatch.setattr(SdpaAttention.__init__, "__defaults__", (4, 8))
    # Torch cannot make its lower-right mask while operators are watched, and float32 needs none.
    monkeypatch.setattr("engine.backends.sdpa.dense.has_flash_kernels", lambda _: False)
    layer = REHEARSAL.model.layers[0]
    windowed = replace(layer, mixer=replace(layer.mixer, window=20))
    model = replace(REHEARSAL.model, layers=(windowed, layer))
    assert first_used_by_requests(dummy_settings(model, attention_backend="sdpa")) == (set(), {})


def test_the_check_notices_a_warm_up_that_lacks_an_option_or_memory(monkeypatch):
    plain = replace(warm_up._EVERY_OPTION, logit_bias=())
    monkeypatch.setattr(warm_up, "_EVERY_OPTION", plain)
    monkeypatch.setattr(warm_up, "_SMALL_COPIES", 1)
    launches, lacking = first_used_by_requests(dummy_settings(REHEARSAL.model))
    assert launches == {("aten.index_add_.default", torch.float32, torch.int64)} and lacking


def test_options_reach_the_logits_in_the_order_of_the_device_and_the_warm_up_leaves_none(tiny):
    settings = engine_settings(tiny, Capacity(32, 16, 3), None, "reference", async_scheduling=True)
    in_step, lagging = (
        Stepper(settings),
        Stepper(settings, lagging_backend(BackendOptions(torch.float32))),
    )
    for options in ({}, OPTIONS[2] | OPTIONS[4] | {"grammar": "start: /[a-z]+/", "logprobs": 2}):
        for engine in (in_step, lagging):
            engine.generate([(random_prompt(size, 1), 3) for size in (9, 40)], **options)
        assert lagging.tokens == in_step.tokens


def test_the_kv_stores_copies_launch_nothing_new(monkeypatch):
    def client(settings, layout):
        buffer = mmap.mmap(-1, layout.buffer_bytes)
        return SimpleNamespace(buffer=buffer, call=lambda op: Outcome(), close=lambda: None)

    monkeypatch.setattr(endpoint, "ClientHandle", client)
    engine, gpu = dummy_settings(toy(QWEN3_NEXT), uses_store=True), Watch()
    access = StoreAccess(1 << 30, Address("", 0), 0, 0)
    rank = SimpleNamespace(
        settings=WorkerSettings("", "prefill", None, engine, TransferSettings(1), kv_pool=access),
        runner=model_runner.ModelRunner(engine, backend_on(gpu)),
        loop_queue=LoopQueue(),
        copies=SimpleNamespace(submit=lambda work, then: work()),
    )
    with gpu:
        store = endpoint.StoreEndpoint(rank)
        warmed = gpu.launched.copy()
        for places in ((1,), (4, 2, 3), (5, 6, Slice("state", 1, 0))):
            for kind in (CopyOut, CopyIn):
                store.operations[kind](kind(places), None)
    store.close()
    rank.loop_queue.close()
    assert gpu.launched - warmed == set()


@pytest.fixture
def start(monkeypatch):
    """Starts a rank of that role on a watched GPU that has memory."""
    gpu = Watch()
    gpu.memory = lambda: DeviceMemory(1 << 30, 1 << 30, 0)
    monkeypatch.setattr(model_runner, "create_backend", lambda *_: backend_on(gpu))

    def start(role):
        engine, address = dummy_settings(REHEARSAL.model), Address("127.0.0.1", free_ports())
        return start_rank(WorkerSettings("w", role, address, engine, TransferSettings(1)))

    start.gpu = gpu
    return start


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_warms_every_size_on_its_step_thread_and_pins_memory_last(
    role, start, monkeypatch
):
    steps, run = [], model_runner.ModelRunner.start

    def noting(runner, output):
        steps.append((threading.get_native_id(), output.prompt_tokens))
        return run(runner, output)

    monkeypatch.setattr(model_runner.ModelRunner, "start", noting)
    start.gpu.capture = lambda step, **_: start.gpu.cached.clear() or step  # As torch's does.
    worker = start(role)
    worker.rank.close()
    assert {thread for thread, _ in steps} == {worker.step_thread}
    assert {tokens for _, tokens in steps} >= {2, 4, 8, 16, 32, 48}
    assert start.gpu.cached[1024] >= warm_up._SMALL_COPIES


def failing_capture(*_, **__):
    try:
        raise torch.OutOfMemoryError("CUDA ran short")
    finally:
        raise RuntimeError("the capture was invalidated")


def failing_buffers(*_):
    raise torch.AcceleratorError("CUDA error: out of memory")


@pytest.mark.parametrize(
    ("role", "target", "failing", "advice"),
    [
        (
            "decode",
            "GraphRunner",
            failing_capture,
            "captured its graphs. Lower it, list fewer cuda",
        ),
        ("decode", "ReceiveEndpoint", failing_buffers, "made its buffers for KV transfers. Lower"),
        ("prefill", "SendEndpoint", failing_buffers, "made its buffers for KV transfers. Lower"),
    ],
)
def test_memory_that_runs_out_after_the_load_names_the_key(
    role, target, failing, advice, start, monkeypatch
):
    monkeypatch.setattr(f"{role}.__main__.{target}", failing)
    with pytest.raises(ConfigError, match=f"{role}.kv_cache_memory_bytes: w's GPU .* it {advice}"):
        start(role)


def test_another_error_of_the_warm_up_comes_through_from_the_step_thread(start):
    def fault(*_, **__):
        raise RuntimeError("an illegal memory access")

    start.gpu.run_kernel = fault
    with pytest.raises(RuntimeError, match="an illegal memory access"):
        start("prefill")
