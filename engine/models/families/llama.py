from typing import Any

from engine.models.families.common import Fields, transformer
from engine.models.spec import Traits


def llama(config: Any) -> Fields:
    traits = Traits(config.attention_bias, config.attention_bias, mlp_bias=config.mlp_bias)
    return transformer(config) | {"traits": traits}
