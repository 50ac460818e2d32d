"""From a checkpoint's config.json to a ModelSpec, refusing what we would compute wrongly."""

import hashlib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.files import read_json, weight_files
from engine.models.spec import HEAD_SIZES, Dtype, ModelSpec, RopeSpec, Traits

FAMILIES: Mapping[str, Callable[[Any], Traits]] = MappingProxyType(
    {
        "llama": lambda c: Traits(c.attention_bias, c.attention_bias, mlp_bias=c.mlp_bias),
        "qwen2": lambda c: Traits(qkv_bias=True),
        "qwen3": lambda c: Traits(c.attention_bias, c.attention_bias, qk_norm=True),
    }
)


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0


_ALSO_READ = ("eos_token_id", "quantization_config", "use_sliding_window")
_Size = Annotated[int, msgspec.Meta(ge=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class _Checked(msgspec.Struct, frozen=True):
    """The types in config.json that we compute with. Not every transformers checks them."""

    vocab_size: _Size = 1
    hidden_size: _Size = 1
    intermediate_size: _Size = 1
    num_hidden_layers: _Size = 1
    num_attention_heads: _Size = 1
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 1
    rms_norm_eps: _Positive = 1.0
    rope_theta: _Positive = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    architectures: list[str] | None = None
    layer_types: list[str] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


def describe_model(
    folder: Path,
    dtype: Dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    dummy_weights: bool = False,
) -> ModelSpec:
    """With no `dtype`, the checkpoint's own is used."""
    raw = _read_config(folder, overrides or {})
    config = _parse_config(raw)
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    _refuse_unsupported(config, head_size)
    rope = _rope(config)
    stored = str(raw.get("dtype") or raw.get("torch_dtype"))
    scaled_positions = int(rope.original_max_position_embeddings * rope.factor)
    spec = ModelSpec(
        family=config.model_type,
        identity="",
        folder=None if dummy_weights else str(folder),
        dtype=dtype or next((d for d in get_args(Dtype) if d == stored), "float32"),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        norm_epsilon=config.rms_norm_eps,
        max_positions=max(
            config.max_position_embeddings, scaled_positions if rope.rope_type == "yarn" else 0
        ),
        tied_embeddings=config.tie_word_embeddings,
        rope=rope,
        traits=FAMILIES[config.model_type](config),
    )
    return msgspec.structs.replace(spec, identity=_identity(spec, folder))


def generation_defaults(folder: Path, overrides: Mapping[str, Any]) -> GenerationDefaults:
    path = folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}
    eos = overrides.get("eos_token_id", generation.get("eos_token_id"))
    if eos is None:
        eos = _read_config(folder, overrides).get("eos_token_id")
    given = {name: value for name, value in generation.items() if value is not None}
    given["eos_token_ids"] = [eos] if isinstance(eos, int) else eos or []
    try:
        return msgspec.convert(given, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise ConfigError(f"model: {path}: {error}") from error


def _read_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model: {folder} has no config.json. Give the checkpoint's own folder")
    stored = _with_flat_rope(read_json(folder / "config.json"))
    known = [*stored, *_Checked.__struct_fields__, *_ALSO_READ]
    if unknown := [key for key in overrides if key not in known]:
        close = "".join(f" Did you mean `{k}`?" for k in get_close_matches(unknown[0], known, 1))
        raise ConfigError(f"hf_overrides.{unknown[0]}: config.json has no such key.{close}")
    if "num_hidden_layers" in overrides:
        stored.pop("layer_types", None)  # transformers derives it anew.
    return stored | _with_flat_rope(overrides)


def _with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Spells rope the older way, so that an override of the scaling keeps the model's theta."""
    flat = dict(config)
    if isinstance(rope := flat.get("rope_parameters"), dict):
        del flat["rope_parameters"]
        flat["rope_scaling"] = {name: value for name, value in rope.items() if name != "rope_theta"}
        if "rope_theta" in rope:
            flat["rope_theta"] = rope["rope_theta"]
    return flat


def _parse_config(raw: dict[str, Any]) -> Any:
    family = str(raw.get("model_type"))
    if family not in FAMILIES:
        raise ConfigError(
            f"model: the model type {family!r} is not supported. Use one of: {', '.join(FAMILIES)}"
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ConfigError(
            f"model: quantised checkpoints ({method or 'quantization_config'}) are not supported."
            " Use the model's bfloat16, float16 or float32 checkpoint"
        )
    from transformers import AutoConfig  # Seconds to import, and workers never need it.

    try:
        msgspec.convert(raw, _Checked)
        return AutoConfig.for_model(**raw)
    except Exception as error:  # Its validators raise many types.
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"model: config.json, with hf_overrides, is not valid: {reason}"
        ) from error


def _refuse_unsupported(config: Any, head_size: int) -> None:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    architectures = config.architectures or ["ForCausalLM"]
    if not any(name.endswith("ForCausalLM") for name in architectures):
        problem = f"{architectures[0]}, which does not generate text,"
    elif head_size not in HEAD_SIZES:
        problem = f"a head size of {head_size} (not one of {', '.join(map(str, HEAD_SIZES))})"
    elif heads % kv_heads:
        problem = f"{heads} attention heads over {kv_heads} KV heads"
    elif config.hidden_act not in ("silu", "swish"):
        problem = f"hidden_act {config.hidden_act!r}"
    elif "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        problem = "sliding-window attention (use_sliding_window)"
    elif config.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0:
        problem = "partial_rotary_factor"
    else:
        return
    raise ConfigError(f"model: {problem} is not supported. Use another model")


def _rope(config: Any) -> RopeSpec:
    given = {name: value for name, value in config.rope_parameters.items() if value is not None}
    kind = given.get("rope_type", "default")
    supported = get_args(RopeSpec.__annotations__["rope_type"])
    if kind not in supported:
        raise ConfigError(
            f"model: rope scaling of type {kind!r} is not supported. Use one of:"
            f" {', '.join(supported)}"
        )
    if kind == "default" and given.get("factor", 1) != 1:
        raise ConfigError("model: the rope scaling has a factor but no type. Add `rope_type: yarn`")
    original = given.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    try:
        given.setdefault("factor", config.max_position_embeddings / original)
        return msgspec.convert(given, RopeSpec, strict=False)
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ConfigError(f"model: the rope parameters are not valid: {error}") from error


def _identity(spec: ModelSpec, folder: Path) -> str:
    digest = hashlib.sha256(msgspec.json.encode(spec))
    # A hub snapshot's folder names its commit. Elsewhere a file can change in place.
    if spec.folder and folder.parent.name != "snapshots":
        for path in filter(Path.is_file, weight_files(folder)):
            digest.update(f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}".encode())
    return digest.hexdigest()[:16]
