"""Reads the config.json of an architecture that we implement, with the file's overrides.

transformers takes seconds to import, so each function imports it only when it is called.
"""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from engine.errors import ConfigError
from engine.models.architectures import deepseek_v3, glm4_moe, llama, mamba2, qwen, qwen3_next
from engine.models.architectures.common import Architecture, Keys, unsupported
from engine.models.hub import read_json

# The architectures, by their `model_type`. Of a multimodal one, the text model is served.
ARCHITECTURES: Mapping[str, Architecture] = MappingProxyType(
    {
        "llama": llama.LLAMA,
        "qwen2": qwen.QWEN2,
        "qwen3": qwen.QWEN3,
        "qwen3_moe": qwen.QWEN3_MOE,
        "qwen3_next": qwen3_next.QWEN3_NEXT,
        "qwen3_5": qwen3_next.QWEN3_5,
        "qwen3_5_moe": qwen3_next.QWEN3_5_MOE,
        "glm4_moe": glm4_moe.GLM4_MOE,
        **deepseek_v3.ARCHITECTURES,
        "mamba2": mamba2.MAMBA2,
    }
)
# An override may name these keys even if config.json lacks them.
_ALSO_READ = ("eos_token_id", "quantization_config", "use_sliding_window")
_BESIDE_SCALING = frozenset({"rope_theta", "partial_rotary_factor"})
# A multimodal config states these keys for its text model too.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "architectures")


def load_config(
    folder: Path, overrides: Mapping[str, Any]
) -> tuple[Architecture, dict[str, Any], Any]:
    """Returns the architecture, the text model's keys as written, and transformers' config."""
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model: {folder} has no config.json. Give the checkpoint's own folder")
    stored = read_json(folder / "config.json")
    if isinstance(text := overrides.get("text_config"), dict):  # Only the text model is loaded.
        overrides = {key: overrides[key] for key in overrides if key != "text_config"} | text
    if named := stored.get("transformers_weights"):
        raise unsupported(f"a file of weights that config.json names ({named})")
    model_type = str(overrides.get("model_type", stored.get("model_type")))
    if not (architecture := ARCHITECTURES.get(model_type.removesuffix("_text"))):
        raise ConfigError(
            f"model: the model type {model_type!r} is not supported."
            f" Use one of: {', '.join(ARCHITECTURES)}"
        )
    from transformers import CONFIG_MAPPING, AutoConfig

    try:
        is_multimodal = "text_config" in CONFIG_MAPPING[model_type].sub_configs
        if is_multimodal:
            inherited = {key: stored[key] for key in _INHERITED if stored.get(key) is not None}
            stored = stored["text_config"] | inherited
        keys = _with_overrides(stored, overrides, architecture)
        msgspec.convert(keys, architecture.keys)
        keys.pop("model_type", None)
        given = {"text_config": dict(keys)} if is_multimodal else keys
        config = AutoConfig.for_model(model_type, **given)
    except ConfigError:
        raise
    except Exception as error:  # transformers' validators raise many types.
        raise ConfigError(
            f"model: config.json, with hf_overrides, is not valid: {one_line(error)}"
        ) from error
    return architecture, keys, config.get_text_config() if is_multimodal else config


def _with_overrides(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], architecture: Architecture
) -> dict[str, Any]:
    keys = _with_flat_rope(stored)
    # A dense model takes only the common keys, and any other takes those of every architecture.
    checked = [Keys] if architecture.keys is Keys else [a.keys for a in ARCHITECTURES.values()]
    known = [*keys, *(key for each in checked for key in each.__struct_fields__), *_ALSO_READ]
    if unknown := [key for key in overrides if key not in known]:
        close = "".join(f" Did you mean `{k}`?" for k in get_close_matches(unknown[0], known, 1))
        raise ConfigError(f"hf_overrides.{unknown[0]}: config.json has no such key.{close}")
    if "num_hidden_layers" in overrides:
        keys.pop("layer_types", None)  # transformers derives it anew.
    return keys | _with_flat_rope(overrides)


def _with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Spells rope the older way, so that an override of the scaling keeps the model's theta."""
    flat = dict(config)
    newer, older = flat.get("rope_parameters"), flat.get("rope_scaling")
    # Where a config has both spellings, transformers reads the older one alone.
    if isinstance(rope := older or newer, dict):
        flat.pop("rope_parameters", None)
        flat["rope_scaling"] = {name: rope[name] for name in rope if name not in _BESIDE_SCALING}
        flat |= {name: rope[name] for name in _BESIDE_SCALING if name in rope}
        if isinstance(newer, dict) and (lost := newer.keys() & _BESIDE_SCALING - flat.keys()):
            raise ConfigError(
                f"model: config.json has rope_scaling, which hides the {min(lost)} in its"
                " rope_parameters. Move the scaling's keys into rope_parameters"
            )
    return flat


def refuse_unsupported(config: Any) -> None:
    classes = config.architectures or ["ForCausalLM"]
    kinds = set(getattr(config, "layer_types", None) or ())
    if not any(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in classes):
        raise unsupported(f"{classes[0]}, which does not generate text,")
    if not getattr(config, "is_causal", True):
        raise unsupported("attention to later tokens (is_causal: false)")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(f"hidden_act {config.hidden_act!r}")
    if "sliding_attention" in kinds:
        raise unsupported("sliding-window attention (use_sliding_window)")
    if other := sorted(kinds - {"full_attention", "linear_attention"}):
        raise unsupported(f"a layer of type {other[0]!r}")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
