"""`cluster check` on the published sizes of the models that build on DeepSeek-V3.

transformers' defaults are those sizes, so each config has only the keys that differ from them.
"""

import json
import re

import pytest

from tests.support.clusters import ROOT, free_ports

BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"}
EXPERTS_IN_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
    ],
}
YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
KIMI_K2 = {"model_type": "kimi_k2", "vocab_size": 163_840, "max_position_embeddings": 131_072}
KIMI_K2 |= {"num_attention_heads": 64, "num_key_value_heads": 64, "first_k_dense_replace": 1}
KIMI_K2 |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1}
DEEPSEEK_V32 = {
    "model_type": "deepseek_v32",
    "rope_scaling": YARN | {"original_max_position_embeddings": 4096},
    "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
}
GLM_5_2 = {"model_type": "glm_moe_dsa", "head_dim": 192, "num_experts": 256}
GLM_5_2 |= {"index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": None}
GLM_5_2 |= {"indexer_rope_interleave": True, "layer_types": ["deepseek_sparse_attention"] * 78}
KIMI_K25 = {
    "model_type": "kimi_k25",
    "text_config": KIMI_K2 | {"quantization_config": EXPERTS_IN_INT4},
}


# A layer caches 576 values for each token, and one with an indexer 128 more.
@pytest.mark.parametrize(
    ("config", "ranks", "weights", "values"),
    [
        (DEEPSEEK_V32, 8, r"647\.\d GiB: .* in fp8", 61 * 704),
        ({"model_type": "glm_moe_dsa", "quantization_config": BLOCK_FP8}, 8, "in fp8", 78 * 704),
        (GLM_5_2, 8, r"138\d\.\d GiB", 78 * 576 + 21 * 128),
        ({"model_type": "glm4_moe_lite", "head_dim": 64}, 4, r"55\.\d GiB", 47 * 576),
        (KIMI_K2 | {"quantization_config": BLOCK_FP8}, 8, "in fp8", 61 * 576),
        (KIMI_K25, 8, r"55\d\.\d GiB: .* in int4 in groups of 32", 61 * 576),
    ],
    ids=["DeepSeek-V3.2", "GLM-5", "GLM-5.2", "GLM-4.7-Flash", "Kimi-K2", "Kimi-K2.5"],
)
def test_a_published_model_is_planned(command, tmp_path, config, ranks, weights, values):
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    changes = [f"model={tmp_path}", f"router.port={free_ports()}", "max_model_len=131072"]
    changes += [f"{role}.tensor_parallel_size={ranks}" for role in ("prefill", "decode")]
    options = (word for change in changes for word in ("--set", change))
    status, shown = command("check", str(ROOT / "deploy/deepseek-v3.yaml"), *options)
    assert not status, shown
    assert re.search(weights, shown), shown
    assert f"{round(2 * values / 1024, 1):g} KiB a token, as latents" in shown
