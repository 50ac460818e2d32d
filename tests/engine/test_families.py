"""Experts, latent attention and recurrent state against transformers, on tiny random checkpoints."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from engine.backends.interface import Backend, BackendOptions
from engine.backends.reference import ReferenceBackend
from engine.errors import ConfigError
from engine.messages import Capacity
from engine.models.describe import describe_model
from engine.runner import ModelRunner
from tests.support.models import FAMILIES, Oracle, engine_settings, random_prompt, write_checkpoint
from tests.support.stepping import Stepper, logits_at

CAPACITY = Capacity(16, 16, 1)
VARIANTS = {family: {"family": family} for family in FAMILIES} | {
    "stacked experts": {"family": "qwen3_5_moe_text", "stacks_experts": True},
    "qwen3_5_text": {"family": "qwen3_5_text", "tie_word_embeddings": True},
    "sparse steps": {"family": "qwen3_moe", "decoder_sparse_step": 3, "norm_topk_prob": False},
    "glm in one group": {"family": "glm4_moe", "n_group": 1, "topk_group": 1, "use_qk_norm": False},
    "deepseek without extras": {
        "family": "deepseek_v3",
        "q_lora_rank": None,
        "attention_bias": False,
    }
    | {"rope_interleave": False, "rope_parameters": None, "first_k_dense_replace": 0},
    "mamba in one group": {"family": "mamba2", "n_groups": 1, "use_conv_bias": False}
    | {"use_bias": False, "conv_kernel": 2, "time_step_limit": (0.3, 0.9)},
}
PROMPT, ENDS = random_prompt(100, 0), [1, 2, 33, 35, 64, 65, 96, 99, 100]


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logits_match_through_chunks(variant, tmp_path):
    folder = write_checkpoint(tmp_path, **VARIANTS[variant])
    expected = Oracle(folder).logits(PROMPT)[[end - 1 for end in ENDS]]
    for backend in ("reference", "cpu"):
        actual = logits_at(engine_settings(folder, CAPACITY, backend=backend), PROMPT, ENDS)
        assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_padding_and_preemption_change_no_answer(family, checkpoint):
    folder, oracle = checkpoint(family)
    requests = [(random_prompt(5 + 9 * i, family), 30 - 2 * i) for i in range(6)]
    options = {"capture_sizes": (1, 4, 8), "async_scheduling": True}
    engine = Stepper(engine_settings(folder, Capacity(14, 16, 5), **options))
    for _ in ("cold", "warm"):
        assert engine.generate(requests) == [oracle.greedy(*request) for request in requests]
    counters, is_recurrent = engine.counters, describe_model(folder).recurrence is not None
    assert counters.preemptions and counters.padding_rows and not counters.eager_steps
    assert (counters.prefix_hit_tokens == 0) == is_recurrent


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_knows_the_size_of_the_weights(family, checkpoint):
    folder, _ = checkpoint(family)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    matrices = sum(t.nbytes for n, t in tensors.items() if t.ndim > 1 and "visual" not in n)
    assert describe_model(folder).weight_bytes == pytest.approx(matrices, rel=0.02)


def in_block_fp8(folder, to, **changes):
    """Writes the checkpoint as DeepSeek publishes its own. Returns one of what that then holds."""
    exact, block = shutil.copytree(folder, to / "exact"), (32, 16)
    quantised = shutil.copytree(folder, to / "fp8")
    stored, meant = ({**safetensors.torch.load_file(folder / "model.safetensors")} for _ in "ab")
    for name, weight in meant.items():
        if "proj" in name and weight.ndim == 2:
            grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            scales = (1 + torch.rand(grid, generator=torch.Generator().manual_seed(0))) / 256
            spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"], meant[name] = scales, stored[name].float() * spread
    safetensors.torch.save_file(stored, quantised / "model.safetensors")
    safetensors.torch.save_file(meant, exact / "model.safetensors")
    rule = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    edit(quantised, quantization_config=rule | {"weight_block_size": block} | changes)
    return quantised, exact


def edit(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_block_fp8_is_dequantised(checkpoint, tmp_path):
    quantised, exact = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path)
    expected = Oracle(exact).logits(PROMPT)[[end - 1 for end in ENDS]]
    actual = logits_at(engine_settings(quantised, CAPACITY, backend="reference"), PROMPT, ENDS)
    assert_close(actual, expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"weight_block_size": None}, "fp8 without a weight_block_size"),
        ({"fmt": "e5m2"}, "e5m2"),
        ({"weight_block_size": [128, 128]}, "weight_scale_inv has the shape"),
        (None, r"quantised \(torch.float8_e4m3fn\)"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(checkpoint, tmp_path, changes, message):
    quantised, _ = in_block_fp8(checkpoint("deepseek_v3")[0], tmp_path, **changes or {})
    if changes is None:
        edit(quantised, quantization_config=None)
    with pytest.raises(ConfigError, match=message):
        ModelRunner(engine_settings(quantised, CAPACITY, backend="reference"))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"kv_lora_rank": 40}, "kv_lora_rank of 40"),
        ("glm4_moe", {"n_group": 5}, "3 of 12 experts in 2 of 5 groups"),
        ("glm4_moe", {"n_group": 0}, "n_group"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "choosing 9 of 8 experts"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 64}, "sliding"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_next", {"linear_num_value_heads": 6}, "6 recurrent heads in 4 groups"),
        ("mamba2", {"conv_kernel": 9}, "convolution over 9"),
    ],
)
def test_a_shape_that_we_would_get_wrong_is_refused(checkpoint, tmp_path, family, changes, message):
    shutil.copy(checkpoint(family)[0] / "config.json", tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        describe_model(tmp_path)


def test_a_backend_with_only_the_dense_kernels_says_so(checkpoint):
    kernels = {name: getattr(ReferenceBackend, name) for name in Backend.__abstractmethods__}
    dense = type("Dense", (Backend,), kernels)(BackendOptions(torch.float32))
    with pytest.raises(ConfigError, match="Dense serves only dense models, and mamba2 is none"):
        ModelRunner(engine_settings(checkpoint("mamba2")[0], CAPACITY), dense)
