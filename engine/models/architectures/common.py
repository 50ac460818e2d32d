"""What most families' configs share."""

from typing import Any

from engine.errors import ConfigError
from engine.models.spec import ExpertSpec, Routing

# Those of a ModelSpec that depend on the family.
Fields = dict[str, Any]


def unsupported(problem: str) -> ConfigError:
    return ConfigError(f"model: {problem} is not supported. Use another model")


def transformer(config: Any, experts: ExpertSpec | None = None) -> Fields:
    heads, sparse = config.num_attention_heads, len(experts.layers) if experts else 0
    return {
        "intermediate_size": config.intermediate_size if sparse < config.num_hidden_layers else 0,
        "heads": heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "norm_epsilon": config.rms_norm_eps,
        "max_positions": config.max_position_embeddings,
        "experts": experts if sparse else None,
    }


def rotary_share(config: Any) -> float:
    return float(config.rope_parameters.get("partial_rotary_factor", 1.0))


def grouped_experts(config: Any) -> ExpertSpec:
    """DeepSeek's, which GLM has too."""
    groups = config.n_group or 1
    routing = Routing(
        bool(config.norm_topk_prob),
        config.routed_scaling_factor,
        groups,
        config.topk_group or groups,
    )
    return ExpertSpec(
        layers=tuple(range(config.first_k_dense_replace or 0, config.num_hidden_layers)),
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        inner_size=config.moe_intermediate_size,
        routing=routing,
        has_bias=True,
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
    )
