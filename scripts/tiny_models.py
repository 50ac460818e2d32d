"""Writes a tiny checkpoint with random weights for almost any model type that transformers has."""

from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from engine.models.transformers_impl.config import model_class
from engine.models.transformers_impl.stand_in import meta_model

WINDOW = 24
VOCAB = 320
_LAYERS = 4
_MAX_PARAMETERS = 256_000_000


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# A key is set only in a config that has it. The head size of 24 is one that must be padded.
_SIZES = (
    _each(96, "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim")
    | _each(96, "out_hidden_size input_embedding_size output_embedding_size pooler_hidden_size")
    | _each(4, "num_attention_heads n_head n_heads num_heads attention_heads")
    | _each(4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads")
    | _each(2, "num_key_value_heads kv_n_heads num_global_key_value_heads swa_num_key_value_heads")
    | _each(24, "head_dim kv_channels swa_head_dim")
    | _each(48, "global_head_dim")
    | _each(_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers")
    | _each(64, "intermediate_size ffn_dim n_inner dff d_ff decoder_ffn_dim encoder_ffn_dim")
    | _each(64, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size")
    | _each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | _each(32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size")
    | _each(8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num")
    | _each(2, "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts n_group")
    | _each(1, "topk_group first_k_dense_replace num_dense_layers depth")
    | _each(32, "kv_lora_rank q_lora_rank")
    | _each(16, "qk_nope_head_dim v_head_dim hidden_size_per_layer_input")
    | _each(8, "qk_rope_head_dim rotary_dim")
    | _each(VOCAB, "vocab_size vocab_size_per_layer_input")
    | _each(WINDOW, "sliding_window sliding_window_size")
    | _each(48, "attention_chunk_size")
    | _each(0, "num_kv_shared_layers")
)
# Any other key that is None in the default config switches a feature off, and stays so.
_SET_IF_ABSENT = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
_KINDS = ["sliding_attention", "full_attention"]
_GEMMA4 = {
    "per_layer_config": {"1": {"head_dim": 48}, "3": {"head_dim": 48}},
    "layer_types": _KINDS * 2,
    "num_kv_shared_layers": 2,
}
_MROPE = {"mrope_section": [4, 4, 4]}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE_TYPES = (
    "glm4v_text glm_ocr_text paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text"
)
# These types need more than the sizes above.
_SPECIAL: dict[str, dict[str, Any]] = {
    **_each({"rope_parameters": _ROPE | _MROPE}, _MROPE_TYPES),
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2]}},
    "mistral4": {"head_dim": 16},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(_KINDS, _ROPE | _MROPE)},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": _KINDS * 2},
    "emu3": {"vocabulary_map": {}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"intermediate_size": 64, "num_kv_shared_layers": 1}
    | {"layer_types": [*_KINDS * 2]},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(model_type: str) -> Any:
    config_class = CONFIG_MAPPING[model_type]
    keys = _shrunk(config_class().to_dict())
    # A model with a vision tower is published with it.
    if wrapper := modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(model_type):
        keys["architectures"] = [wrapper]
    return config_class.from_dict(keys)


def write_tiny_model(folder: Path, config: Any) -> None:
    """Every parameter is random, and large enough that a wrong cache changes the tokens."""
    torch.manual_seed(0)
    kind, own_config = model_class(config)
    count = sum(parameter.numel() for parameter in meta_model(kind, own_config).parameters())
    if count > _MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = kind._from_config(own_config, dtype=torch.float32)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape)
        if parameter.ndim > 1:
            parameter.data = noise * parameter.shape[-1] ** -0.5
        else:
            parameter.data = parameter * (1 + 0.3 * noise) if parameter.any() else 0.3 * noise
    model.save_pretrained(folder)


def _shrunk(keys: dict[str, Any]) -> dict[str, Any]:
    layers = keys.get("num_hidden_layers")
    small: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value)
        elif key in _SIZES and (isinstance(value, int) or value is None):
            value = _SIZES[key] if value or key in _SET_IF_ABSENT else value
        elif key.endswith(("_token_id", "_token_index")) and value:
            value = 1 + value % (VOCAB - 1) if isinstance(value, int) else [2]
        elif isinstance(value, list) and len(value) == layers and layers > _LAYERS:
            # Every kind of layer is kept.
            others = [each for each in value if each != value[0]] or value
            value = [*value[: _LAYERS - 1], value[-1] if value[-1] != value[0] else others[0]]
        small[key] = value
    if "mrope_section" in (small.get("rope_parameters") or {}):
        small["rope_parameters"] |= _MROPE
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 24}
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small | _SPECIAL.get(keys.get("model_type", ""), {})
