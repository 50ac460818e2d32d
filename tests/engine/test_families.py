"""The families beyond tests/engine/test_architectures.py, against transformers in float32."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from engine.backends.base import BackendOptions
from engine.backends.cpu.runtime import CpuRuntime
from engine.backends.loader import create_backend
from engine.errors import ConfigError
from engine.models.architectures.common import UnsupportedModelError
from engine.models.hf_config import describe_model, generation_defaults
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from tests.support.models import (
    FAMILIES,
    Oracle,
    edit_config,
    engine_settings,
    in_block_fp8,
    in_mxfp4,
    random_prompt,
    write_checkpoint,
)
from tests.support.quantized import WEIGHTS, with_tensors
from tests.support.stepping import Stepper, logits_at

CAPACITY = Capacity(16, 16, 1)
# The windows have 20 tokens, so some chunks are longer than one and some are shorter.
PROMPT, ENDS = random_prompt(100, 0), [1, 2, 33, 35, 64, 65, 96, 99, 100]
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
VARIANTS = {
    "iquestcoder": {"architecture": "iquestcoder"},
    "qwen2 with windows": {"architecture": "qwen2"} | QWEN_WINDOW,
    "qwen3 with windows": {"architecture": "qwen3"} | QWEN_WINDOW,
    "qwen3_moe with windows": {"architecture": "qwen3_moe"} | QWEN_WINDOW,
    "mistral with a window on one layer": {"architecture": "ministral", "sliding_window": 20}
    | {"layer_types": ["full_attention", "sliding_attention", "full_attention"]},
    "mistral3": {"architecture": "mistral3"},
    "stacked mixtral": {"architecture": "mixtral", "stacks_experts": True},
    "gemma3": {"architecture": "gemma3", "final_logit_softcapping": None},
    "gemma4 without options": {"architecture": "gemma4", "global_head_dim": 512}
    | {"attention_k_eq_v": False, "num_kv_shared_layers": 0, "enable_moe_block": False}
    | {"hidden_size_per_layer_input": 0},
    "gemma4_unified": {"architecture": "gemma4_unified_text", "sliding_window": 20}
    | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "short longrope": {"architecture": "phi3", "rope_parameters": LONGROPE}
    | {"original_max_position_embeddings": 512},
    "long longrope": {"architecture": "phi3", "rope_parameters": LONGROPE}
    | {"original_max_position_embeddings": 64},
    "granitemoe": FAMILIES["granite"] | {"architecture": "granitemoe", "stacks_experts": True},
    "granitemoeshared": {"architecture": "granitemoeshared", "shared_intermediate_size": 56},
    "dense granitemoehybrid": {"architecture": "granitemoehybrid", "num_local_experts": 0}
    | {"position_embedding_type": "rope"},
    "stacked nemotron_h": {"architecture": "nemotron_h", "stacks_experts": True}
    | {"hybrid_override_pattern": "EM-E*-", "moe_latent_size": None, "mlp_bias": True},
}


def assert_logits_match(folder, oracle):
    assert Inventory(describe_model(folder)).warnings() == []
    expected = oracle.logits(PROMPT)
    for backend in ("reference", "cpu"):
        settings = engine_settings(folder, CAPACITY, backend=backend, max_num_batched_tokens=128)
        for ends in (ENDS, ENDS[-1:]):
            actual = logits_at(settings, PROMPT, ends)
            assert_close(actual, expected[[end - 1 for end in ends]], rtol=0, atol=5e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_logits_match_in_one_chunk_and_in_several(family, checkpoint):
    assert_logits_match(*checkpoint(family))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variants_logits_match_in_one_chunk_and_in_several(variant, tmp_path):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    assert_logits_match(folder, Oracle(folder))


def test_gemma_4_runs_on_triton(checkpoint):
    (folder, oracle), ends = checkpoint("gemma4_text"), [21, 22]
    actual = logits_at(engine_settings(folder, CAPACITY, backend="triton"), PROMPT, ends)
    assert_close(actual, oracle.logits(PROMPT[:22])[-2:], rtol=0, atol=5e-4)


def test_gpt_oss_is_read_as_it_is_published_and_held_in_4_bits(checkpoint, tmp_path):
    quantised, exact = in_mxfp4(checkpoint("gpt_oss")[0], tmp_path)
    assert_logits_match(quantised, Oracle(exact))
    edit_config(quantised, dtype=None)
    spec = describe_model(quantised, quantization="mxfp4")
    held = {scheme.format: size for scheme, size in spec.weight_bytes_by_scheme().items() if scheme}
    # Three layers have six experts of three matrices. 32 values share a scale of two bytes.
    assert (spec.dtype, held) == ("bfloat16", {"fp4": 3 * 6 * 3 * 96 * (96 // 2 + 3 * 2)})


def test_transposed_experts_in_another_format_are_refused(checkpoint, tmp_path):
    folder, name = checkpoint("gpt_oss")[0], "model.layers.0.mlp.experts.down_proj"
    tensors = load_file(folder / WEIGHTS)
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(6)}
    rules = {"quant_method": "fp8"}
    folder = with_tensors(folder, tmp_path / "model", tensors, quantization_config=rules)
    with pytest.raises(ConfigError, match="stored transposed"):
        ModelRunner(engine_settings(folder, CAPACITY))


@pytest.mark.parametrize("family", ["phi3", "minimax_m2", "nemotron_h"])
def test_block_fp8_is_read_as_minimax_spells_it(family, checkpoint, tmp_path):
    quantised, exact = in_block_fp8(checkpoint(family)[0], tmp_path, fmt="float8_e4m3fn")
    assert_logits_match(quantised, Oracle(exact))


@pytest.mark.parametrize("family", ["mistral3", "granitemoehybrid"])
def test_fp8_with_one_scale_for_each_matrix_or_expert_is_read(family, checkpoint, tmp_path):
    folder = checkpoint(family)[0]
    meant = load_file(folder / WEIGHTS)
    stored = dict(meant)
    for name, weight in meant.items():
        if "vision" not in name and name.endswith(("q_proj.weight", "moe.input_linear.weight")):
            scale = weight.abs().amax((-2, -1)) / 448
            stored[name] = (weight / scale[..., None, None]).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
            meant[name] = stored[name].float() * scale[..., None, None]
    rules = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    quantised = with_tensors(folder, tmp_path / "fp8", stored, quantization_config=rules)
    assert_logits_match(quantised, Oracle(with_tensors(folder, tmp_path / "exact", meant)))


def test_gemma_4s_experts_may_be_stored_one_by_one(checkpoint, tmp_path):
    folder, oracle = checkpoint("gemma4_text")
    tensors = load_file(folder / WEIGHTS)
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, matrix = name.partition(".experts.")
        kinds = ["down"] if matrix == "down_proj" else ["gate", "up"]
        for index, expert in enumerate(tensors.pop(name)):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                tensors[f"{layer}.moe.experts.{index}.{kind}_proj.weight"] = part
    assert_logits_match(with_tensors(folder, tmp_path / "model", tensors), oracle)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_weights_that_are_rounded_on_load_keep_the_logits_close(family, checkpoint):
    folder, oracle = checkpoint(family)
    actual = logits_at(engine_settings(folder, CAPACITY, quantization="int8"), PROMPT, ENDS)
    distances = (actual - oracle.logits(PROMPT)[[end - 1 for end in ENDS]]).abs()
    assert 0.001 < distances.median() < 0.15  # The logits spread ten times as far.


def test_the_keys_and_values_that_shared_layers_store_get_no_warning(checkpoint, tmp_path):
    folder = checkpoint("gemma4_text")[0]
    names = [f"model.layers.3.self_attn.{name}.weight" for name in ("k_proj", "k_norm", "other")]
    tensors = load_file(folder / WEIGHTS) | dict.fromkeys(names, torch.ones(1))
    spec = describe_model(with_tensors(folder, tmp_path / "model", tensors))
    [warning] = Inventory(spec).warnings()
    assert warning.endswith(f"call for them: {names[-1]}")
    assert [(cache.head_size, cache.window) for cache in spec.cache_specs] == [(32, 20), (64, None)]


def test_gemma_3_is_read_from_the_few_keys_that_it_is_published_with(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    local, full = (layer.mixer for layer in describe_model(tmp_path).layers[4:6])
    assert (local.window, local.rope.theta, local.rope.scaling) == (1024, 1e4, None)
    assert (full.window, full.rope.theta, full.rope.scaling.factor) == (None, 1e6, 8)
    assert generation_defaults(tmp_path, {}).eos_token_ids == (1, 106)


def test_a_window_that_no_sequence_can_outgrow_needs_no_feature(checkpoint):
    folder = checkpoint("mistral")[0]
    assert describe_model(folder).features == {"sliding_window"}
    assert describe_model(folder).max_positions == 4096
    assert describe_model(folder, overrides={"sliding_window": 4096}).features == set()


def test_fewer_layers_keep_their_types_or_are_refused(checkpoint):
    overrides = {"num_hidden_layers": 2}
    spec = describe_model(checkpoint("lfm2")[0], overrides=overrides)
    assert [layer.mixer.name for layer in spec.layers] == ["conv", "self_attn"]
    with pytest.raises(ConfigError, match="num_hidden_layers"):
        describe_model(checkpoint("nemotron_h")[0], overrides=overrides)


@pytest.mark.parametrize(
    ("family", "changes", "needs"),
    [
        (
            "mistral",
            {"hidden_act": "gelu", "head_dim": 40, "num_key_value_heads": 3}
            | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            ["hidden_act 'gelu'", "'dynamic'", "head size of 40", "4 attention heads over 3"],
        ),
        ("mistral", {"per_layer_config": {"1": {"head_dim": 64}}}, ["head_dim in per_layer"]),
        ("mistral", {"model_type": "gpt2"}, ["'gpt2'"]),
        ("mixtral", {"layer_types": ["full_attention"] * 3}, ["only some layers"]),
        ("ministral3", {"model_type": "mistral"}, ["llama_4_scaling_beta"]),
        ("gemma2", {"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, ["attn_logit_softcapping"]),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, ["vocab_size_per_layer_input"]),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, ["later tokens", "'all'"]),
        ("minimax_m2", {"scoring_func": "softmax", "use_qk_norm": False}, ["softmax", "qk_norm"]),
        ("phi3", {"lm_head_bias": True}, ["lm_head_bias"]),
        ("nemotron_h", {"mlp_hidden_act": "gelu", "mlp_bias": True}, ["'gelu'", "mlp_bias"]),
        ("lfm2_moe", {"use_expert_bias": False, "conv_L_cache": 9}, ["expert_bias", "over 9"]),
    ],
)
def test_a_refusal_lists_all_that_the_model_needs(checkpoint, tmp_path, family, changes, needs):
    shutil.copy(checkpoint(family)[0] / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UnsupportedModelError) as refusal:
        describe_model(tmp_path)
    for words, need in zip(needs, refusal.value.needs, strict=True):
        assert words in need
        assert need in str(refusal.value)


class Noting:
    """Stands in for a part of a backend, and notes the name of each kernel that is called."""

    def __init__(self, part, names):
        self._part, self._names = part, names

    def __getattr__(self, name):
        self._names.append(name)
        return getattr(self._part, name)


def test_a_llama_step_launches_none_of_the_other_families_kernels(tiny):
    backend, names = create_backend("reference", BackendOptions(torch.float32)), []
    parts = {part: Noting(getattr(backend, part), names) for part in ("attention", "matmul", "ops")}
    engine = Stepper(engine_settings(tiny, CAPACITY), dataclasses.replace(backend, **parts))
    names.clear()
    engine.generate([([1, 2, 3], 1)])
    mix = ["add_norm", "linear", "rotary_write", "paged_attention"]
    rest = ["linear", "add_norm", "linear", "gated_activation", "linear"]
    last = [*mix, "select_rows", "select_rows", *rest]
    assert names == ["embed", *mix, *rest, *mix, *rest, *last, "add_norm", "linear"]


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_a_step_with_host_calls_is_not_captured_by_a_runtime_that_would_leave_them_out(
    tmp_path, monkeypatch, family
):
    monkeypatch.setattr(CpuRuntime, "can_capture_host_calls", False)
    settings = engine_settings(write_checkpoint(tmp_path, family), CAPACITY, capture_sizes=(1,))
    assert len(Stepper(settings).graphs) == (family == "gemma3_text")
