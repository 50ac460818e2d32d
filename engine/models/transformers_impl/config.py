"""Reads a config.json for transformers' own classes, without anything that would load code."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from engine.errors import ConfigError
from engine.models.architectures.common import unsupported
from engine.models.hub import read_json
from engine.models.native_config import one_line

# These name code to load, from the checkpoint or from the hub, or change what a module returns.
_DROPPED_KEYS = re.compile(
    r"auto_map|custom_pipelines|fusion_config|_?(attn|experts)_implementation.*"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|chunk_size_feed_forward"
)
_LAYER_COUNTS = re.compile(r"n_layers?|(num|decoder)_(hidden_)?layers")
_MAX_LAYERS = 1024
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_DEFAULT_POSITIONS = 2048


def read_config(folder: Path, overrides: Mapping[str, Any]) -> str:
    """Returns the JSON that planning and every worker build the model from."""
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model: {folder} has no config.json. Give the checkpoint's own folder")
    keys = read_json(folder / "config.json")
    if isinstance(text := overrides.get("text_config"), dict):
        overrides = {key: overrides[key] for key in overrides if key != "text_config"} | text
    keys["model_type"] = model_type = str(overrides.get("model_type", keys.get("model_type")))
    if model_type not in CONFIG_MAPPING:
        if "auto_map" in keys:
            raise unsupported("the checkpoint's own code, which is never run")
        raise unsupported(f"a release that knows the model type {model_type!r}")
    if model_type == "mistral" and "layer_types" in keys:  # AutoConfig does the same.
        keys["model_type"] = "ministral"
    if overrides := {key: overrides[key] for key in overrides if key != "model_type"}:
        _override(keys, overrides)
    return json.dumps(keys)


def build_config(text: str) -> Any:
    try:
        keys = json.loads(text, object_hook=_checked_section)
        with quietly():
            config = CONFIG_MAPPING[keys["model_type"]].from_dict(keys)
    except ImportError as error:
        raise unsupported(f"a package that is not installed ({one_line(error)})") from error
    except Exception as error:  # transformers' validators raise many types.
        raise ConfigError(
            f"model: config.json, with hf_overrides, is not valid: {one_line(error)}"
        ) from error
    try:
        config.get_text_config()
    except ValueError as error:
        raise unsupported("several text models in one checkpoint") from error
    return config


def model_class(config: Any) -> tuple[Any, Any]:
    """Returns the class that generates text, and the part of the config that it takes."""
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    )
    found: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not found:
        raise unsupported(f"a class that generates text, which {config.model_type!r} does not have")
    # The class that has saved the checkpoint is sure to know its tensors' names.
    kind = next((each for each in found if each.__name__ in (config.architectures or ())), found[0])
    takes_text = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if takes_text else config


def pooling_class(config: Any, head: str) -> Any:
    """Returns the class with what a PoolingSpec's `head` needs."""
    mapping: Any = {
        "pooler": modeling_auto.MODEL_MAPPING,
        "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        "answers": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    }[head]
    if head == "pooler" and config.model_type in ("t5", "mt5", "umt5"):
        mapping = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING  # This is the encoder alone.
    elif getattr(config, "is_encoder_decoder", False):
        raise unsupported("a decoder beside its encoder")
    if config.get_text_config() is not config:
        raise unsupported("inputs other than text")
    if type(config) not in mapping:
        raise unsupported(f"a class with such a head, which {config.model_type!r} does not have")
    return mapping[type(config)]


def stated_positions(text_config: Any) -> int:
    stated = (getattr(text_config, key, None) for key in _POSITION_KEYS)
    positions = int(next(filter(None, stated), _DEFAULT_POSITIONS))
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or positions
        positions = max(positions, int(original * (rope.get("factor") or 1)))
    return positions


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """We report what matters ourselves. The rest is advice on calls that the user never made."""
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _checked_section(section: dict[str, Any]) -> dict[str, Any]:
    classes = section.get("architectures") or []
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise ValueError("architectures must be a list of names")
    for key, value in section.items():
        if _LAYER_COUNTS.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ValueError(f"{key} is more than {_MAX_LAYERS}")
    return {key: value for key, value in section.items() if not _DROPPED_KEYS.fullmatch(key)}


def _override(keys: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """As with our own models, an override is for the text model."""
    text_config = build_config(json.dumps(keys)).get_text_config()
    section = keys["text_config"] if isinstance(keys.get("text_config"), dict) else keys
    aliases, rope = text_config.attribute_map, getattr(text_config, "rope_parameters", None)
    known = [*keys, *section, *text_config.to_dict(), *aliases, "quantization_config"]
    known += [*_ROPE_KEYS, *_BESIDE_SCALING] if rope else []
    if unknown := [key for key in overrides if key not in known]:
        close = "".join(f" Did you mean `{k}`?" for k in get_close_matches(unknown[0], known, 1))
        raise ConfigError(f"hf_overrides.{unknown[0]}: config.json has no such key.{close}")
    if isinstance(layers := overrides.get("num_hidden_layers"), int):
        for key in ("layer_types", "mlp_layer_types"):
            if len(kinds := section.pop(key, None) or ()) >= layers:  # Or else they are derived.
                section[key] = kinds[:layers]
    for key, value in overrides.items():
        section.pop(key, None)
        section[aliases.get(key, key)] = value
        if key in keys:
            keys[key] = value
    if rope and "rope_theta" in rope and overrides.keys() & {*_ROPE_KEYS, *_BESIDE_SCALING}:
        # A new scaling keeps the model's theta, and a new theta keeps its scaling.
        scaling = next((overrides[key] or {} for key in _ROPE_KEYS if key in overrides), rope)
        if not isinstance(scaling, dict):
            raise ConfigError("hf_overrides: the rope parameters must be a mapping")
        kept, given = ({k: at[k] for k in _BESIDE_SCALING if k in at} for at in (rope, overrides))
        section.pop("rope_scaling", None)
        section["rope_parameters"] = kept | scaling | given
