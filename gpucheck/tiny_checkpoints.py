"""Tiny random models of our native families, built by transformers. The tests use them too."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

Keys = dict[str, Any]

VOCAB = 300
BOS, EOS = 256, 257

_EXPERTS: Keys = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
_GROUPED: Keys = _EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
}
_GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "attention_bias": True}
_QWEN_EXPERTS: Keys = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40}
_HYBRID: Keys = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_YARN: Keys = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# What a tiny model of each architecture needs beside a tiny Llama's sizes.
ARCHITECTURES: dict[str, Keys] = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "mlp_only_layers": [1], "norm_topk_prob": True},
    "glm4_moe": _GROUPED | {"use_qk_norm": True},
    "deepseek_v3": _GROUPED
    | {"num_key_value_heads": 4, "head_dim": 16, "kv_lora_rank": 48, "q_lora_rank": 40}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
    | {"rope_parameters": _YARN | {"original_max_position_embeddings": 512}},
    "qwen3_next": _HYBRID | _QWEN_EXPERTS | {"attention_bias": True},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _QWEN_EXPERTS,
    "mamba2": {"num_heads": 12, "head_dim": 16, "state_size": 32, "n_groups": 4, "use_bias": True},
}

_WINDOW: Keys = {"sliding_window": 20}
_LOCAL_EXPERTS: Keys = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
_GEMMA: Keys = _WINDOW | {"tie_word_embeddings": True, "final_logit_softcapping": 5.0}
_SLIDING_FIRST = ["sliding_attention", "full_attention"]
_GRANITE: Keys = {"embedding_multiplier": 6.0, "attention_multiplier": 0.1}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 2.0}
_LFM2: Keys = {"hidden_size": 128, "layer_types": ["conv", "full_attention", "conv"]}
# These are too many for the tests that run on every entry of ARCHITECTURES.
FAMILIES: dict[str, Keys] = {
    "mistral": _WINDOW,
    "ministral3": {
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
        "max_position_embeddings": 512,
    },
    "mixtral": _LOCAL_EXPERTS | _WINDOW,
    "gemma2": _GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {"query_pre_attn_scalar": 200, "layer_types": [*_SLIDING_FIRST, "sliding_attention"]}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": 2 * _SLIDING_FIRST, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
    | {"use_double_wide_mlp": True},
    "gpt_oss": _LOCAL_EXPERTS | _WINDOW | {"intermediate_size": 96, "swiglu_limit": 1.5},
    "minimax_m2": _LOCAL_EXPERTS | {"rotary_dim": 16},
    "phi3": _WINDOW
    | {"pad_token_id": 0}
    | {"hidden_size": 192, "head_dim": 48, "partial_rotary_factor": 0.5},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _GRANITE
    | _LOCAL_EXPERTS
    | {"shared_intermediate_size": 56, "layer_types": ["mamba", "attention", "mamba"]}
    | {"mamba_n_heads": 12, "mamba_n_groups": 4, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "nemotron_h": _EXPERTS
    | {"hybrid_override_pattern": "M-*EME", "num_hidden_layers": 6, "routed_scaling_factor": 2.5}
    | {"moe_shared_expert_intermediate_size": 40, "moe_latent_size": 48, "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 4},
    "lfm2": _LFM2 | {"block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_experts": 8, "num_dense_layers": 1},
}
_LATENT = ARCHITECTURES["deepseek_v3"]
# With few heads, an indexer's scores would often tie at 0, where transformers' choice is arbitrary.
_SPARSE: Keys = _LATENT | {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 32}
# These build on DeepSeek-V3.
LATENT_FAMILIES: dict[str, Keys] = {
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE
    | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
    | {"rope_parameters": None, "qk_nope_head_dim": 24, "v_head_dim": 40},
    "glm4_moe_lite": _LATENT | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
}
_TOWER: Keys = {"hidden_size": 16, "intermediate_size": 16}
_QWEN_TOWER: Keys = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}
_VIT: Keys = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
# These are published with a vision tower. Each has the type of its text model, and a tiny tower.
_WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "mistral3": ("ministral3", _VIT),
    "gemma3": ("gemma3_text", _VIT),
    "gemma4": ("gemma4_text", _VIT | {"num_key_value_heads": 2, "position_embedding_size": 4}),
}
_FACTORS = (".D", ".layer_scalar", "router.scale", ".per_expert_scale")


def _auto_class(config: Any) -> Any:
    if "vision_config" in config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(
    architecture: str, wrapper: tuple[str, Keys] | None = None, **overrides: Any
) -> Any:
    """Every parameter is random, and large enough that a wrong cache changes the tokens.

    `wrapper` has the type and the keys of a multimodal model around that architecture.
    """
    sizes: Keys = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    text_type, tower = _WRAPPERS.get(architecture, (architecture, None))
    own = FAMILIES.get(text_type) or ARCHITECTURES.get(text_type.removesuffix("_text"), {})
    sizes = copy.deepcopy(sizes | own | overrides)
    if wrapper := (architecture, {"vision_config": tower}) if tower else wrapper:
        tied = {"tie_word_embeddings": sizes["tie_word_embeddings"]}
        architecture, keys = copy.deepcopy(wrapper)
        sizes = {"text_config": sizes | {"model_type": text_type}} | keys | tied
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = _auto_class(config).from_config(config)
    generator = torch.Generator().manual_seed(1)
    trained = ("correction_bias", "expert_bias", "layer_scalar")
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(trained)]
    for name, parameter in [*model.named_parameters(), *buffers]:
        noise = torch.randn(parameter.shape, generator=generator)
        if "patch_embed" in name and parameter.ndim > 2:  # It is a convolution.
            parameter.data = noise / parameter[0].numel() ** 0.5
        elif "norm" in name or name.endswith(_FACTORS):
            parameter.data = 1 + 0.3 * noise
        elif name.endswith("A_log"):  # From heads that forget at once to heads that hardly do.
            parameter.data = 1.5 * noise - 3
        else:
            parameter.data = noise * (0.3 if "bias" in name else 1.5 / parameter.shape[-1] ** 0.5)
    return model


def load_model(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Returns transformers' own reading of a checkpoint."""
    config = transformers.AutoConfig.from_pretrained(folder)
    # Only eager attention has soft caps and sinks.
    attention = "eager" if config.model_type in ("gemma2", "gpt_oss") else None
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if is_causal_lm else _auto_class(config)
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
