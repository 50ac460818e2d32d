"""Refuses an `attention_backend` that cannot serve the cluster file, its backend or its model."""

from cluster.config.schema import ClusterConfig
from engine.backends.attention_info import ATTENTION_FEATURES
from engine.backends.registry import attention_info, backend_info
from engine.errors import ConfigError
from engine.models.spec import ModelSpec

_FIX = "`attention_backend: auto`"


def require_attention_for_file(config: ClusterConfig) -> None:
    """These checks need no node, so they also hold for a cluster whose hosts are not known yet."""
    if not (name := config.attention_backend):
        return
    attention_info(name)
    if config.backend:
        _require_fitting_backend(config, name, config.backend)


def require_attention_on_node(config: ClusterConfig, backend: str) -> None:
    """Runs on the node, once its backend is known."""
    if not (name := config.attention_backend):
        return
    _require_fitting_backend(config, name, backend)
    if reason := attention_info(name).missing_reason():
        raise ConfigError(
            f"attention_backend: {name} cannot run, because {reason}. Or write {_FIX}"
        )


def require_attention_for_model(config: ClusterConfig, model: ModelSpec) -> None:
    if not (name := config.attention_backend):
        return
    lacking = (model.features & ATTENTION_FEATURES) - attention_info(name).features
    if of_model := sorted(lacking - {"fp8_cache"}):
        raise ConfigError(
            f"attention_backend: {name} cannot run {model.architecture}, which needs"
            f" {' and '.join(of_model)}. Write {_FIX}"
        )
    if lacking:
        raise ConfigError(
            f"kv_cache_dtype: the attention backend {name} has no FP8 cache. Remove the key, or"
            f" write {_FIX}"
        )


def _require_fitting_backend(config: ClusterConfig, name: str, backend: str) -> None:
    info, device = attention_info(name), backend_info(backend).device
    if device not in info.devices:
        raise ConfigError(
            f"attention_backend: {name} runs only on {' and '.join(sorted(info.devices))}, and the"
            f" backend {backend} runs on {device}. Choose another `backend`, or write {_FIX}"
        )
    if device == "cuda" and not info.can_capture and config.decode.cudagraph_mode != "NONE":
        raise ConfigError(
            f"attention_backend: a CUDA graph cannot hold {name}. Write `cudagraph_mode: NONE`"
            f" under `decode:`, or {_FIX}"
        )
