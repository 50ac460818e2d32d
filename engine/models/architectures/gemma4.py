"""Gemma 4. Its layers without a window have wider heads, and its last ones may cache nothing."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from engine.errors import ConfigError
from engine.models.architectures.common import (
    FULL,
    SLIDING,
    Architecture,
    Body,
    Count,
    Keys,
    Size,
    qk_norms,
    rope_spec,
    unsupported,
    windows,
)
from engine.models.architectures.gemma import GEGLU, GEMMA3, GemmaKeys, gemma_attention, gemma_body
from engine.models.spec import (
    Activation,
    AttentionSpec,
    MlpSpec,
    NormSpec,
    ParallelMoeSpec,
    PerLayerEmbeddingSpec,
    Routing,
)


class _Keys(GemmaKeys, frozen=True):
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    num_kv_shared_layers: Count = 0
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None
    per_layer_config: dict[str, Keys] | None = None


def _mixers(config: Any) -> Iterator[AttentionSpec]:
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_type: dict[str, tuple[int, AttentionSpec]] = {}
    for index, (kind, window) in enumerate(zip(config.layer_types, windows(config), strict=True)):
        if index >= first_shared:
            if kind not in last_of_type:
                raise unsupported(f"a shared KV cache that no earlier layer of type {kind} writes")
            owner, mixer = last_of_type[kind]
            yield replace(mixer, cache_layer=owner)
            continue
        own = config.per_layer_config[index]
        mixer = gemma_attention(
            own,
            rope=rope_spec(own, own.head_dim, layer_type=kind),
            window=window,
            scale=1.0,
            qk_norms=qk_norms(config),
            norms_values=True,
            keys_are_values=config.attention_k_eq_v and kind == FULL,
        )
        last_of_type[kind] = index, mixer
        yield mixer


def _moe(config: Any) -> ParallelMoeSpec | None:
    if not getattr(config, "enable_moe_block", False):
        return None
    if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
        raise ConfigError(
            "model: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
        )
    return ParallelMoeSpec(
        name="",
        count=config.num_experts,
        chosen=config.top_k_experts,
        expert=MlpSpec("experts", config.moe_intermediate_size, activation=GEGLU),
        routing=Routing(normalises=True),
        router_name="router.proj",
        scales_name="router.per_expert_scale",
        input_norm=NormSpec("pre_feedforward_layernorm_2", config.rms_norm_eps),
        output_norm=NormSpec("post_feedforward_layernorm_2", config.rms_norm_eps),
        mlp_output_norm=NormSpec("post_feedforward_layernorm_1", config.rms_norm_eps),
    )


def _per_layer_embedding(config: Any) -> PerLayerEmbeddingSpec | None:
    if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise unsupported("a vocab_size_per_layer_input below the vocab_size")
    return PerLayerEmbeddingSpec(
        size=size,
        vocab_size=config.vocab_size_per_layer_input,
        activation=Activation("gelu_tanh", is_gated=False),
        projection_norm=NormSpec("model.per_layer_projection_norm", config.rms_norm_eps),
        output_norm=NormSpec("post_per_layer_input_norm", config.rms_norm_eps),
    )


def _describe(config: Any) -> Body:
    mixers, mlp = list(_mixers(config)), MlpSpec("mlp", config.intermediate_size, activation=GEGLU)
    wide = replace(mlp, inner_size=2 * mlp.inner_size) if config.use_double_wide_mlp else mlp
    mlps = [mlp if mixer.cache_layer is None else wide for mixer in mixers]
    body = gemma_body(
        config,
        mixers,
        mlps,
        is_centered=False,
        parallel_moe=_moe(config),
        scalar_name="layer_scalar",
    )
    other_names = ((".experts.", ".moe.experts."),)  # Some quantised checkpoints have this one.
    return body._replace(per_layer_embedding=_per_layer_embedding(config), other_names=other_names)


GEMMA4 = Architecture(
    _Keys,
    _describe,
    layer_types=(FULL, SLIDING),
    # With "vision", only the tokens of an image attend to later ones.
    assumed={**GEMMA3.assumed, "use_bidirectional_attention": (None, "vision")},
    per_layer_keys=("head_dim", "num_key_value_heads"),
)
