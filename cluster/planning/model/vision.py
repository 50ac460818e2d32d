"""Decides whether a model takes images, and which roles' workers hold its vision tower."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cluster.config.schema import ClusterConfig
from cluster.planning.model.processor_trial import require_usable_options
from engine.backends.attention_info import ATTENTION_FEATURES
from engine.backends.info import Feature
from engine.backends.registry import attention_info, backend_info
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.models.tokenizer import TokenizerSpec
from engine.protocol.messages import Role
from engine.vision.describe import TextOnlyError, has_vision_tower, with_vision

_DEFAULT_MAX_IMAGES = 999  # It is vLLM's, and leaves the limit to the context's length.


class VisionPlan(NamedTuple):
    model: ModelSpec
    text_only_reason: str = ""  # It calls the model "it".
    warnings: tuple[str, ...] = ()


def plan_vision(
    config: ClusterConfig, model: ModelSpec, folder: Path, tokenizer: TokenizerSpec
) -> VisionPlan:
    """A model whose images cannot be served is served as text, unless the file asks for images."""
    if not has_vision_tower(folder):
        return _without_tower(config, model, "it has no vision tower")
    if model.pooling:
        return _without_tower(config, model, "a pooling model takes only text")
    if key := _text_only_key(config):
        unused = f"mm_processor_kwargs: it has no effect with {key}"
        warnings = (unused,) if config.mm_processor_kwargs else ()
        return VisionPlan(model, f"its cluster file says {key}", warnings)
    try:
        seeing = with_vision(
            model, folder, tokenizer, config.mm_processor_kwargs, config.hf_overrides
        )
        _require_features(config, seeing.features - model.features)
    except TextOnlyError as error:
        plan = _without_tower(config, model, str(error))
        return plan._replace(warnings=(text_only_warning(str(error)),))
    if config.mm_processor_kwargs and seeing.vision and tokenizer.definition:
        require_usable_options(seeing.vision)
    return VisionPlan(seeing)


def asks_for_images(config: ClusterConfig) -> bool:
    """`limit_mm_per_prompt` does not, since a file of version 1 may have it for any model."""
    return bool(config.mm_processor_kwargs) and not _text_only_key(config)


def text_only_warning(reason: str) -> str:
    return f"model: it takes no images, because {reason}"


def max_images(config: ClusterConfig, model: ModelSpec) -> int:
    return (config.limit_mm_per_prompt.image or _DEFAULT_MAX_IMAGES) if model.vision else 0


def encodes_images(config: ClusterConfig, model: ModelSpec, role: Role) -> bool:
    """The file decides, and not the workers that run, so a role's workers are always alike."""
    return bool(model.vision) and (role == "prefill" or not config.prefill.replicas)


def scaling_warnings(
    config: ClusterConfig, model: ModelSpec, replicas: Mapping[Role, int]
) -> list[str]:
    """Warns of numbers of workers among which none holds the vision tower."""
    if not model.vision or any(replicas[r] and encodes_images(config, model, r) for r in replicas):
        return []
    return [
        "prefill.replicas: only prefill workers hold the vision tower, so requests with images now"
        " get 503. For decode workers to load it, run `cluster apply` with `prefill.replicas: 0`"
    ]


def _text_only_key(config: ClusterConfig) -> str | None:
    if config.language_model_only:
        return "`language_model_only: true`"
    return "`limit_mm_per_prompt: {image: 0}`" if config.limit_mm_per_prompt.image == 0 else None


def _without_tower(config: ClusterConfig, model: ModelSpec, reason: str) -> VisionPlan:
    problem = f"this model takes no images, because {reason}"
    if asks_for_images(config):
        raise ConfigError(f"mm_processor_kwargs: {problem}. Remove the key")
    unused = f"limit_mm_per_prompt: it has no effect: {problem}"
    return VisionPlan(model, reason, (unused,) if config.limit_mm_per_prompt.image else ())


def _require_features(config: ClusterConfig, needed: frozenset[Feature]) -> None:
    """Whichever backend `auto` chooses has every feature."""
    if (name := config.backend) and (lacking := needed - backend_info(name).features):
        raise TextOnlyError(f"the backend {name} lacks {' and '.join(sorted(lacking))}")
    needed &= ATTENTION_FEATURES
    if (name := config.attention_backend) and (lacking := needed - attention_info(name).features):
        raise TextOnlyError(f"the attention backend {name} lacks {' and '.join(sorted(lacking))}")
