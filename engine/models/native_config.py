"""Reads the config.json of an architecture that we implement, with the file's overrides.

transformers takes seconds to import, so each function imports it only when it is called.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from engine.errors import ConfigError
from engine.models.architectures import (
    deepseek_v3,
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    minimax_m2,
    mistral,
    nemotron_h,
    phi3,
    qwen,
    qwen3_next,
)
from engine.models.architectures.common import (
    ROPE_TYPES,
    Architecture,
    Keys,
    UnsupportedModelError,
    rope_parameters,
    unsupported,
)
from engine.models.hub import read_json

# The architectures, by their `model_type`. Of a multimodal one, this is the text model.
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
        "iquestcoder": llama.LLAMA,
        "mistral": mistral.MISTRAL,
        "ministral": mistral.MISTRAL,
        "ministral3": mistral.MINISTRAL3,
        "mistral3": mistral.MISTRAL3,
        "mixtral": mistral.MIXTRAL,
        "gemma2": gemma.GEMMA2,
        "gemma3": gemma.GEMMA3,
        "gemma4": gemma4.GEMMA4,
        "gemma4_unified": gemma4.GEMMA4,
        "gpt_oss": gpt_oss.GPT_OSS,
        "minimax_m2": minimax_m2.MINIMAX_M2,
        "phi3": phi3.PHI3,
        "granite": granite.GRANITE,
        "granitemoe": granite.GRANITE_MOE,
        "granitemoeshared": granite.GRANITE_MOE_SHARED,
        "granitemoehybrid": granite.GRANITE_HYBRID,
        "nemotron_h": nemotron_h.NEMOTRON_H,
        "lfm2": lfm2.LFM2,
        "lfm2_moe": lfm2.LFM2_MOE,
        "lfm2_vl": lfm2.LFM2_VL,
        "idefics3": llama.AROUND_LLAMA,
        "smolvlm": llama.AROUND_LLAMA,
        "llava": llama.AROUND_LLAMA,
        "paddleocr_vl": llama.PADDLEOCR_VL,
        "qwen2_vl": qwen.QWEN2,
        "qwen2_5_vl": qwen.QWEN2,
        "qwen3_vl": qwen.QWEN3,
        "qwen3_vl_moe": qwen.QWEN3_VL_MOE,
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
    architecture = _architecture(model_type)
    from transformers import CONFIG_MAPPING, AutoConfig

    try:
        if model_type in CONFIG_MAPPING and "text_config" in CONFIG_MAPPING[model_type].sub_configs:
            outer = wrapper_overrides(stored, overrides)
            overrides = {key: overrides[key] for key in overrides if key not in outer}
            model_type, stored = _text_model(model_type, stored)
            architecture = _architecture(model_type)
        if (config_type := architecture.config_type or model_type) not in CONFIG_MAPPING:
            raise ConfigError(f"model: transformers does not know {config_type!r}. Upgrade it")
        keys = _with_overrides(stored, overrides, architecture)
        msgspec.convert(keys, architecture.keys)
        keys.pop("model_type", None)
        config = AutoConfig.for_model(config_type, **deepcopy(keys))
    except ConfigError:
        raise
    except Exception as error:  # transformers' validators raise many types.
        raise ConfigError(
            f"model: config.json, with hf_overrides, is not valid: {one_line(error)}"
        ) from error
    if overrides.get("num_hidden_layers", config.num_hidden_layers) != config.num_hidden_layers:
        raise ConfigError("hf_overrides.num_hidden_layers: this model counts its layers' types")
    if architecture.default_dtype and not (keys.get("dtype") or keys.get("torch_dtype")):
        keys["dtype"] = architecture.default_dtype
    return architecture, keys, config


def wrapper_overrides(stored: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those for a multimodal config's own keys, which the text model never reads."""
    text = stored.get("text_config")
    own = stored.keys() - {*text, "text_config"} if text else stored.keys() & {"vision_config"}
    own -= {*_INHERITED, *_ALSO_READ, *Keys.__struct_fields__}
    return {key: value for key, value in overrides.items() if key in own}


