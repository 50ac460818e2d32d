"""Qwen2, Qwen3 and Qwen3's mixtures of experts, which are also the text models of Qwen-VL."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    SLIDING,
    Architecture,
    Body,
    Count,
    Keys,
    Size,
    attention,
    dense_mlp,
    qk_norms,
    transformer,
    windowed,
)
from engine.models.spec import AttentionSpec, MlpSpec, MoeSpec, Routing


class MoeKeys(Keys, frozen=True):
    num_experts: Count = 1
    num_local_experts: Count = 1
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size = 1
    shared_expert_intermediate_size: Count = 0
    decoder_sparse_step: Size = 1


def moe_mlps(config: Any, shared_size: int = 0) -> Iterator[MlpSpec | MoeSpec]:
    """Yields each layer's MLP. Qwen3.5 has dropped the keys that have a default here."""
    dense, step = getattr(config, "mlp_only_layers", ()), getattr(config, "decoder_sparse_step", 1)
    moe = MoeSpec(
        name="mlp",
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        expert=MlpSpec("experts", config.moe_intermediate_size),
        routing=Routing(getattr(config, "norm_topk_prob", True)),
        shared=MlpSpec("shared_expert", shared_size) if shared_size else None,
        shared_gate="shared_expert_gate" if shared_size else None,
    )
    for layer in range(config.num_hidden_layers):
        is_sparse = config.num_experts and (layer + 1) % step == 0 and layer not in dense
        yield moe if is_sparse else dense_mlp(config)


def _qwen2(config: Any) -> Body:
    mixers = windowed(config, attention(config, qkv_bias=True))
    return transformer(config, mixers, repeat(dense_mlp(config)))


def _qwen3_attention(config: Any) -> AttentionSpec:
    has_bias = config.attention_bias
    return attention(config, qkv_bias=has_bias, output_bias=has_bias, qk_norms=qk_norms(config))


def _qwen3(config: Any) -> Body:
    return transformer(
        config, windowed(config, _qwen3_attention(config)), repeat(dense_mlp(config))
    )


def _qwen3_moe(config: Any) -> Body:
    mixers = windowed(config, _qwen3_attention(config), by_layer=False)
    return transformer(config, mixers, moe_mlps(config))


def _qwen3_vl_moe(config: Any) -> Body:
    """It is published with transposed experts, but transformers saves them the usual way."""
    return _qwen3_moe(config)._replace(has_transposed_experts=None)


QWEN2 = Architecture(Keys, _qwen2, layer_types=(FULL, SLIDING))
QWEN3 = Architecture(Keys, _qwen3, layer_types=(FULL, SLIDING))
QWEN3_MOE = Architecture(MoeKeys, _qwen3_moe, layer_types=(FULL, SLIDING))
QWEN3_VL_MOE = QWEN3_MOE._replace(describe=_qwen3_vl_moe)
