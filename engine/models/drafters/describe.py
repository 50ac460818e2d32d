"""Describes a drafter beside the model that it drafts for, and refuses one that cannot work."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine.errors import ConfigError
from engine.models.architectures.common import Keys, Size, UnsupportedModelError
from engine.models.hf_config import describe_model, identity_of
from engine.models.hub import read_json
from engine.models.inventory import bare_name, stored_names
from engine.models.limits import shape_problem
from engine.models.native_config import ARCHITECTURES, load_config, one_line
from engine.models.quantization import describe_quantization, on_load
from engine.models.spec import AttentionSpec, MlaSpec, ModelSpec, NormSpec
from engine.models.spec.fusion import Eagle3Spec, MtpSpec

_METHOD, _MODEL = "decode.speculative_config.method", "decode.speculative_config.model"
_OTHER_METHODS = "Use `method: suffix`, or name a `model` for `eagle3` or `draft_model`"
# These store MTP as a layer after their last, and the others under "mtp.".
_AS_NEXT_LAYER = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
_APART = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_EAGLE_BODIES = ("llama", "qwen3")
# The checkpoints of the speculators library leave out keys that have these values.
_SPECULATORS_DEFAULTS = MappingProxyType({"norm_before_residual": True})


def describe_mtp(target: ModelSpec, folder: Path, overrides: Mapping[str, Any]) -> ModelSpec:
    """Describes the checkpoint's first MTP layer, which then serves every pass."""
    _require_own_layers(target, "mtp")
    if target.architecture not in (*_AS_NEXT_LAYER, *_APART):
        raise ConfigError(
            f"{_METHOD}: mtp serves DeepSeek-V3, GLM, Qwen3-Next and Qwen3.5, and this model is"
            f" {target.architecture}. {_OTHER_METHODS}"
        )
    _, keys, _ = load_config(folder, overrides)
    spec = _mtp_layer(target)
    assert isinstance(spec.fusion, MtpSpec)
    # Some published configs count no MTP layers, and some fine-tunes count ones that they dropped.
    if next((key for key in _MTP_COUNTS if keys.get(key) == 0), None):
        raise ConfigError(f"{_METHOD}: config.json gives this model no MTP layer. {_OTHER_METHODS}")
    names, needed = stored_names(target), f"{spec.fusion.projection_name}.weight"
    if names and not any(bare_name(name).endswith(needed) for name in names):
        raise ConfigError(
            f"{_METHOD}: this checkpoint has no MTP layer (it lacks {needed}). {_OTHER_METHODS}"
        )
    if target.quantization and target.quantization.is_stored:
        rules = keys.get("quantization_config") or keys.get("compression_config")
        stored = str(keys.get("dtype") or keys.get("torch_dtype"))
        spec = replace(spec, quantization=describe_quantization(spec, folder, rules, stored, None))
    return _rounded_like(target, spec)


def describe_draft_model(target: ModelSpec, folder: Path) -> ModelSpec:
    try:
        if (folder / "config.json").is_file() and _is_eagle3(read_json(folder / "config.json")):
            raise ConfigError("model: it is an EAGLE head. Write `method: eagle3`")
        spec = describe_model(
            folder,
            target.dtype,
            dummy_weights=target.folder is None,
            has_fp8_cache=target.has_fp8_cache,
        )
    except ConfigError as error:
        raise _about_draft(error) from error
    if spec.state_bytes:
        raise ConfigError(
            f"{_MODEL}: it has recurrent layers, and a drafter's states cannot be taken back."
            " Use a draft model that has only attention"
        )
    _require_vocabulary(target, spec.vocab_size)
    return _rounded_like(target, spec)


class _EagleKeys(msgspec.Struct, frozen=True):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[Annotated[int, msgspec.Meta(ge=0)]] | None = None
    use_aux_hidden_state: bool = True
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    norm_output: bool = False
    fc_norm: bool = False


def describe_eagle3(target: ModelSpec, folder: Path) -> ModelSpec:
    _require_own_layers(target, "eagle3")
    try:
        keys, own, config = _eagle_config(folder)
        body = ARCHITECTURES[config.model_type].describe(config)
    except ConfigError as error:
        raise _about_draft(error) from error
    hidden, epsilon, (layer,) = config.hidden_size, config.rms_norm_eps, body.layers
    _require_vocabulary(target, config.vocab_size)
    if (trained_for := own.target_hidden_size or hidden) != target.hidden_size:
        raise ConfigError(
            f"{_MODEL}: it was trained for a model whose hidden size is {trained_for}, and this"
            f" one's is {target.hidden_size}. Use the EAGLE-3 head of this model"
        )
    assert isinstance(layer.mixer, AttentionSpec)
    spec = ModelSpec(
        architecture="eagle3",
        identity="",
        folder=target.folder and str(folder),
        dtype=target.dtype,
        vocab_size=target.vocab_size,
        hidden_size=hidden,
        max_positions=body.max_positions,
        layers=(replace(layer, mixer=replace(layer.mixer, input_size=2 * hidden)),),
        final_norm=body.final_norm,
        has_fp8_cache=target.has_fp8_cache,
        other_names=(("model.layers.0.", "midlayer."),),
    )
    # Until the weights are fetched, the plan must allow for both tables.
    names = stored_names(spec) or {"embed_tokens.weight", "lm_head.weight"}
    has_embedding, has_head = (
        hidden != target.hidden_size or any(table in name for name in names)
        for table in ("embed_tokens.", "lm_head.")
    )
    head_rows = own.draft_vocab_size or target.vocab_size
    fusion = Eagle3Spec(
        tapped_layers=_tapped_layers(own, target.num_layers),
        target_hidden_size=target.hidden_size,
        hidden_norm=NormSpec("model.layers.0.hidden_norm", epsilon),
        embedding_rows=target.vocab_size if has_embedding else 0,
        head_rows=head_rows if has_head or head_rows != target.vocab_size else 0,
        maps_ids=head_rows != target.vocab_size,
        input_norm=NormSpec("model.input_norm", epsilon) if own.norm_before_fc else None,
        norms_residual=own.norm_before_residual,
        norms_output=own.norm_output,
    )
    spec = replace(spec, fusion=fusion)
    if problem := shape_problem(spec):
        raise ConfigError(f"{_MODEL}: {problem} is not supported. Use another drafter")
    stored = str(keys.get("dtype") or keys.get("torch_dtype"))
    rules = describe_quantization(spec, folder, keys.get("quantization_config"), stored, None)
    spec = _rounded_like(target, replace(spec, quantization=rules))
    return replace(spec, identity=identity_of(spec, folder))


