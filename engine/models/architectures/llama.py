from typing import Any

from engine.models.architectures.common import Fields, transformer
from engine.models.spec import ArchitectureFlags


def llama(config: Any) -> Fields:
    traits = ArchitectureFlags(
        config.attention_bias, config.attention_bias, mlp_bias=config.mlp_bias
    )
    return transformer(config) | {"traits": traits}
