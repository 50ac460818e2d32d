"""Experts, latent attention and recurrent state against transformers, on tiny checkpoints."""

import functools
import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from engine.backends.base import BackendOptions
from engine.backends.loader import create_backend
from engine.backends.reference.backend import reference_backend
from engine.errors import ConfigError
from engine.models.hf_config import describe_model, generation_defaults
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from engine.quantization.weight import DenseWeight
from engine.runner.model_runner import ModelRunner
from tests.support.models import (
    ARCHITECTURES,
    EOS,
    FAMILIES,
    Oracle,
    edit_config,
    engine_settings,
    in_block_fp8,
    random_prompt,
    write_checkpoint,
)
from tests.support.stepping import Stepper, logits_at

CAPACITY = Capacity(16, 16, 1)
VARIANTS = {architecture: {"architecture": architecture} for architecture in ARCHITECTURES} | {
    "stacked experts": {"architecture": "qwen3_5_moe_text", "stacks_experts": True},
    "qwen3_5_text": {"architecture": "qwen3_5_text", "tie_word_embeddings": True},
    "sparse steps": {
        "architecture": "qwen3_moe",
        "decoder_sparse_step": 3,
        "norm_topk_prob": False,
    },
    "glm in one group": {
        "architecture": "glm4_moe",
        "n_group": 1,
        "topk_group": 1,
        "use_qk_norm": False,
    },
    "deepseek without extras": {
        "architecture": "deepseek_v3",
        "q_lora_rank": None,
        "attention_bias": False,
    }
    | {"rope_interleave": False, "rope_parameters": None, "first_k_dense_replace": 0},
    "mamba in one group": {"architecture": "mamba2", "n_groups": 1, "use_conv_bias": False}
    | {"use_bias": False, "conv_kernel": 2, "time_step_limit": (0.3, 0.9)},
}
PROMPT, ENDS = random_prompt(100, 0), [1, 2, 33, 35, 64, 65, 96, 99, 100]


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logits_match_through_chunks(variant, tmp_path):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    assert Inventory(describe_model(folder)).warnings() == []
    expected = Oracle(folder).logits(PROMPT)[[end - 1 for end in ENDS]]
    for backend in ("reference", "cpu"):
        actual = logits_at(engine_settings(folder, CAPACITY, backend=backend), PROMPT, ENDS)
        assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_graphs_padding_and_preemption_change_no_answer(architecture, checkpoint):
    folder, oracle = checkpoint(architecture)
    requests = [(random_prompt(5 + 9 * i, architecture), 30 - 2 * i) for i in range(6)]
    options = {"capture_sizes": (1, 5), "async_scheduling": True}
    engine = Stepper(engine_settings(folder, Capacity(14, 16, 5), **options))
    for _ in ("cold", "warm"):
        assert engine.generate(requests) == [oracle.greedy(*request) for request in requests]
    counters = engine.counters
    assert counters.preemptions and counters.padding_rows and not counters.eager_steps
    assert counters.prefix_hit_tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_plan_knows_the_size_of_the_weights(architecture, checkpoint):
    folder, _ = checkpoint(architecture)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    matrices = sum(t.nbytes for n, t in tensors.items() if t.ndim > 1 and "visual" not in n)
    assert describe_model(folder).weight_bytes == pytest.approx(matrices, rel=0.02)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_block_fp8_is_read(checkpoint, tmp_path, backend):
    quantised, exact = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path)
    assert Inventory(describe_model(quantised)).warnings() == []
    expected = Oracle(exact).logits(PROMPT)[[end - 1 for end in ENDS]]
    actual = logits_at(engine_settings(quantised, CAPACITY, backend=backend), PROMPT, ENDS)
    assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"weight_block_size": None}, "weight_scale_inv has the shape"),
        ({"fmt": "e5m2"}, "e5m2"),
        ({"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
        (None, r"quantised \(torch.float8_e4m3fn\)"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(checkpoint, tmp_path, changes, message):
    quantised, _ = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path, **changes or {})
    if changes is None:
        edit_config(quantised, quantization_config=None)
    with pytest.raises(ConfigError, match=message):
        ModelRunner(engine_settings(quantised, CAPACITY, backend="reference"))


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"kv_lora_rank": 40}, "kv_lora_rank of 40"),
        ("glm4_moe", {"n_group": 5}, "3 of 12 experts in 2 of 5 groups"),
        ("glm4_moe", {"n_group": 0}, "n_group"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "choosing 9 of 8 experts"),
        ("qwen3_moe", {"layer_types": ["chunked_attention"] * 3}, "type 'chunked_attention'"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_next", {"linear_num_value_heads": 6}, "6 recurrent heads in 4 groups"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("mamba2", {"conv_kernel": 9}, "convolution over 9"),
    ],
)
def test_a_shape_that_we_would_get_wrong_is_refused(
    checkpoint, tmp_path, architecture, changes, message
):
    shutil.copy(checkpoint(architecture)[0] / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        describe_model(tmp_path)


def test_qwen3_5_takes_what_its_wrapper_says_and_its_text_models_eos(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5")[0], tmp_path / "model")
    (folder / "generation_config.json").unlink()
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"eos_token_id": 5, "tie_word_embeddings": True})
    assert generation_defaults(folder, {}, EOS).eos_token_ids == (5, EOS)
    assert not describe_model(folder).tied_embeddings
    edit_config(folder, architectures=["Qwen3_5ForSequenceClassification"])
    with pytest.raises(ConfigError, match="does not generate text"):
        describe_model(folder)


def test_a_dense_model_is_not_held_to_the_other_architectures_keys(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, num_experts=None, num_experts_per_tok=0)
    assert not describe_model(tmp_path).is_moe
    with pytest.raises(ConfigError, match="no such key"):
        describe_model(tmp_path, overrides={"num_heads": 8})


def test_an_override_of_another_architectures_key_is_accepted_and_changes_nothing(checkpoint):
    folder, _ = checkpoint("qwen3_moe")
    overrides = {"n_group": 2, "kv_lora_rank": 16, "num_heads": 8}
    assert describe_model(folder, overrides=overrides) == describe_model(folder)


@pytest.mark.parametrize("architecture", ["qwen2", *ARCHITECTURES, *FAMILIES])
def test_a_backend_gets_only_contiguous_tensors(architecture, checkpoint):
    backend, seen = reference_backend(BackendOptions(torch.float32)), []

    def watched(kernel, *arguments):
        seen.extend(x.is_contiguous() for x in arguments if isinstance(x, torch.Tensor))
        return kernel(*arguments)

    for part in (backend.attention, backend.matmul, backend.ops, backend.sampler):
        # The reference's own rotary_write calls write_cache.
        kernels = {name for name, each in vars(type(part).__base__).items() if callable(each)}
        for name in kernels - {"write_cache"}:
            setattr(part, name, functools.partial(watched, getattr(part, name)))
    Stepper(engine_settings(checkpoint(architecture)[0], CAPACITY), backend).generate(
        [([1, 2, 3], 2)]
    )
    assert set(seen) == {True}


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_a_routers_logits_are_not_rounded_to_16_bits(name):
    backend = create_backend(name, BackendOptions(torch.bfloat16))
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((3, 64), (256, 64), 256))
    backend.matmul.linear(
        out := torch.empty(3, 256), x, backend.matmul.prepare_weight(DenseWeight(weight)), bias
    )
    assert_close(out, x.float() @ weight.float().T + bias.float(), rtol=0, atol=1e-4)
