"""The families beyond tests/engine/test_architectures.py, against transformers in float32."""

import pytest
from torch.testing import assert_close

from engine.models.hf_config import describe_model
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from tests.support.models import (
    FAMILIES,
    Oracle,
    engine_settings,
    random_prompt,
    write_checkpoint,
)
from tests.support.stepping import logits_at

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


def assert_logits_match(folder, oracle, backends=("reference", "cpu")):
    assert Inventory(describe_model(folder)).warnings() == []
    expected = oracle.logits(PROMPT)
    for backend in backends:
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
