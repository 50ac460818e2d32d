from typing import Any

from engine.models.architectures.common import Fields, grouped_experts, rotary_share, transformer
from engine.models.spec import ArchitectureFlags


def glm4_moe(config: Any) -> Fields:
    traits = ArchitectureFlags(
        config.attention_bias, qk_norm=config.use_qk_norm, rotary_share=rotary_share(config)
    )
    return transformer(config, grouped_experts(config)) | {"traits": traits}
