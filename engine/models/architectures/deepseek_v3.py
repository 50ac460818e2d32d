"""DeepSeek-V3, with its latent attention and grouped experts, and the models that build on it.

Kimi-K2 and GLM-4.7-Flash have the same layers. DeepSeek-V3.2 and GLM-5 add sparse attention.
"""

import math
from collections.abc import Iterator
from itertools import repeat
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from engine.errors import ConfigError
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
from engine.models.spec.mla import IndexerSpec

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


class _ListedMlpKeys(_Keys, frozen=True):
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None


class _SparseKeys(_ListedMlpKeys, frozen=True):
    q_lora_rank: Size = 1  # The indexer's queries are projected from the compressed ones.
    index_topk: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1
    index_n_heads: Size = 1
    index_head_dim: Size = 1
    indexer_rope_interleave: bool = False


class _SharedChoiceKeys(_SparseKeys, frozen=True):
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 1


def grouped_moe_mlps(config: Any) -> Iterator[MlpSpec | MoeSpec]:
    """Yields each layer's MLP. GLM-4.5 has the same experts."""
    moe = _grouped_moe(config)
    for layer in range(config.num_hidden_layers):
        yield dense_mlp(config) if layer < (config.first_k_dense_replace or 0) else moe


def _listed_mlps(config: Any) -> list[MlpSpec | MoeSpec]:
    dense, moe = dense_mlp(config), _grouped_moe(config)
    return [moe if kind == "sparse" else dense for kind in _by_layer(config, "mlp_layer_types")]


def _by_layer(config: Any, key: str) -> list[str]:
    entries: list[str] = getattr(config, key)
    if len(entries) < config.num_hidden_layers:
        raise ConfigError(f"model: {key} lists {len(entries)} of {config.num_hidden_layers} layers")
    return entries


def _grouped_moe(config: Any) -> MoeSpec:
    groups, inner = config.n_group or 1, config.moe_intermediate_size
    shared_size = inner * config.n_shared_experts
    return MoeSpec(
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


def _mla(config: Any) -> MlaSpec:
    for key, value in _ASSUMED.items():
        if getattr(config, key, value) != value:
            raise unsupported(f"{key} {getattr(config, key)!r}")
    rope = rope_spec(config, config.qk_rope_head_dim)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.scaling and rope.scaling.mscale_all_dim:
        growth = math.log(max(rope.scaling.factor, 1))
        scale *= (1 + 0.1 * rope.scaling.mscale_all_dim * growth) ** 2
    return MlaSpec(
        name="self_attn",
        heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        key_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        rope=rope,
        is_interleaved=bool(getattr(config, "rope_interleave", True)),
        scale=scale,
        has_bias=config.attention_bias,
    )


def _sparse_mla(config: Any, usually_interleaved: bool) -> MlaSpec:
    """transformers goes by the model type, and vLLM by a key. On published models they agree."""
    is_interleaved = getattr(config, "indexer_rope_interleave", usually_interleaved)
    indexer = IndexerSpec(config.index_n_heads, config.index_head_dim, is_interleaved)
    return replace(_mla(config), top_k=config.index_topk, indexer=indexer)


def _deepseek_v3(config: Any) -> Body:
    return transformer(config, repeat(_mla(config)), grouped_moe_mlps(config))


def _glm4_moe_lite(config: Any) -> Body:
    return transformer(config, repeat(_mla(config)), _listed_mlps(config))


def _deepseek_v32(config: Any) -> Body:
    mixer = _sparse_mla(config, usually_interleaved=False)
    return transformer(config, repeat(mixer), _listed_mlps(config))


def _glm_moe_dsa(config: Any) -> Body:
    full, kinds = _sparse_mla(config, usually_interleaved=True), _by_layer(config, "indexer_types")
    if kinds[0] != "full":
        raise ConfigError("model: the first of the indexer_types has no earlier choice to share")
    mixers = (full if kind == "full" else replace(full, indexer=None) for kind in kinds)
    return transformer(config, mixers, _listed_mlps(config))


# Published configs have the second name, which is transformers' older one.
_SPARSE_LAYERS = ("indexed_attention", "deepseek_sparse_attention")
_KIMI = Architecture(_Keys, _deepseek_v3, config_type="deepseek_v3")
ARCHITECTURES = MappingProxyType(
    {
        "deepseek_v3": Architecture(_Keys, _deepseek_v3),
        "deepseek_v32": Architecture(_SparseKeys, _deepseek_v32, layer_types=_SPARSE_LAYERS),
        "glm4_moe_lite": Architecture(_ListedMlpKeys, _glm4_moe_lite),
        "glm_moe_dsa": Architecture(_SharedChoiceKeys, _glm_moe_dsa, layer_types=_SPARSE_LAYERS),
        "kimi_k2": _KIMI,
        "kimi_k25": _KIMI,
    }
)
