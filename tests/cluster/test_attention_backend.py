"""The key `attention_backend`: plug-ins, what `cluster check` says of it, and vLLM's names."""

import json
import subprocess
import sys

import pytest
import torch

from cluster.config.loader import load_config
from cluster.config.vllm_import import import_cluster_file
from engine.backends import registry
from engine.backends.loader import create_backend, with_attention
from engine.errors import ConfigError
from engine.protocol.messages import Capacity
from kvbaton.backend import AttentionInfo
from kvbaton.kernels import BackendOptions
from tests.support.clusters import ROOT, free_ports
from tests.support.models import engine_settings, random_prompt
from tests.support.plug_ins import install_example
from tests.support.stepping import Stepper

ON_GPUS = ("--gpus-per-host", "2")


@pytest.fixture
def check(command, tiny, tmp_path):
    def run(*arguments, **keys):
        base = free_ports()
        keys = {"model": str(tiny), "attention_backend": "sdpa", "router": {"port": base}} | keys
        for index, role in enumerate(("prefill", "decode"), 1):
            keys[role] = {"kv_port": f"{base + 20 * index}-{base + 20 * index + 19}"} | keys.get(
                role, {}
            )
        (tmp_path / "file.yaml").write_text(json.dumps(keys))
        status, printed = command("check", str(tmp_path / "file.yaml"), *arguments)
        return status, " ".join(printed.split())

    return run


def test_check_shows_it(check):
    status, printed = check()
    assert status == 0 and "attention sdpa transport" in printed
    assert "attention sdpa (for prompt chunks of 128 tokens or more)" in check(*ON_GPUS)[1]
    assert '"attention_backend": "sdpa"' in check("--json")[1]
    assert "attention " not in check(attention_backend="auto")[1]


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        (
            "qwen3",
            {"attention_backend": "sdap"},
            "'sdap' is installed. Use one of: auto, plain_torch, sdpa",
        ),
        (
            "qwen3",
            {"batch_invariant": True},
            "batch_invariant: attention_backend: sdpa may add in another order",
        ),
        ("gpt_oss", {}, "sdpa cannot run gpt_oss, which needs attention_sinks. Write `attention_b"),
        ("gemma2", {}, "sdpa cannot run gemma2, which needs attention_soft_cap"),
        (
            "qwen3",
            {"attention_backend": "plain_torch", "kv_cache_dtype": "fp8"},
            "kv_cache_dtype: the attention backend plain_torch has no FP8 cache",
        ),
    ],
)
def test_what_it_cannot_do_is_refused(check, checkpoint, install, architecture, keys, message):
    install_example(install, "plugin_v2")
    status, printed = check(model=str(checkpoint(architecture)[0]), **keys)
    assert status == 2 and message in printed


def test_one_that_no_cuda_graph_can_hold_needs_eager_decode_on_a_gpu_alone(check, install):
    install_example(install, "plugin_v2")
    status, printed = check(*ON_GPUS, attention_backend="plain_torch")
    assert status == 2 and "Write `cudagraph_mode: NONE` under `decode:`" in printed
    eager = {"cudagraph_mode": "NONE"}
    assert check(*ON_GPUS, attention_backend="plain_torch", decode=eager)[0] == 0
    assert check(attention_backend="plain_torch")[0] == 0


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (
            {"devices": frozenset({"cuda"})},
            "odd runs only on cuda, and the backend cpu runs on cpu",
        ),
        ({"missing_reason": lambda: "nvcc is missing"}, "odd cannot run, because nvcc is missing"),
    ],
)
def test_a_host_that_cannot_run_it_is_refused(check, monkeypatch, declared, message):
    monkeypatch.setattr(registry, "_BUILT_IN_ATTENTION", {"odd": AttentionInfo("", **declared)})
    status, printed = check(attention_backend="odd")
    assert status == 2 and message in printed


def test_one_that_is_batch_invariant_may_have_that_key(check, monkeypatch):
    steady = AttentionInfo("", can_be_batch_invariant=True)
    monkeypatch.setattr(registry, "_BUILT_IN_ATTENTION", {"steady": steady})
    assert check(attention_backend="steady", batch_invariant=True)[0] == 0


def test_a_plug_in_with_its_own_layout_replays_in_graphs(checkpoint, install):
    install_example(install, "plugin_v2")
    (folder, oracle), request = checkpoint("mistral"), (random_prompt(40, 0), 6)
    options = {"attention_backend": "plain_torch", "capture_sizes": (2,)}
    engine = Stepper(engine_settings(folder, Capacity(16, 16, 2), **options))
    assert type(engine.runner.backend.attention).__name__ == "TorchAttention"
    assert engine.generate([request]) == [oracle.greedy(*request)]
    assert engine.counters.graph_steps


def test_a_runtime_that_would_leave_its_work_out_of_a_graph_captures_nothing():
    backend = create_backend("cpu", BackendOptions(torch.float32))
    backend.runtime.can_capture_host_calls = False
    backend = with_attention(backend, "sdpa")
    assert not (backend.runtime.can_capture or backend.records_eager_steps)


def test_declarations_are_read_without_torch(install, tmp_path):
    folder = install_example(install, "plugin_v2")
    code = f"""
import sys
sys.path += [{str(tmp_path)!r}, {str(folder)!r}]
sys.modules["torch"] = None
from engine.backends.registry import attention_info
print(*(attention_info(name).can_capture for name in ("sdpa", "plain_torch")))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"True False\n"


NOT_AN_ATTENTION = AttentionInfo("builtins:repr")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent:INFO", r"attention_backend: odd \(absent:INFO\) cannot be loaded"),
        ("math:pi", "is not an AttentionInfo"),
        (f"{__name__}:NOT_AN_ATTENTION", "did not return an Attention"),
    ],
)
def test_a_broken_entry_point_is_named(target, message, install):
    install({registry.ATTENTION_GROUP: {"odd": target}})
    with pytest.raises(ConfigError, match=message):
        with_attention(create_backend("reference", BackendOptions(torch.float32)), "odd")


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("vllm serve a/b --attention-backend TORCH_SDPA", "sdpa"),
        ("vllm serve a/b --attention-config.backend torch_sdpa", "sdpa"),
        ("VLLM_ATTENTION_BACKEND=TORCH_SDPA vllm serve a/b", "sdpa"),
        ("vllm serve a/b --attention-backend PLAIN_TORCH", "plain_torch"),
        ("vllm serve a/b --attention-backend flashinfer", None),
        ("""vllm serve a/b --attention-config '{"backend": "FLASH_ATTN"}'""", None),
    ],
)
def test_vllms_attention_backend_is_imported(line, ours, tmp_path, install):
    install_example(install, "plugin_v2")
    (tmp_path / "run.sh").write_text(line)
    text, left_out = import_cluster_file(tmp_path / "run.sh", None)
    (tmp_path / "file.yaml").write_text(text)
    assert load_config(str(tmp_path / "file.yaml"), []).attention_backend == ours
    assert not left_out and ("is vLLM's kernel" in text) == (ours is None)
