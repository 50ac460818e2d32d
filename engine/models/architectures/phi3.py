"""Phi-3 and Phi-4: Llama with fused projections, and with longrope for long contexts."""

from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    SILU,
    SLIDING,
    Architecture,
    Body,
    Keys,
    attention,
    transformer,
    windowed,
)
from engine.models.spec import MlpSpec


def _describe(config: Any) -> Body:
    mixer = attention(config, allows_partial_rope=True, is_fused=True)
    mlp = MlpSpec("mlp", config.intermediate_size, input_names=("gate_up_proj",))
    return transformer(config, windowed(config, mixer, by_layer=False), repeat(mlp))


# Published configs have these keys, which transformers does not read.
_ASSUMED = {**SILU, **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,))}
PHI3 = Architecture(Keys, _describe, layer_types=(FULL, SLIDING), assumed=_ASSUMED)
