"""Works out from a checkpoint's small files how its model reads images. It loads no weights."""

import hashlib
import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import ConfigError
from engine.models.hub import read_json
from engine.models.inventory import is_of_tower, stored_names
from engine.models.native_config import wrapper_overrides
from engine.models.spec import ModelSpec, item_bytes
from engine.models.spec.vision import ImageProcessorSpec, MropeSpec, VisionSpec
from engine.models.tokenizer import TokenizerSpec
from engine.vision.families import FAMILIES, Family

_QUANTIZED_SUFFIXES = ("weight_scale", "weight_scale_inv", "weight_packed", "qweight")
_NOT_OPTIONS = ("processor_class", "auto_map", "chat_template", "video_processor")


class TextOnlyError(Exception):
    """The model can be served without images. The message says why, and calls the model "it"."""


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def has_vision_tower(folder: Path) -> bool:
    return "vision_config" in read_json(folder / "config.json")


def with_vision(
    spec: ModelSpec,
    folder: Path,
    tokenizer: TokenizerSpec,
    processor_kwargs: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> ModelSpec:
    """Raises a TextOnlyError if the model's images cannot be served.

    An empty `tokenizer` gives a spec that serves only to plan memory.
    """
    keys = read_json(folder / "config.json")
    family = _family(spec, keys)
    keys |= wrapper_overrides(keys, overrides or {})
    if tokenizer.definition and (unnamed := {*family.named_tokens} - {*tokenizer.special_tokens}):
        raise TextOnlyError(f"its tokenizer_config.json names no {min(unnamed)}")
    _require_plain_tower(spec)
    from engine.models.transformers_impl.config import build_config  # It takes seconds to import.

    dropped = ("quantization_config", "compression_config")
    text = json.dumps({key: value for key, value in keys.items() if key not in dropped})
    try:
        config = build_config(text)
    except ConfigError as error:
        raise TextOnlyError(f"transformers cannot read its tower's config ({error})") from error
    if family.tower_type not in (None, kind := config.vision_config.model_type):
        raise TextOnlyError(f"a vision tower of the type {kind!r} is not supported")
    placeholder_id = getattr(config, family.placeholder_key)
    placeholder, feature_token = _token_texts(tokenizer, placeholder_id, config.image_token_id)
    deepstack_layers = len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    weights, activations = _tower_sizes(config, spec.hidden_size, deepstack_layers)
    tokens = tokenizer.special_tokens | {"image_token": feature_token}
    vision = VisionSpec(
        config=text,
        processor=_processor(folder, family, tokens, processor_kwargs or {}),
        placeholder=placeholder,
        feature_token=feature_token,
        feature_token_id=config.image_token_id,
        weight_bytes=weights * item_bytes(spec.dtype),
        activation_token_bytes=activations * item_bytes(spec.dtype),
        mrope=_mrope(spec, family, config),
        deepstack_layers=min(deepstack_layers, spec.num_layers),
        bidirectional_tokens=config.mm_tokens_per_image if family.is_bidirectional else 0,
    )
    # The processor's options decide what an image's KV cache holds.
    identity = hashlib.sha256(spec.identity.encode() + msgspec.json.encode(vision)).hexdigest()[:16]
    return msgspec.structs.replace(spec, vision=vision, identity=identity)


def _family(spec: ModelSpec, keys: dict[str, Any]) -> Family:
    if "vision_config" not in keys:
        raise TextOnlyError("it has no vision tower")
    if not (family := FAMILIES.get(model_type := str(keys.get("model_type")))):
        raise TextOnlyError(f"images are not supported for the model type {model_type!r}")
    if spec.transformers:
        raise TextOnlyError("it runs on transformers, where only its text model is loaded")
    if family.needs_torchvision and not find_spec("torchvision"):
        raise TextOnlyError(
            "transformers' processor for its images needs torchvision."
            ' Run `pip install ".[torchvision]"` in kvbaton\'s folder'
        )
    return family


def _require_plain_tower(spec: ModelSpec) -> None:
    names = stored_names(spec)
    own = [name for name in names if is_of_tower(name)]
    if names and not own:
        raise TextOnlyError("its checkpoint lacks the weights of the vision tower")
    if any(name.endswith(_QUANTIZED_SUFFIXES) for name in own):
        raise TextOnlyError("a quantised vision tower is not supported")


def _token_texts(tokenizer: TokenizerSpec, *token_ids: int) -> list[str]:
    if not tokenizer.definition:
        return [""] * len(token_ids)
    added = msgspec.json.decode(tokenizer.definition, type=_Tokenizer).added_tokens
    texts = {token.id: token.content for token in added}
    if lacking := [token_id for token_id in token_ids if not texts.get(token_id)]:
        raise TextOnlyError(
            f"its tokenizer lacks the special token {lacking[0]}, which marks images"
        )
    return [texts[token_id] for token_id in token_ids]


def _processor(
    folder: Path, family: Family, tokens: dict[str, str], kwargs: Mapping[str, Any]
) -> ImageProcessorSpec:
    """transformers used to save the image processor's options in a file of their own."""
    options, older = (
        read_json(path) if path.is_file() else {}
        for path in (folder / "processor_config.json", folder / "preprocessor_config.json")
    )
    if not (image_options := options.pop("image_processor", None) or older):
        raise TextOnlyError("its checkpoint lacks a preprocessor_config.json")
    return ImageProcessorSpec(
        family.processor_class,
        family.image_processor_class,
        json.dumps({key: value for key, value in options.items() if key not in _NOT_OPTIONS}),
        json.dumps(image_options | _checked(kwargs, image_options, family)),
        tokens,
    )


def _checked(kwargs: Mapping[str, Any], stored: dict[str, Any], family: Family) -> dict[str, Any]:
    if not kwargs:
        return {}
    known = stored  # Planning runs without torch, and so without a class that needs torchvision.
    if not family.needs_torchvision:
        import transformers

        known = getattr(transformers, family.image_processor_class).valid_kwargs.__annotations__
    if unknown := [key for key in kwargs if key not in known and key not in stored]:
        raise ConfigError(
            f"mm_processor_kwargs.{unknown[0]}: this model's image processor has no such option."
            f" It has: {', '.join(sorted(known))}"
        )
    # Qwen's processors prefer these older keys, which would hide a new `size`.
    hidden = stored.keys() & {"min_pixels", "max_pixels"} if "size" in kwargs else ()
    return dict.fromkeys(hidden) | dict(kwargs)


def _mrope(spec: ModelSpec, family: Family, config: Any) -> MropeSpec | None:
    if not (family.mrope and spec.ropes):  # A hybrid that is cut short may have no attention.
        return None
    (rope,) = spec.ropes
    pairs, parameters = rope.size // 2, config.text_config.rope_parameters
    sections = parameters.get("mrope_section") or family.mrope.default_sections
    if family.mrope.layout == "interleaved":
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = [index % 3 for index, size in enumerate(sections) for _ in range(size)]
    if len(axes) != pairs:
        raise TextOnlyError(f"its mrope_section does not add up to its {pairs} rotary pairs")
    return MropeSpec(tuple(axes), config.vision_config.spatial_merge_size)


def _tower_sizes(config: Any, text_size: int, deepstack_layers: int) -> tuple[int, int]:
    """Estimates the count of the tower's weights, and that of its activations for one token."""
    tower = config.vision_config
    size = getattr(tower, "embed_dim", None) or tower.hidden_size
    inner = getattr(tower, "intermediate_size", None) or size * tower.mlp_ratio
    is_gated = getattr(tower, "hidden_act", "") == "silu"
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    if tokens := getattr(config, "mm_tokens_per_image", None):
        patches, merged = (tower.image_size // tower.patch_size) ** 2 // tokens, size  # It pools.
    else:
        keys = ("spatial_merge_size", "scale_factor", "downsample_factor")
        sides = (getattr(each, key, None) for each in (tower, config) for key in keys)
        patches = next(filter(None, sides), 1) ** 2
        merged = patches * size
    projector = merged * (min(merged, 4 * size) + text_size)
    layer = 4 * size * size + (3 if is_gated else 2) * size * inner
    weights = layers * layer + (1 + deepstack_layers) * projector
    return weights, patches * (12 * size + 3 * inner) + (1 + deepstack_layers) * text_size
