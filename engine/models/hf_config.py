"""From a checkpoint's config.json to a ModelSpec, refusing what we would compute wrongly."""

import hashlib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.architectures import deepseek_v3, glm4_moe, llama, mamba2, qwen, qwen3_next
from engine.models.architectures.common import Fields, rotary_share, unsupported
from engine.models.hub import read_json, tokenizer_eos_ids, weight_files
from engine.models.limits import shape_problems
from engine.models.spec import Dtype, ModelSpec, RopeSpec

FAMILIES: Mapping[str, Callable[[Any], Fields]] = MappingProxyType(
    {
        "llama": llama.llama,
        "qwen2": qwen.qwen2,
        "qwen3": qwen.qwen3,
        "qwen3_moe": qwen.qwen3_moe,
        "qwen3_next": qwen3_next.qwen3_next,
        "qwen3_5_text": qwen3_next.qwen3_5,
        "qwen3_5_moe_text": qwen3_next.qwen3_5,
        "glm4_moe": glm4_moe.glm4_moe,
        "deepseek_v3": deepseek_v3.deepseek_v3,
        "mamba2": mamba2.mamba2,
    }
)
# Models that also see images. Their text model is served.
_WRAPPERS = ("qwen3_5", "qwen3_5_moe")


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0


_ALSO_READ = ("eos_token_id", "quantization_config", "use_sliding_window")
_Size = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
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
    partial_rotary_factor: _Positive = 1.0


class _CheckedToo(_Checked, frozen=True):
    """With those that a dense model never reads."""

    # Experts.
    num_experts: _Count = 1
    num_local_experts: _Count = 1
    n_routed_experts: _Size = 1
    num_experts_per_tok: _Size = 1
    moe_intermediate_size: _Size = 1
    shared_expert_intermediate_size: _Count = 0
    n_shared_experts: _Count = 0
    n_group: _Size | None = None
    topk_group: _Size | None = None
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _Size = 1
    routed_scaling_factor: _Positive = 1.0
    # Latent attention.
    kv_lora_rank: _Size = 1
    q_lora_rank: _Size | None = None
    qk_rope_head_dim: _Size = 1
    qk_nope_head_dim: _Size = 1
    v_head_dim: _Size = 1
    # Recurrent layers.
    linear_num_key_heads: _Size = 1
    linear_num_value_heads: _Size = 1
    num_heads: _Size = 1
    n_groups: _Size = 1
    layer_norm_epsilon: _Positive = 1.0
    time_step_limit: tuple[float, float] = (0.0, 0.0)


def _checked(config: Mapping[str, Any]) -> type[_Checked]:
    return _Checked if config.get("model_type") in ("llama", "qwen2", "qwen3") else _CheckedToo


def describe_model(
    folder: Path,
    dtype: Dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    dummy_weights: bool = False,
) -> ModelSpec:
    """With no `dtype`, the checkpoint's own is used."""
    raw = _read_config(folder, overrides or {})
    config = _parse_config(raw)
    _refuse_unsupported(config)
    fields = FAMILIES[config.model_type](config)
    rope = _rope(config) if fields["heads"] else RopeSpec(1.0)
    if rope.rope_type == "yarn":
        scaled = int(rope.original_max_position_embeddings * rope.factor)
        fields["max_positions"] = max(fields["max_positions"], scaled)
    stored = str(raw.get("dtype") or raw.get("torch_dtype"))
    spec = ModelSpec(
        family=config.model_type,
        identity="",
        folder=None if dummy_weights else str(folder),
        dtype=dtype or next((d for d in get_args(Dtype) if d == stored), "float32"),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        tied_embeddings=config.tie_word_embeddings,
        rope=rope,
        fp8_block=_fp8_block(raw.get("quantization_config")),
        **fields,
    )
    if spec.heads and rotary_share(config) != spec.traits.rotary_share:
        raise unsupported(f"partial_rotary_factor in a {spec.family} model")
    if problem := next(shape_problems(spec), None):
        raise unsupported(problem)
    return msgspec.structs.replace(spec, identity=_identity(spec, folder))


