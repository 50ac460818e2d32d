"""Granite: Llama with four multipliers. Later ones add experts, and then Mamba 2 layers."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    LINEAR,
    NO_ROPE,
    SILU,
    Architecture,
    Body,
    Count,
    Keys,
    Positive,
    Size,
    attention,
    dense_mlp,
    transformer,
    unsupported,
)
from engine.models.architectures.mamba2 import mamba_mixer
from engine.models.spec import AttentionSpec, MixerSpec, MlpSpec, MoeSpec, Routing, StateSpec

# Published checkpoints have the names on the right for the stacks, and on the left for the router.
_OTHER_NAMES = (
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    (".router.layer.", ".router."),
)


class _Keys(Keys, frozen=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    num_local_experts: Count = 0
    num_experts_per_tok: Count = 0
    shared_intermediate_size: Count = 0
    mamba_n_groups: Size = 1
    mamba_n_heads: Size = 1
    mamba_d_state: Size = 1
    mamba_d_conv: Size = 1
    time_step_limit: tuple[float, float] | None = None


def _attention(config: Any, **options: Any) -> AttentionSpec:
    has_bias, scale = config.attention_bias, float(config.attention_multiplier)
    return attention(config, qkv_bias=has_bias, output_bias=has_bias, scale=scale, **options)


def _mlp_or_moe(config: Any, shared_size: int) -> MlpSpec | MoeSpec:
    shared = MlpSpec(
        "shared_mlp", shared_size, input_names=("input_linear",), output_name="output_linear"
    )
    if not config.num_local_experts:
        if not shared_size:
            raise unsupported("a Granite layer with neither experts nor a shared MLP")
        return shared
    return MoeSpec(
        name="",
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        expert=MlpSpec("block_sparse_moe.experts", config.intermediate_size),
        routing=Routing(normalises=True),
        shared=shared if shared_size else None,
        router_name="block_sparse_moe.router.layer",
    )


def _body(config: Any, mixers: Iterable[MixerSpec], mlp: MlpSpec | MoeSpec) -> Body:
    scale = float(config.residual_multiplier)
    return transformer(config, mixers, repeat(mlp), output_scale=scale)._replace(
        embedding_scale=float(config.embedding_multiplier),
        logit_scale=1 / config.logits_scaling,
        other_names=_OTHER_NAMES,
    )


def _dense(config: Any) -> Body:
    return _body(config, repeat(_attention(config)), dense_mlp(config, config.mlp_bias))


def _moe(config: Any) -> Body:
    mlp = _mlp_or_moe(config, getattr(config, "shared_intermediate_size", 0))
    return _body(config, repeat(_attention(config)), mlp)


def _hybrid(config: Any) -> Body:
    full = _attention(config, rope=None if config.position_embedding_type == "rope" else NO_ROPE)
    state = StateSpec(
        groups=config.mamba_n_groups,
        heads=config.mamba_n_heads,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        taps=config.mamba_d_conv,
    )
    mamba = mamba_mixer(
        "mamba",
        state,
        config.rms_norm_eps,
        config.time_step_limit or (0, math.inf),
        has_bias=bool(config.mamba_proj_bias),
        convolution_has_bias=bool(config.mamba_conv_bias),
    )
    mixers = [mamba if kind == LINEAR else full for kind in config.layer_types]
    return _body(config, mixers, _mlp_or_moe(config, config.shared_intermediate_size))


GRANITE = Architecture(_Keys, _dense)
GRANITE_MOE_SHARED = Architecture(_Keys, _moe)
GRANITE_MOE = Architecture(_Keys, _moe, assumed={**SILU, "shared_intermediate_size": (0,)})
GRANITE_HYBRID = Architecture(_Keys, _hybrid, layer_types=(FULL, LINEAR))
