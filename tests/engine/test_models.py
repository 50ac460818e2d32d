"""Checkpoints as transformers writes them give the logits that transformers gives."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from engine.config import EngineSettings
from engine.errors import ConfigError
from engine.models.hf_config import describe_model, generation_defaults
from engine.models.hub import fetch_weights
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from tests.support.models import (
    EOS,
    SECOND_EOS,
    Oracle,
    engine_settings,
    random_prompt,
    write_checkpoint,
)
from tests.support.stepping import logits_at

CAPACITY = Capacity(16, 16, 1)
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "sharded": {"shard_size": "100KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"architecture": "qwen2"},
    "qwen3": {"architecture": "qwen3", "head_dim": 128},
    "qwen3 with biases": {
        "architecture": "qwen3",
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "one KV head of 256": {"num_key_value_heads": 1, "head_dim": 256},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "llama3 rope": {
        "rope_parameters": SCALED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "yarn": {"architecture": "qwen2", "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "yarn with options": {
        "rope_parameters": SCALED
        | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
        | {"mscale": 0.7, "mscale_all_dim": 1.3}
    },
}


def edited(tiny, tmp_path, **changes):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logits_match(variant, tmp_path):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (variant == "sharded")
    assert Inventory(describe_model(folder)).warnings() == []
    prompt, ends = random_prompt(130, 0), [1, 33, 64, 65, 96, 128, 129, 130]
    expected = Oracle(folder).logits(prompt)[[end - 1 for end in ends]]
    for backend in ("cpu", "reference"):
        actual = logits_at(engine_settings(folder, CAPACITY, backend=backend), prompt, ends)
        assert_close(actual, expected, rtol=0, atol=3e-4)


# The largest and the mean distance from transformers' float32 logits. See docs/models.md.
@pytest.mark.parametrize(
    ("backend", "dtype", "largest", "mean"),
    [
        ("cpu", "bfloat16", 0.5, 0.06),
        ("cpu", "float16", 0.05, 0.006),
        ("reference", "bfloat16", 2.0, 0.25),
    ],
)
def test_16_bit_logits_of_the_real_model_are_close(
    smollm, smollm_oracle, backend, dtype, largest, mean
):
    from transformers import AutoTokenizer

    text = (
        "A relay race is won in the exchange zone. The incoming runner holds the baton out, the"
        " outgoing runner is already at full speed, and neither of them looks at the other."
    )
    prompt = AutoTokenizer.from_pretrained(smollm).encode(text)
    ends = [8, 16, *range(24, len(prompt) + 1)]
    expected = smollm_oracle.logits(prompt)[[end - 1 for end in ends]]
    distance = (
        logits_at(engine_settings(smollm, CAPACITY, dtype, backend), prompt, ends) - expected
    ).abs()
    print(f"largest {distance.max():.4f}, mean {distance.mean():.4f}")
    assert distance.max() < largest
    assert distance.mean() < mean


def test_an_override_of_the_rope_scaling_keeps_the_models_theta(tiny, tmp_path):
    folder = edited(tiny, tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    for key in ("rope_scaling", "rope_parameters"):
        spec = describe_model(folder, overrides={key: dict(yarn)})
        rope = spec.layers[0].mixer.rope
        assert (rope.scaling.rope_type, rope.theta, spec.max_positions) == ("yarn", 777, 16384)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {
            "rope_parameters": SCALED | {"rope_type": "yarn"},
            "original_max_position_embeddings": 512,
        },
    ],
)
def test_of_two_spellings_of_the_rope_the_one_that_transformers_reads_counts(
    tiny, tmp_path, changes
):
    folder, prompt = edited(tiny, tmp_path, **changes), random_prompt(30, 0)
    actual = logits_at(engine_settings(folder, CAPACITY), prompt, [30])
    assert_close(actual, Oracle(folder).logits(prompt)[-1:], rtol=0, atol=3e-4)


def test_a_window_that_only_transformers_cache_applies_limits_the_context(tiny, tmp_path):
    folder, prompt = edited(tiny, tmp_path, sliding_window=16), random_prompt(10, 0)
    assert describe_model(folder).max_positions == 16
    assert describe_model(folder, overrides={"sliding_window": None}).max_positions == 4096
    windowed, full = (Oracle(each).greedy(prompt, 30) for each in (folder, tiny))
    assert windowed[:6] == full[:6]
    assert windowed != full


def test_an_override_takes_effect_or_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen2")
    assert describe_model(folder, overrides={"num_hidden_layers": 2}).num_layers == 2
    assert generation_defaults(folder, {"eos_token_id": 5}).eos_token_ids == (5,)
    with pytest.raises(ConfigError, match="Did you mean `num_hidden_layers`"):
        describe_model(folder, overrides={"num_hiden_layers": 2})


def test_every_eos_id_and_the_sampling_defaults_come_from_the_generation_config(tiny, tmp_path):
    assert generation_defaults(tiny, {}).eos_token_ids == (EOS, SECOND_EOS)
    folder = edited(tiny, tmp_path)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": null}')
    defaults = generation_defaults(folder, {})
    assert (defaults.eos_token_ids, defaults.temperature, defaults.top_k) == ((EOS,), 0.6, 0)


@pytest.mark.parametrize("unread", [{"max_new_tokens": 0}, {"cache_implementation": "ours"}])
def test_a_generation_key_that_we_never_read_cannot_refuse_a_model(tiny, tmp_path, unread):
    folder, used = edited(tiny, tmp_path), {"top_p": 0.5, "eos_token_id": 7}
    (folder / "generation_config.json").write_text(json.dumps(used | unread))
    defaults = generation_defaults(folder, {})
    assert (defaults.eos_token_ids, defaults.top_p) == ((7,), 0.5)


def test_dummy_weights_need_only_a_config_and_are_the_same_on_every_worker(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    settings = EngineSettings(
        describe_model(tmp_path, dummy_weights=True), "cpu", CAPACITY, 256, 32
    )
    first, second = (logits_at(settings, [1, 2, 3], [3]) for _ in range(2))
    assert first.equal(second)
    assert first.std() > 0.1


def test_the_identity_changes_with_whatever_changes_the_cache(tiny, tmp_path):
    folder = edited(tiny, tmp_path)
    specs = [
        describe_model(folder),
        describe_model(folder, "bfloat16"),
        describe_model(folder, dummy_weights=True),
        describe_model(folder, overrides={"rope_theta": 5.0}),
    ]
    assert describe_model(folder) == specs[0]
    specs.append(describe_model(write_checkpoint(folder)))
    assert len({spec.identity for spec in specs}) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported. Use one of: llama, qwen2, qwen3"),
        ({"head_dim": 40}, "head size of 40"),
        ({"head_dim": 528}, "head size of 528"),
        ({"num_key_value_heads": 3}, "4 attention heads over 3"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "<= 1024.*num_hidden_layers"),
        ({"is_causal": False}, "is_causal"),
        ({"transformers_weights": "other.safetensors"}, "other.safetensors"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "hides the rope_theta"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"architectures": [1]}, "architectures"),
        ({"rope_parameters": "yarn"}, "rope_parameters"),
        ({"rope_parameters": {"factor": 4.0}}, "a factor but no type"),
        ({"rope_parameters": {"rope_theta": 1e999}}, "config.json"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not"),
        ({"layer_types": ["sliding_attention"] * 3, "sliding_window": 8}, "sliding"),
        ({"num_hidden_layers": 4}, "lack model.layers.3"),
        ({"intermediate_size": 64}, r"has the shape \(136, 96\).*\(64, 96\)"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        ModelRunner(engine_settings(edited(tiny, tmp_path, **changes), CAPACITY))


def test_broken_weight_files_are_named(tiny, tmp_path):
    folder = edited(tiny, tmp_path)
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({name: t.to(torch.int8) for name, t in tensors.items()}, path)
    with pytest.raises(ConfigError, match="quantised"):
        ModelRunner(engine_settings(folder, CAPACITY))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        ModelRunner(engine_settings(folder, CAPACITY))
    path.unlink()
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        fetch_weights(str(folder), folder)
