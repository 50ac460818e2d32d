"""The names that declare a backend. They import no torch. `kvbaton.kernels` has the rest."""

from engine.backends.info import GPU_STEP_COSTS, BackendInfo, StepCosts
from engine.errors import ConfigError

__all__ = ["GPU_STEP_COSTS", "BackendInfo", "ConfigError", "StepCosts"]
