"""Backends from other packages: those of interface version 1, and those that declare themselves."""

import dataclasses
import functools
import subprocess
import sys

import pytest
import torch

from engine.backends import interface, registry
from engine.backends.loader import create_backend
from engine.backends.reference import ReferenceBackend
from engine.backends.v1_adapter import adapt
from engine.errors import ConfigError
from engine.protocol.messages import Capacity
from kvbaton.kernels import BackendOptions, ReferenceMatmul
from tests.support.clusters import ROOT
from tests.support.models import ARCHITECTURES, engine_settings, in_block_fp8, random_prompt
from tests.support.plug_ins import install_example
from tests.support.stepping import Stepper

OPTIONS = BackendOptions(torch.float32)
CAPACITY = Capacity(16, 16, 4)
REQUESTS = [(random_prompt(size, 0), 9 - index) for index, size in enumerate((40, 3, 17))]
STEP_KERNELS = interface.Backend.__abstractmethods__ - {
    "prepare_weight",
    "allocate_cache",
    "read_cache",
    "write_cache",
}


def expected(oracle):
    return [oracle.greedy(*request) for request in REQUESTS]


class Recording(interface.Backend):
    """A dense backend whose graphs, like the `cpu` backend's, hold only its own kernels."""

    def __init__(self, options):
        super().__init__(options)
        self.can_capture, self.replays = True, []
        self._kernels, self._recorded = ReferenceBackend(options), None

    def _call(self, name, *arguments):
        call = functools.partial(getattr(self._kernels, name), *arguments)
        return call() if self._recorded is None else self._recorded.append(call)

    def capture(self, step):
        self._recorded = calls = []
        # Any work that the engine did beside the kernels would happen now, and never again.
        step()
        self._recorded = None
        return lambda: [call() for call in calls]

    def replay(self, graph, live_rows):
        self.replays.append(("rows", live_rows))
        graph()

    def replay_drafts(self, graph, live_tokens):
        self.replays.append(("drafts", live_tokens))
        graph()


for name in interface.Backend.__abstractmethods__:
    setattr(Recording, name, functools.partialmethod(Recording._call, name))
Recording.__abstractmethods__ = frozenset()


@pytest.mark.parametrize("architecture", ["qwen2", *ARCHITECTURES])
def test_the_version_1_example_serves_every_architecture(architecture, checkpoint, install):
    install_example(install, "plugin")
    folder, oracle = checkpoint(architecture)
    engine = Stepper(engine_settings(folder, CAPACITY, backend="example", capture_sizes=(4,)))
    assert engine.generate(REQUESTS) == expected(oracle)
    assert engine.counters.graph_steps == 0


@pytest.mark.parametrize("kernel", sorted(STEP_KERNELS | {"prepare_weight", "write_cache"}))
def test_any_one_kernel_that_a_version_1_subclass_overrides_is_used(kernel, checkpoint):
    calls = []

    def counted(self, *arguments):
        calls.append(arguments)
        return getattr(ReferenceBackend, kernel)(self, *arguments)

    plug_in = type("OneKernel", (ReferenceBackend,), {kernel: counted})(OPTIONS)
    folder, oracle = checkpoint("glm4_moe")
    engine = Stepper(engine_settings(folder, CAPACITY), adapt(plug_in))
    assert engine.generate(REQUESTS[1:2]) == expected(oracle)[1:2]
    tensors = [x for arguments in calls for x in arguments if isinstance(x, torch.Tensor)]
    assert tensors and all(tensor.is_contiguous() for tensor in tensors)


def test_version_1_is_given_a_table_for_whole_heads_when_only_a_part_rotates(checkpoint):
    widths = set()

    class Watching(ReferenceBackend):
        def rotary_write(self, qkv, cos_sin, head_gains, epsilon, cache, batch):
            widths.add(cos_sin.shape[1])
            super().rotary_write(qkv, cos_sin, head_gains, epsilon, cache, batch)

    settings = engine_settings(checkpoint("glm4_moe")[0], CAPACITY)
    Stepper(settings, adapt(Watching(OPTIONS))).generate(REQUESTS[1:2])
    attention = settings.model.layers[0].mixer
    assert (attention.rope.size, widths) == (16, {32})


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.5, "seed": 3, "min_p": 0.05, "frequency_penalty": 1.5}],
    ids=["greedy", "penalties"],
)
def test_a_version_1_plug_in_that_captures_replays_its_graphs(sampling, tiny):
    settings, plug_in = engine_settings(tiny, CAPACITY, capture_sizes=(4,)), Recording(OPTIONS)
    engine = Stepper(settings, adapt(plug_in))
    answers = engine.generate(REQUESTS, **sampling)
    assert answers == Stepper(settings).generate(REQUESTS, **sampling)
    assert engine.counters.eager_steps == 0
    assert ("rows", 3) in plug_in.replays
    assert len(plug_in.replays) == engine.counters.graph_steps