def generation_defaults(
    folder: Path, overrides: Mapping[str, Any], tokenizer: Path | None = None
) -> GenerationDefaults:
    path = folder / "generation_config.json"
    generation = read_json(path) if path.is_file() else {}
    eos = overrides.get("eos_token_id", generation.get("eos_token_id"))
    if eos is None:
        # config.json may name only the end of a document, and not that of a chat's turn.
        eos = _read_config(folder, overrides).get("eos_token_id")
        eos = eos if isinstance(eos, list) else [] if eos is None else [eos]
        eos += [
            token_id for token_id in tokenizer_eos_ids(tokenizer or folder) if token_id not in eos
        ]
    given = {name: value for name, value in generation.items() if value is not None}
    given["eos_token_ids"] = [eos] if isinstance(eos, int) else eos or []
    try:
        return msgspec.convert(given, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise ConfigError(f"model: {path}: {error}") from error


def _read_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"model: {folder} has no config.json. Give the checkpoint's own folder")
    stored = _with_flat_rope(_text_model(read_json(folder / "config.json")))
    known = [*stored, *_checked(stored).__struct_fields__, *_ALSO_READ]
    if unknown := [key for key in overrides if key not in known]:
        close = "".join(f" Did you mean `{k}`?" for k in get_close_matches(unknown[0], known, 1))
        raise ConfigError(f"hf_overrides.{unknown[0]}: config.json has no such key.{close}")
    if "num_hidden_layers" in overrides:
        stored.pop("layer_types", None)  # transformers derives it anew.
    return stored | _with_flat_rope(overrides)


def _text_model(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") not in _WRAPPERS or not isinstance(config.get("text_config"), dict):
        return config
    kept = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "architectures")
    outer = {key: config[key] for key in kept if config.get(key) is not None}
    return {**config["text_config"], **outer, "model_type": f"{config['model_type']}_text"}


def _with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Spells rope the older way, so that an override of the scaling keeps the model's theta."""
    flat = dict(config)
    if isinstance(rope := flat.get("rope_parameters"), dict):
        del flat["rope_parameters"]
        flat["rope_scaling"] = {name: value for name, value in rope.items() if name != "rope_theta"}
        flat |= {
            name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope
        }
    return flat


def _parse_config(raw: dict[str, Any]) -> Any:
    family = str(raw.get("model_type"))
    if family not in FAMILIES:
        known = (name.removesuffix("_text") for name in FAMILIES)
        raise ConfigError(
            f"model: the model type {family!r} is not supported. Use one of: {', '.join(known)}"
        )
    from transformers import AutoConfig  # Seconds to import, and workers never need it.

    try:
        msgspec.convert(raw, _checked(raw))
        return AutoConfig.for_model(**raw)
    except Exception as error:  # Its validators raise many types.
        reason = " ".join(str(error).split())
        raise ConfigError(
            f"model: config.json, with hf_overrides, is not valid: {reason}"
        ) from error


def _fp8_block(quantization: Any) -> tuple[int, int] | None:
    """Block FP8, as DeepSeek publishes it, is the one kind of quantisation that is read."""
    if not quantization:
        return None
    given = quantization if isinstance(quantization, dict) else {}
    kind = given.get("quant_method") or "quantization_config"
    if kind == "fp8" and given.get("fmt", "e4m3") != "e4m3":
        kind = f"fp8 in the format {given['fmt']}"
    elif kind == "fp8":
        try:
            size: Any = tuple[_Size, _Size]
            block: tuple[int, int] = msgspec.convert(given.get("weight_block_size"), size)
            return block
        except msgspec.ValidationError:
            kind = "fp8 without a weight_block_size"
    raise ConfigError(
        f"model: quantised checkpoints ({kind}) are not supported, but for block FP8."
        " Use the model's bfloat16, float16 or float32 checkpoint"
    )


def _refuse_unsupported(config: Any) -> None:
    architectures = config.architectures or ["ForCausalLM"]
    kinds = set(getattr(config, "layer_types", None) or ())
    if not any(
        name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures
    ):
        raise unsupported(f"{architectures[0]}, which does not generate text,")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(f"hidden_act {config.hidden_act!r}")
    is_sliding = config.model_type == "qwen3_moe" and config.sliding_window
    if "sliding_attention" in kinds or is_sliding:
        raise unsupported("sliding-window attention (use_sliding_window)")
    if other := sorted(kinds - {"full_attention", "linear_attention"}):
        raise unsupported(f"a layer of type {other[0]!r}")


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
