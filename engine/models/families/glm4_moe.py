from typing import Any

from engine.models.families.common import Fields, grouped_experts, rotary_share, transformer
from engine.models.spec import Traits


def glm4_moe(config: Any) -> Fields:
    traits = Traits(
        config.attention_bias, qk_norm=config.use_qk_norm, rotary_share=rotary_share(config)
    )
    return transformer(config, grouped_experts(config)) | {"traits": traits}
