"""MiniMax-M2: Mixtral's experts with a routing bias, and norms that span all heads."""

from itertools import repeat
from typing import Any

from msgspec.structs import replace

from engine.models.architectures.common import (
    SILU,
    Architecture,
    Body,
    Size,
    attention,
    qk_norms,
    transformer,
)
from engine.models.architectures.mistral import MIXTRAL_NAMES, MixtralKeys, mixtral_moe


class _Keys(MixtralKeys, frozen=True):
    rotary_dim: Size | None = None


def _describe(config: Any) -> Body:
    if rotary_size := getattr(config, "rotary_dim", None):  # An older transformers ignores it.
        config.rope_parameters.setdefault("partial_rotary_factor", rotary_size / config.head_dim)
    mixer = attention(
        config, allows_partial_rope=True, qk_norms=qk_norms(config), norms_all_heads=True
    )
    moe = replace(
        mixtral_moe(config), has_routing_bias=True, routing_bias_name="e_score_correction_bias"
    )
    return transformer(config, repeat(mixer), repeat(moe))._replace(other_names=MIXTRAL_NAMES)


# The model's own code reads these keys, and transformers takes these values for granted.
_ASSUMED = {
    **SILU,
    "scoring_func": ("sigmoid",),
    "use_routing_bias": (True,),
    "use_qk_norm": (True,),
    "qk_norm_type": ("per_layer",),
    "shared_intermediate_size": (0, None),
    "sliding_window": (None,),
}
MINIMAX_M2 = Architecture(_Keys, _describe, assumed=_ASSUMED, default_dtype="bfloat16")
