"""The key `model_impl`: which implementation is chosen, and what `cluster check` says of it."""

import subprocess

import pytest

from cluster.config.loader import load_config
from cluster.config.vllm_import import import_cluster_file
from cluster.planning.model.checkpoint import find_checkpoint
from engine.errors import ConfigError
from scripts.tiny_models import tiny_config
from tests.support.clusters import COMMAND, free_ports
from tests.support.models import edit_config


@pytest.fixture
def find(tmp_path):
    def find(model_type, *settings, **changes):
        tiny_config(model_type).save_pretrained(tmp_path)
        edit_config(tmp_path, **changes)
        return find_checkpoint(load_config(str(tmp_path), settings), needs_tokenizer=False)

    return find


@pytest.mark.parametrize(
    ("model_type", "head_dim", "setting", "native_needs"),
    [
        ("llama", 32, "auto", None),
        ("llama", 32, "transformers", ()),
        ("llama", 24, "auto", ("a head size of 24",)),
        ("olmo2", 32, "auto", ("the model type 'olmo2'",)),
    ],
)
def test_auto_takes_ours_if_it_takes_the_config(model_type, head_dim, setting, native_needs, find):
    own = find(model_type, f"model_impl={setting}", head_dim=head_dim).model.transformers
    assert (own and tuple(need.split(" (")[0] for need in own.native_needs)) == native_needs


@pytest.mark.parametrize(
    ("model_type", "setting", "message"),
    [
        ("olmo2", "model_impl=native", "'olmo2' is not supported"),
        ("bloom", "model_impl=auto", "(?s)lack the model type 'bloom'.*need .*AttentionInterface"),
        ("llama", "hf_overrides={hidden_size: -1}", "config.json, with hf_overrides, is not valid"),
        ("olmo2", "hf_overrides={hidden_size: x}", "config.json, with hf_overrides, is not valid"),
        ("olmo2", "decode.tensor_parallel_size=2", "decode.tensor_parallel_size: .* Remove the"),
        ("olmo2", "quantization=int8", "quantization: .* Remove the key"),
        ("llama4_text", "prefill.max_num_batched_tokens=64", "in a step. Write at most 48"),
        ("llama4_text", "max_model_len=64", r"48 positions on transformers \(it attends in chunks"),
    ],
)
def test_what_cannot_work_is_refused(model_type, setting, message, find):
    with pytest.raises(ConfigError, match=message):
        find(model_type, setting)


def test_a_shortened_context_gets_a_warning_and_the_configs_eos_counts(find):
    checkpoint = find("llama4_text", eos_token_id=7)
    assert checkpoint.warnings == [
        "model: it runs eagerly on transformers, because our own layers lack the model type"
        " 'llama4_text'",
        "model: its context ends at 48 tokens, because it attends in chunks of that size",
    ]
    assert checkpoint.defaults.eos_token_ids == (7,)


@pytest.mark.parametrize(("theirs", "ours"), [("vllm", "native"), ("transformers", "transformers")])
def test_vllms_option_is_imported(theirs, ours, tmp_path):
    (tmp_path / "serve.sh").write_text(f"vllm serve a/b --model-impl {theirs}")
    text, left_out = import_cluster_file(tmp_path / "serve.sh", None)
    (tmp_path / "cluster.yaml").write_text(text)
    assert (load_config(str(tmp_path / "cluster.yaml")).model_impl, left_out) == (ours, [])


def test_the_plan_says_that_the_model_runs_eagerly_and_why(tmp_path, monkeypatch):
    """The real command has no torch, so this is the test of the child process."""
    tiny_config("gpt2").save_pretrained(tmp_path / "model")
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path))
    base = free_ports()
    ports = {"router.port": base, "prefill.kv_port": f"{base + 10}-{base + 49}"}
    ports |= {"decode.kv_port": f"{base + 50}-{base + 99}"}
    settings = [f"--set={key}={value}" for key, value in ports.items()]
    check = subprocess.run(
        [COMMAND, "check", tmp_path / "model", *settings], capture_output=True, text=True
    )
    assert check.returncode == 0, check.stderr
    shown = " ".join((check.stdout + check.stderr).split())
    assert "runs eagerly on transformers, because our own layers lack the model type" in shown
    assert "gpt2 on transformers (eager)" in shown and "graphs none" in shown
