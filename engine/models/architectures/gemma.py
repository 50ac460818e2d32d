"""Gemma 2 and 3: windows on most layers, GELU, and a norm on each side of every sublayer."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

from msgspec.structs import replace

from engine.models.architectures.common import (
    FULL,
    SLIDING,
    Architecture,
    Body,
    Keys,
    Positive,
    Size,
    attention,
    qk_norms,
    rope_spec,
    transformer,
    windowed,
    windows,
)
from engine.models.spec import Activation, AttentionSpec, MlpSpec, NormSpec

GEGLU = Activation("gelu_tanh")


class GemmaKeys(Keys, frozen=True):
    query_pre_attn_scalar: Positive = 1.0
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 1
    rope_local_base_freq: Positive = 1.0


def gemma_attention(config: Any, **options: Any) -> AttentionSpec:
    has_bias = config.attention_bias
    return attention(config, qkv_bias=has_bias, output_bias=has_bias, **options)


def gemma_body(
    config: Any,
    mixers: Iterable[AttentionSpec],
    mlps: Iterable[MlpSpec],
    is_centered: bool,
    **options: Any,
) -> Body:
    names = {
        "mixer_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
    norms = {key: NormSpec(name, config.rms_norm_eps, is_centered) for key, name in names.items()}
    return transformer(config, mixers, mlps, is_centered, **norms, **options)._replace(
        embedding_scale=config.hidden_size**0.5, logit_soft_cap=config.final_logit_softcapping
    )


def _body(config: Any, mixers: Iterable[AttentionSpec]) -> Body:
    scaled = (replace(mixer, scale=config.query_pre_attn_scalar**-0.5) for mixer in mixers)
    mlp = MlpSpec("mlp", config.intermediate_size, activation=GEGLU)
    return gemma_body(config, scaled, repeat(mlp), is_centered=True)


def _gemma2(config: Any) -> Body:
    mixer = gemma_attention(config, soft_cap=config.attn_logit_softcapping)
    return _body(config, windowed(config, mixer))


def _gemma3(config: Any) -> Body:
    norms, mixers = qk_norms(config, is_centered=True), []
    for kind, window in zip(config.layer_types, windows(config), strict=True):
        rope = rope_spec(config, config.head_dim, layer_type=kind)
        mixers.append(gemma_attention(config, rope=rope, window=window, qk_norms=norms))
    return _body(config, mixers)


_ASSUMED = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (None, False),
}
GEMMA2 = Architecture(GemmaKeys, _gemma2, layer_types=(FULL, SLIDING), assumed=_ASSUMED)
# Gemma 3's config still has the cap on attention, but no implementation applies it.
GEMMA3 = GEMMA2._replace(describe=_gemma3, assumed=_ASSUMED | {"attn_logit_softcapping": (None,)})
