"""Nemotron-H and Nemotron 3. A layer is just one of Mamba 2, attention, an MLP and experts."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.models.architectures.common import (
    FULL,
    LINEAR,
    MAX_LAYERS,
    NO_ROPE,
    SILU,
    Architecture,
    Body,
    Positive,
    Size,
    attention,
    unsupported,
)
from engine.models.architectures.deepseek_v3 import GroupedMoeKeys
from engine.models.architectures.mamba2 import mamba_mixer
from engine.models.spec import (
    Activation,
    LayerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    Routing,
    SsmSpec,
    StateSpec,
)

_RELU2 = Activation("relu2", is_gated=False)


class _Keys(GroupedMoeKeys, frozen=True):
    hybrid_override_pattern: Annotated[str, msgspec.Meta(max_length=MAX_LAYERS)] = ""
    layers_block_type: Annotated[list[str], msgspec.Meta(max_length=MAX_LAYERS)] | None = None
    layer_norm_epsilon: Positive = 1.0
    n_groups: Size = 1
    mamba_n_groups: Size = 1
    mamba_num_heads: Size = 1
    moe_shared_expert_intermediate_size: Size = 1
    moe_latent_size: Size | None = None
    time_step_limit: tuple[float, float] = (0.0, 0.0)


def _mlp(name: str, inner_size: int, has_bias: bool = False) -> MlpSpec:
    return MlpSpec(name, inner_size, has_bias, _RELU2, input_names=("up_proj",))


def _moe(config: Any) -> MoeSpec:
    if config.moe_latent_size and config.mlp_bias:
        raise unsupported("mlp_bias with latent experts")
    if config.n_shared_experts != 1:  # vLLM reads this key, and transformers does not.
        raise unsupported(f"n_shared_experts {config.n_shared_experts}")
    scale = float(config.routed_scaling_factor)
    return MoeSpec(
        name="mixer",
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        expert=_mlp("experts", config.moe_intermediate_size),
        routing=Routing(config.norm_topk_prob, scale, config.n_group, config.topk_group),
        has_routing_bias=True,
        shared=_mlp("shared_experts", config.moe_shared_expert_intermediate_size, config.mlp_bias),
        latent_size=config.moe_latent_size,
    )


def _mamba(config: Any) -> SsmSpec:
    state = StateSpec(
        groups=config.n_groups,
        heads=config.mamba_num_heads,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        taps=config.conv_kernel,
    )
    biases = {"has_bias": config.use_bias, "convolution_has_bias": config.use_conv_bias}
    return mamba_mixer("mixer", state, config.layer_norm_epsilon, config.time_step_limit, **biases)


def _layer(config: Any, kind: str) -> LayerSpec:
    norm = NormSpec("norm", config.layer_norm_epsilon)
    if kind == LINEAR:
        return LayerSpec(norm, _mamba(config))
    if kind == FULL:
        return LayerSpec(norm, replace(attention(config, rope=NO_ROPE), name="mixer"))
    mlp = (
        _moe(config) if kind == "moe" else _mlp("mixer", config.intermediate_size, config.mlp_bias)
    )
    return LayerSpec(mlp_norm=norm, mlp=mlp)


def _describe(config: Any) -> Body:
    if not {FULL, LINEAR}.intersection(config.layer_types):
        raise unsupported("a model without attention or Mamba layers")
    return Body(
        layers=tuple(_layer(config, kind) for kind in config.layer_types),
        final_norm=NormSpec("backbone.norm_f", config.layer_norm_epsilon),
        max_positions=config.max_position_embeddings,
        embedding_name="backbone.embeddings",
        layers_name="backbone.layers",
        # Some releases of transformers write the second of these.
        other_names=(("backbone.", "model."), (".embeddings.", ".embedding.")),
    )


_ASSUMED = {
    "mlp_hidden_act": ("relu2",),
    "mamba_hidden_act": SILU["hidden_act"],
    # The model's own code or vLLM reads these keys, and transformers does not.
    "attention_bias": (False,),
    "sliding_window": (None,),
}
NEMOTRON_H = Architecture(
    _Keys, _describe, layer_types=(FULL, LINEAR, "mlp", "moe"), assumed=_ASSUMED
)
