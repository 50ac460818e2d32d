"""Turns a checkpoint's config.json into a ModelSpec, and refuses what we would compute wrongly.

transformers takes seconds to import, so each function imports it only when it is called.
"""

import hashlib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.architectures import deepseek_v3, glm4_moe, llama, mamba2, qwen, qwen3_next
from engine.models.architectures.common import Architecture, Keys, unsupported
from engine.models.hub import read_json, weight_files
from engine.models.limits import shape_problem
from engine.models.quantization import describe_quantization
from engine.models.spec import Dtype, ModelSpec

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
        "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
        "mamba2": mamba2.MAMBA2,
    }
)
# An override may name these keys even if config.json lacks them.
_ALSO_READ = ("eos_token_id", "quantization_config", "use_sliding_window")
_BESIDE_SCALING = frozenset({"rope_theta", "partial_rotary_factor"})
# A multimodal config states these keys for its text model too.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "architectures")


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0


def describe_model(
    folder: Path,
    dtype: Dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    dummy_weights: bool = False,
    quantization: str | None = None,
    has_fp8_cache: bool = False,
) -> ModelSpec:
    """With no `dtype` or no `quantization`, the checkpoint's own is used."""
    architecture, keys, config = _load_config(folder, overrides or {})
    _refuse_unsupported(config)
    stored = str(keys.get("dtype") or keys.get("torch_dtype"))
    spec = ModelSpec(
        architecture=config.model_type,
        identity="",
        folder=None if dummy_weights else str(folder),
        dtype=dtype or next((d for d in get_args(Dtype) if d == stored), "float32"),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        tied_embeddings=config.tie_word_embeddings,
        has_fp8_cache=has_fp8_cache,
        prediction_layers=keys.get("num_nextn_predict_layers") or 0,
        **architecture.describe(config)._asdict(),
    )
    if problem := shape_problem(spec):
        raise unsupported(problem)
    # The first releases of compressed-tensors used another key.
    stored_rules = keys.get("quantization_config") or keys.get("compression_config")
    described = describe_quantization(spec, folder, stored_rules, stored, quantization)
    spec = msgspec.structs.replace(spec, quantization=described)
    return msgspec.structs.replace(spec, identity=_identity(spec, folder))


def generation_defaults(
    folder: Path, overrides: Mapping[str, Any], tokenizer_eos_id: int | None = None
) -> GenerationDefaults:
    """A fine-tune's configs may name only the end of a document, so the tokenizer's EOS counts."""
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    stored = read_json(path) if path.is_file() else {}
    _, keys, config = _load_config(folder, overrides)
    # transformers would refuse the file for a fault in any key, even in one that we never read.
    used = stored.keys() & {"eos_token_id", *GenerationDefaults.__struct_fields__}
    try:
        generation = GenerationConfig(**{key: stored[key] for key in used})
        given = generation.to_diff_dict()
        eos = overrides.get("eos_token_id", generation.eos_token_id)
        eos = keys.get("eos_token_id") if eos is None else eos
        ids = dict.fromkeys([*(eos if isinstance(eos, list) else [eos]), tokenizer_eos_id])
        # The model can never produce an id outside its vocabulary, and no mask has room for one.
        given["eos_token_ids"] = [i for i in ids if i is not None and 0 <= i < config.vocab_size]
        return msgspec.convert(given, GenerationDefaults)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"model: {path}: {_one_line(error)}") from error


def _load_config(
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
            f"model: config.json, with hf_overrides, is not valid: {_one_line(error)}"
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


def _refuse_unsupported(config: Any) -> None:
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


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _identity(spec: ModelSpec, folder: Path) -> str:
    digest = hashlib.sha256(msgspec.json.encode(spec))
    # A hub snapshot's folder names its commit. Elsewhere a file can change in place.
    if spec.folder and folder.parent.name != "snapshots":
        for path in filter(Path.is_file, weight_files(folder)):
            digest.update(f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}".encode())
    return digest.hexdigest()[:16]
