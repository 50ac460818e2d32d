"""The names that declare a backend. They import no torch. `kvbaton.kernels` has the rest."""

from engine.backends.attention_info import ATTENTION_FEATURES, AttentionInfo
from engine.backends.info import GPU_STEP_COSTS, BackendInfo, StepCosts
from engine.errors import ConfigError

__all__ = [
    "ATTENTION_FEATURES",
    "GPU_STEP_COSTS",
    "AttentionInfo",
    "BackendInfo",
    "ConfigError",
    "StepCosts",
]
