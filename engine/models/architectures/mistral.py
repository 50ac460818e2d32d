"""Mistral, Ministral and Mixtral: Llama with a window, scaled queries or experts."""

from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    SILU,
    SLIDING,
    Architecture,
    Body,
    Keys,
    Positive,
    Size,
    attention,
    dense_mlp,
    rope_value,
    transformer,
    unsupported,
    windowed,
)
from engine.models.spec import MlpSpec, MoeSpec, QueryScaling, Routing

# transformers has these names in memory, and writes them unless it is asked for the original ones.
EXPERT_NAMES = ((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."))
MIXTRAL_NAMES = ((".block_sparse_moe.", ".mlp."), *EXPERT_NAMES)
_BETA = "llama_4_scaling_beta"


class MixtralKeys(Keys, frozen=True):
    num_local_experts: Size = 1
    num_experts_per_tok: Size = 1


def numbered_mlp(name: str, inner_size: int) -> MlpSpec:
    """Describes an MLP whose matrices have their names from Llama's first release."""
    return MlpSpec(name, inner_size, input_names=("w1", "w3"), output_name="w2")


def mixtral_moe(config: Any) -> MoeSpec:
    expert = numbered_mlp("experts", config.intermediate_size)
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    return MoeSpec("block_sparse_moe", count, chosen, expert, Routing(normalises=True))


def _mistral(config: Any) -> Body:
    """transformers takes a Mistral that has `layer_types` for a Ministral."""
    if config.rope_parameters.get(_BETA):
        raise unsupported(f"{_BETA} in a {config.model_type} model")
    return transformer(config, windowed(config, attention(config)), repeat(dense_mlp(config)))


def _ministral3(config: Any) -> Body:
    scaling, rope = None, config.rope_parameters
    if rope.get(_BETA):
        period = rope_value(rope.get("original_max_position_embeddings"), Size)
        scaling = QueryScaling(rope_value(rope[_BETA], Positive), period)
    mixers = windowed(config, attention(config, query_scaling=scaling), by_layer=False)
    return transformer(config, mixers, repeat(dense_mlp(config)))


def _mixtral(config: Any) -> Body:
    mixers = windowed(config, attention(config), by_layer=False)
    body = transformer(config, mixers, repeat(mixtral_moe(config)))
    return body._replace(other_names=MIXTRAL_NAMES)


# vLLM reads these keys, and transformers does not.
_ASSUMED = {**SILU, "llama_4_scaling": (None,), "attention_bias": (False,), "mlp_bias": (False,)}
MISTRAL = Architecture(Keys, _mistral, layer_types=(FULL, SLIDING), assumed=_ASSUMED)
MINISTRAL3 = MISTRAL._replace(describe=_ministral3)
MISTRAL3 = MISTRAL._replace(config_type="mistral")  # Its text_config may name another type.
MIXTRAL = MISTRAL._replace(keys=MixtralKeys, describe=_mixtral)
