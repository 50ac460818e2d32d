"""GLM-4.5: DeepSeek's experts, and attention that rotates only a part of each head."""

from itertools import repeat
from typing import Any

from engine.models.architectures.common import Architecture, Body, attention, qk_norms, transformer
from engine.models.architectures.deepseek_v3 import GroupedMoeKeys, grouped_moe_mlps


def _describe(config: Any) -> Body:
    mixer = attention(
        config,
        allows_partial_rope=True,
        qkv_bias=config.attention_bias,
        qk_norms=qk_norms(config) if config.use_qk_norm else None,
    )
    return transformer(config, repeat(mixer), grouped_moe_mlps(config))


GLM4_MOE = Architecture(GroupedMoeKeys, _describe)
