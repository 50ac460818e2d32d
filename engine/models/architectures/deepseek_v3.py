"""DeepSeek-V3 and R1: latent attention, and experts that are chosen by groups."""

import math
from collections.abc import Iterator
from itertools import repeat
from types import MappingProxyType
from typing import Any

from engine.models.architectures.common import (
    Architecture,
    Body,
    Count,
    Keys,
    Positive,
    Size,
    dense_mlp,
    rope_spec,
    transformer,
    unsupported,
)
from engine.models.spec import MlaSpec, MlpSpec, MoeSpec, Routing

# The model's own code reads these keys, and transformers takes these values for granted.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class GroupedMoeKeys(Keys, frozen=True):
    n_routed_experts: Size = 1
    num_local_experts: Count = 1
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size = 1
    n_shared_experts: Count = 0
    n_group: Size | None = None
    topk_group: Size | None = None
    first_k_dense_replace: Count = 0
    routed_scaling_factor: Positive = 1.0


class _Keys(GroupedMoeKeys, frozen=True):
    kv_lora_rank: Size = 1
    q_lora_rank: Size | None = None
    qk_rope_head_dim: Size = 1
    qk_nope_head_dim: Size = 1
    v_head_dim: Size = 1


def grouped_moe_mlps(config: Any) -> Iterator[MlpSpec | MoeSpec]:
    """Yields each layer's MLP. GLM has the same experts."""
    groups, inner = config.n_group or 1, config.moe_intermediate_size
    shared_size = inner * config.n_shared_experts
    moe = MoeSpec(
        name="mlp",
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        expert=MlpSpec("experts", inner),
        routing=Routing(
            normalises=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            groups=groups,
            kept_groups=config.topk_group or groups,
        ),
        has_routing_bias=True,
        shared=MlpSpec("shared_experts", shared_size) if shared_size else None,
    )
    for layer in range(config.num_hidden_layers):
        yield dense_mlp(config) if layer < (config.first_k_dense_replace or 0) else moe


def _describe(config: Any) -> Body:
    for key, value in _ASSUMED.items():
        if getattr(config, key, value) != value:
            raise unsupported(f"{key} {getattr(config, key)!r}")
    rope = rope_spec(config, config.qk_rope_head_dim)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.scaling and rope.scaling.mscale_all_dim:
        growth = math.log(max(rope.scaling.factor, 1))
        scale *= (1 + 0.1 * rope.scaling.mscale_all_dim * growth) ** 2
    mixer = MlaSpec(
        name="self_attn",
        heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        rope=rope,
        is_interleaved=bool(config.rope_interleave),
        scale=scale,
        has_bias=config.attention_bias,
    )
    return transformer(config, repeat(mixer), grouped_moe_mlps(config))


ARCHITECTURES = MappingProxyType({"deepseek_v3": Architecture(_Keys, _describe)})
