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


def _ernie(config: Any) -> Body:
    has_bias = bool(config.use_bias)
    mixer = attention(config, qkv_bias=has_bias, output_bias=has_bias)
    return transformer(config, repeat(mixer), repeat(dense_mlp(config, has_bias)))


LLAMA = Architecture(Keys, _describe)
AROUND_LLAMA = LLAMA._replace(config_type="llama")  # A wrapper's text_config may name another type.
PADDLEOCR_VL = Architecture(Keys, _ernie)
