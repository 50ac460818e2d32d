from typing import Any

from engine.models.architectures.common import Fields, transformer
from engine.models.spec import ArchitectureFlags, ExpertSpec, Routing


def qwen2(config: Any) -> Fields:
    return transformer(config) | {"traits": ArchitectureFlags(qkv_bias=True)}


def qwen3(config: Any, experts: ExpertSpec | None = None) -> Fields:
    traits = ArchitectureFlags(config.attention_bias, config.attention_bias, qk_norm=True)
    return transformer(config, experts) | {"traits": traits}


def qwen3_moe(config: Any) -> Fields:
    return qwen3(config, qwen_experts(config))


def qwen_experts(config: Any) -> ExpertSpec:
    """Qwen3.5 has dropped the keys that have a default here."""
    dense, step = getattr(config, "mlp_only_layers", ()), getattr(config, "decoder_sparse_step", 1)
    sparse = range(step - 1, config.num_hidden_layers if config.num_experts else 0, step)
    shared_size = getattr(config, "shared_expert_intermediate_size", 0)
    return ExpertSpec(
        layers=tuple(layer for layer in sparse if layer not in dense),
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        inner_size=config.moe_intermediate_size,
        routing=Routing(getattr(config, "norm_topk_prob", True)),
        shared_size=shared_size if config.model_type != "qwen3_moe" else 0,
        shared_name="shared_expert",
        shared_has_gate=True,
    )