def test_a_version_1_plug_in_is_told_which_replays_have_drafts(tiny):
    settings = engine_settings(tiny, CAPACITY, capture_sizes=(1, 4), speculative_tokens=3)
    engine = Stepper(settings, adapt(plug_in := Recording(OPTIONS)))
    assert engine.generate([([7] * 20, 12)], logit_bias=((7, 50.0),)) == [[7] * 12]
    assert ("drafts", 4) in plug_in.replays
    assert {live for kind, live in plug_in.replays if kind == "rows"} <= {1}


@pytest.mark.parametrize(
    ("architecture", "lacks"), [("mamba2", "ssm"), ("glm4_moe", "moe, partial")]
)
def test_a_version_1_plug_in_with_only_the_dense_kernels_says_so(architecture, lacks, checkpoint):
    settings = engine_settings(checkpoint(architecture)[0], CAPACITY)
    with pytest.raises(ConfigError, match=rf"lacks what a {architecture} model needs \({lacks}"):
        Stepper(settings, adapt(Recording(OPTIONS)))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_next"])
def test_attention_is_replaced_alone_and_still_replays(architecture, checkpoint, install):
    install_example(install, "plugin_v2")
    folder, oracle = checkpoint(architecture)
    engine = Stepper(
        engine_settings(folder, CAPACITY, backend="torch_attention", capture_sizes=(4,))
    )
    assert type(engine.runner.backend.attention).__name__ == "TorchAttention"
    assert engine.generate(REQUESTS) == expected(oracle)
    assert engine.counters.graph_steps and not engine.counters.eager_steps


def test_a_feature_that_is_not_declared_is_refused(checkpoint, install):
    install_example(install, "plugin_v2")
    with pytest.raises(ConfigError, match=r"deepseek_v3 model needs \(mla\)"):
        Stepper(engine_settings(checkpoint("deepseek_v3")[0], CAPACITY, backend="torch_attention"))


@pytest.mark.parametrize("formats", [{"dense"}, {"dense", "fp8"}])
def test_replaced_matrix_products_get_the_formats_that_are_declared(formats, checkpoint, tmp_path):
    seen = set()

    class Watching(ReferenceMatmul):
        def prepare_weight(self, weight):
            seen.add(weight.format)
            return super().prepare_weight(weight)

    quantised, exact = in_block_fp8(checkpoint("qwen2")[0], tmp_path)
    backend = create_backend("reference", OPTIONS)
    matmul = Watching(backend.device, OPTIONS.dtype)
    backend = dataclasses.replace(backend, matmul=matmul, formats=formats)
    answers = Stepper(engine_settings(quantised, CAPACITY), backend).generate(REQUESTS)
    assert answers == Stepper(engine_settings(exact, CAPACITY)).generate(REQUESTS)
    assert seen == formats


def test_declarations_are_read_without_torch(install, tmp_path):
    folder = install_example(install, "plugin_v2")
    code = f"""
import sys
sys.path += [{str(tmp_path)!r}, {str(folder)!r}]
sys.modules["torch"] = None
from engine.backends.registry import backend_info
print(*(backend_info(name).device for name in ("torch_gpu", "torch_attention", "triton", "cpu")))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.split() == ["cuda", "cpu", "cuda", "cpu"]


def test_the_gpu_example_says_that_there_is_no_gpu(install):
    install_example(install, "plugin_v2")
    with pytest.raises(ConfigError, match="needs a GPU"):
        create_backend("torch_gpu", OPTIONS)


@pytest.mark.parametrize(
    ("group", "target", "message"),
    [
        (registry.GROUP, "absent_module:INFO", r"odd \(absent_module:INFO\) cannot be loaded"),
        (registry.GROUP, "math:pi", "is not a BackendInfo"),
        (registry.V1_GROUP, "math:absent", "cannot be loaded"),
        (registry.V1_GROUP, "builtins:repr", "did not return a Backend"),
        ("another.group", "math:pi", "no backend named 'odd'.*auto, cpu, reference, triton"),
    ],
)
def test_a_broken_entry_point_is_named(group, target, message, install):
    install({group: {"odd": target}})
    with pytest.raises(ConfigError, match=message):
        create_backend("odd", OPTIONS)
