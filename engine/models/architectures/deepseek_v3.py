import math
from typing import Any

from engine.models.architectures.common import Fields, grouped_experts, transformer, unsupported
from engine.models.spec import ArchitectureFlags, LatentAttention

# The model's own code reads these, and transformers takes these values for granted.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_v3(config: Any) -> Fields:
    for key, value in _ASSUMED.items():
        if getattr(config, key, value) != value:
            raise unsupported(f"{key} {getattr(config, key)!r}")
    rope, scale = (
        config.rope_parameters,
        (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
    )
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    latent = LatentAttention(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank or 0,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        interleaves=bool(config.rope_interleave),
        scale=scale,
    )
    return transformer(config, grouped_experts(config)) | {
        "head_size": config.qk_rope_head_dim,
        "kv_heads": 1,
        "traits": ArchitectureFlags(config.attention_bias, config.attention_bias),
        "latent": latent,
    }