def _text_model(wrapper_type: str, stored: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the type and the keys of a multimodal config's text model."""
    from transformers import CONFIG_MAPPING

    inherited = {key: stored[key] for key in _INHERITED if stored.get(key) is not None}
    # Gemma 3 names the end of a turn only in the wrapper.
    eos = {key: stored[key] for key in stored.keys() & {"eos_token_id"}}
    # The first configs of Qwen2-VL and PaddleOCR-VL have the text model's keys at the top.
    text = stored.get("text_config") or {k: v for k, v in stored.items() if k != "vision_config"}
    keys = eos | text | inherited
    if text.get(tied := "tie_word_embeddings") and not keys[tied]:  # Some wrappers then give way.
        keys[tied] = getattr(CONFIG_MAPPING[wrapper_type].from_dict(deepcopy(stored)), tied)
    if f"{wrapper_type}_text" in CONFIG_MAPPING:
        return f"{wrapper_type}_text", keys
    # Any other wrapper takes whichever text model its config names.
    return str(keys.get("model_type", _architecture(wrapper_type).config_type)), keys


def _architecture(model_type: str) -> Architecture:
    if architecture := ARCHITECTURES.get(model_type.removesuffix("_text")):
        return architecture
    raise UnsupportedModelError(
        f"model: the model type {model_type!r} is not supported."
        f" Use one of: {', '.join(ARCHITECTURES)}",
        [f"the model type {model_type!r}"],
    )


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
    if "rope_theta" in overrides and _is_by_layer_type(keys.get("rope_parameters")):
        raise ConfigError("hf_overrides.rope_theta: this model has several. Set rope_parameters")
    if isinstance(layers := overrides.get("num_hidden_layers"), int):
        for key in ("layer_types", "mlp_layer_types", "indexer_types"):
            kinds = keys.pop(key, None) or ()
            if len(kinds) >= layers:  # Otherwise transformers derives them anew.
                keys[key] = kinds[:layers]
    return keys | _with_flat_rope(overrides)


def _is_by_layer_type(rope: Any) -> bool:
    return isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values())


def _with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Spells rope the older way, so that an override of the scaling keeps the model's theta."""
    flat = dict(config)
    newer, older = flat.get("rope_parameters"), flat.get("rope_scaling")
    if _is_by_layer_type(newer):
        return {key: value for key, value in flat.items() if key != "rope_scaling" or value}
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
    """Refuses a config once, with all that it would need."""
    classes = config.architectures or ["ForCausalLM"]
    if not any(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in classes):
        raise unsupported(f"{classes[0]}, which does not generate text,")
    if needs := list(_unmet_needs(config, _architecture(config.model_type))):
        raise unsupported(*needs)


def _unmet_needs(config: Any, architecture: Architecture) -> Iterator[str]:
    if not getattr(config, "is_causal", True):
        yield "attention to later tokens (is_causal: false)"
    kinds = set(getattr(config, "layer_types", None) or ())
    yield from (f"a layer of type {kind!r}" for kind in sorted(kinds - {*architecture.layer_types}))
    if per_layer := _per_layer_keys(config) - {*architecture.per_layer_keys}:
        yield from (f"{key} in per_layer_config" for key in sorted(per_layer))
        return  # transformers refuses to give such a key's value for the whole model.
    for key, values in architecture.assumed.items():
        if (value := getattr(config, key, values[0])) not in values:
            yield f"{key} {value!r}"
    config = deepcopy(config)
    for rope in rope_parameters(config):
        if (kind := rope.get("rope_type") or "default") not in ROPE_TYPES:
            yield f"rope scaling of type {kind!r}"
            rope.update(rope_type="default", factor=None)  # The layers can then be described.
    try:
        layers = architecture.describe(config).layers
    except UnsupportedModelError as error:
        yield from error.needs
    else:
        for sublayer in dict.fromkeys(each for layer in layers for each in layer.sublayers):
            yield from sublayer.problems()


def _per_layer_keys(config: Any) -> set[str]:
    if not getattr(config, "is_heterogeneous", False):
        return set()
    keys = set(config.per_layer_attributes)
    return keys | {"skip"} if any(layer.skip for layer in config.per_layer_config) else keys


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())