def _mtp_layer(target: ModelSpec) -> ModelSpec:
    # GLM-5's first layer is sure to have an indexer, which its MTP layer always has.
    mixers = (layer.mixer for layer in target.layers)
    mixer = next((each for each in mixers if isinstance(each, AttentionSpec | MlaSpec)), None)
    if mixer is None:
        raise ConfigError(f"{_METHOD}: no layer of this model attends. {_OTHER_METHODS}")
    if isinstance(mixer, MlaSpec):  # It only writes a prompt's latents, and never reads them then.
        mixer = replace(mixer, expands_latents=False)
    if target.architecture in _APART:
        layers_name, first, prefix = "mtp.layers", 0, "mtp."
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
    else:
        layers_name, first = target.layers_name, target.num_layers
        prefix, names = f"{layers_name}.{first}.", ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    embedding_norm, hidden_norm, final_norm = (
        replace(target.final_norm, name=prefix + name) for name in names[:3]
    )
    return replace(
        target,
        layers=(replace(target.layers[-1], mixer=mixer),),
        layers_name=layers_name,
        first_layer=first,
        final_norm=final_norm,
        quantization=None,
        prediction_layers=0,
        vision=None,  # It sees an image through the states of the model, at plain positions.
        fusion=MtpSpec(embedding_norm, hidden_norm, prefix + names[3]),
    )


def _is_eagle3(keys: Mapping[str, Any]) -> bool:
    if "speculators_model_type" in keys:
        return bool(keys["speculators_model_type"] == "eagle3")
    return "eagle3" in str(keys.get("architectures")).lower() or "draft_vocab_size" in keys


def _eagle_config(folder: Path) -> tuple[dict[str, Any], _EagleKeys, Any]:
    """Returns the keys as written, EAGLE's own, and transformers' config of its layer."""
    from transformers import AutoConfig

    keys = layer_keys = read_json(folder / "config.json")
    if "speculators_model_type" in keys:
        keys, layer_keys = _SPECULATORS_DEFAULTS | keys, keys.get("transformer_layer_config") or {}
    if not _is_eagle3(keys):
        raise ConfigError(
            "model: it is no EAGLE-3 checkpoint. For a whole small model, use `method: draft_model`"
        )
    try:
        own = msgspec.convert(keys | (keys.get("eagle_config") or {}), _EagleKeys)
        layer_keys = dict(layer_keys)
        if (model_type := layer_keys.pop("model_type", "llama")) not in _EAGLE_BODIES:
            raise UnsupportedModelError(f"a layer of type {model_type!r}")
        msgspec.convert(layer_keys, Keys)
        config = AutoConfig.for_model(model_type, **{"num_hidden_layers": 1} | layer_keys)
    except Exception as error:  # transformers' validators raise many types.
        raise ConfigError(f"model: its config.json cannot be used: {one_line(error)}") from error
    needs = {
        "more than one layer": config.num_hidden_layers != 1,
        "fc_norm": own.fc_norm,
        "use_aux_hidden_state: false": not own.use_aux_hidden_state,
        f"hidden_act {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
    }
    if need := next((need for need, is_needed in needs.items() if is_needed), None):
        raise ConfigError(f"model: an EAGLE-3 head with {need} is not supported. Use another")
    return keys, own, config


def _tapped_layers(own: _EagleKeys, layers: int) -> tuple[int, ...]:
    """A number names the input of that layer, and `layers` itself the output of the last."""
    tapped = sorted(own.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
    if not 0 <= tapped[0] <= tapped[-1] <= layers:
        raise ConfigError(
            f"{_MODEL}: it reads the inputs of layers {', '.join(map(str, tapped))}, and this model"
            f" has {layers} layers. Use the EAGLE-3 head of this model"
        )
    return tuple(tapped)


def _rounded_like(target: ModelSpec, spec: ModelSpec) -> ModelSpec:
    """A 16-bit drafter would cost too much beside a model that is quantised as it loads."""
    if spec.quantization or not target.quantization or target.quantization.is_stored:
        return spec
    return replace(spec, quantization=on_load(spec, target.quantization.method))


def _require_own_layers(target: ModelSpec, method: str) -> None:
    if target.transformers:
        raise ConfigError(
            f"{_METHOD}: {method} reads hidden states, which a model on transformers' modules does"
            " not give. Use `suffix` or `draft_model`"
        )


def _require_vocabulary(target: ModelSpec, size: int) -> None:
    if size != target.vocab_size:
        raise ConfigError(
            f"{_MODEL}: its vocabulary has {size} tokens, and the model's has {target.vocab_size}."
            " Use a drafter with the model's own vocabulary"
        )


def _about_draft(error: ConfigError) -> ConfigError:
    return ConfigError(f"{_MODEL}: {str(error).removeprefix('model: ')}")
