"""LFM2: gated short convolutions, with attention in a few layers. A later one has experts."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from engine.errors import ConfigError
from engine.models.architectures.common import (
    FULL,
    Architecture,
    Body,
    Count,
    Keys,
    Positive,
    Size,
    attention,
    max_positions,
    unsupported,
)
from engine.models.architectures.mistral import EXPERT_NAMES, numbered_mlp
from engine.models.spec import (
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    Routing,
    ShortConvSpec,
    StateSpec,
)


class _Keys(Keys, frozen=True):
    norm_eps: Positive = 1.0
    block_ff_dim: Size = 1
    block_multiple_of: Size = 1
    block_ffn_dim_multiplier: Positive | None = None
    num_dense_layers: Count = 0
    num_experts: Size = 1
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size = 1
    routed_scaling_factor: Positive = 1.0


def _body(config: Any, mlps: Iterable[MlpSpec | MoeSpec]) -> Body:
    def norm(name: str) -> NormSpec:
        return NormSpec(name, config.norm_eps)

    if not config.layer_types:
        raise ConfigError("model: config.json has no layer_types")
    heads = config.num_attention_heads  # A TP size must divide this count in any case.
    if config.hidden_size % heads:
        raise unsupported(f"a hidden_size of {config.hidden_size} with {heads} heads")
    state = StateSpec(heads, heads, 0, config.hidden_size // heads, config.conv_L_cache)
    conv = ShortConvSpec("conv", state, config.conv_bias)
    norms = norm("q_layernorm"), norm("k_layernorm")
    full = attention(config, qk_norms=norms, output_name="out_proj")
    layers = tuple(
        LayerSpec(norm("operator_norm"), full if kind == FULL else conv, norm("ffn_norm"), mlp)
        for kind, mlp in zip(config.layer_types, mlps, strict=False)
    )
    final_norm = norm("model.embedding_norm")
    return Body(layers, final_norm, max_positions(config), other_names=EXPERT_NAMES)


def _dense(config: Any) -> Body:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            size = int(multiplier * size)
            size += -size % config.block_multiple_of
    return _body(config, repeat(numbered_mlp("feed_forward", size)))


def _moe(config: Any) -> Body:
    moe = MoeSpec(
        name="feed_forward",
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        expert=numbered_mlp("experts", config.moe_intermediate_size),
        routing=Routing(config.norm_topk_prob, float(config.routed_scaling_factor)),
        has_routing_bias=True,
        routing_bias_name="expert_bias",
    )
    dense = numbered_mlp("feed_forward", config.intermediate_size)
    return _body(config, chain(repeat(dense, config.num_dense_layers), repeat(moe)))


_ASSUMED = dict.fromkeys(("block_use_swiglu", "use_pos_enc", "use_expert_bias"), (True,))
LFM2 = Architecture(_Keys, _dense, layer_types=(FULL, "conv"), assumed=_ASSUMED)
LFM2_MOE = LFM2._replace(describe=_moe)
LFM2_VL = LFM2._replace(config_type="lfm2")
