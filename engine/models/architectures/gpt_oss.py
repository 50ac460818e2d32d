"""gpt-oss: attention with sinks and windows, and experts with biases and a clamped activation."""

from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    SLIDING,
    Architecture,
    Body,
    Keys,
    Positive,
    Size,
    attention,
    transformer,
    windowed,
)
from engine.models.spec import Activation, MlpSpec, MoeSpec, Routing


class _Keys(Keys, frozen=True):
    num_local_experts: Size = 1
    num_experts_per_tok: Size = 1
    swiglu_alpha: Positive = 1.0
    swiglu_limit: Positive = 1.0


def _describe(config: Any) -> Body:
    has_bias = config.attention_bias
    mixer = attention(config, qkv_bias=has_bias, output_bias=has_bias, has_sinks=True)
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    expert = MlpSpec(
        name="experts",
        inner_size=config.intermediate_size,
        has_bias=True,
        activation=Activation("clamped_silu", alpha=float(alpha), limit=float(limit)),
        input_names=("gate_up_proj",),
        is_interleaved=True,
    )
    moe = MoeSpec(
        name="mlp",
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        expert=expert,
        routing=Routing(normalises=True),
        router_name="router",
        router_has_bias=True,
    )
    body = transformer(config, windowed(config, mixer), repeat(moe))
    return body._replace(has_transposed_experts=True)


GPT_OSS = Architecture(_Keys, _describe, layer_types=(FULL, SLIDING), default_dtype="bfloat16")
