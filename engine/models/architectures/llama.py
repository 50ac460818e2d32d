"""Llama, and the many models that share its layout."""

from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    Architecture,
    Body,
    Keys,
    attention,
    dense_mlp,
    transformer,
)


def _describe(config: Any) -> Body:
    mixer = attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return transformer(config, repeat(mixer), repeat(dense_mlp(config, config.mlp_bias)))


LLAMA = Architecture(Keys, _describe)
