"""What an architecture provides, and the parts of a config that most architectures share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.spec import (
    AttentionSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    PerLayerEmbeddingSpec,
    RopeScaling,
    RopeSpec,
)

MAX_LAYERS = 1024  # Planning and transformers' config both take time for each layer.

# The upper bounds are far above any real model's. They keep planning quick and its sums finite.
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SILU: Mapping[str, tuple[Any, ...]] = MappingProxyType({"hidden_act": ("silu", "swish")})
ROPE_TYPES = ("default", *get_args(RopeScaling.__annotations__["rope_type"]))
NO_ROPE = RopeSpec(0, 1.0)


class Keys(msgspec.Struct, frozen=True):
    """The types of the config.json keys that we compute with. transformers may not check them.

    An architecture adds its own keys in a subclass. The defaults only let a key be absent: values
    come from transformers' config, which knows each architecture's defaults.
    """

    vocab_size: Size = 1
    hidden_size: Size = 1
    intermediate_size: Size = 1
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)] = 1
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)] | None = None
    num_attention_heads: Size = 1
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 1
    rms_norm_eps: Positive = 1.0
    rope_theta: Positive = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    architectures: list[str] | None = None
    layer_types: list[str] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    partial_rotary_factor: Positive = 1.0
    sliding_window: Count | None = None
    attention_chunk_size: Count | None = None


class Body(NamedTuple):
    """The fields of a ModelSpec that depend on the architecture."""

    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    max_positions: int
    embedding_name: str = "model.embed_tokens"
    layers_name: str = "model.layers"
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    other_names: tuple[tuple[str, str], ...] = ()
    has_transposed_experts: bool | None = False


class Architecture(NamedTuple):
    keys: type[Keys]
    describe: Callable[[Any], Body]  # It is given transformers' config of the text model.
    # This names transformers' config of the text model, where the `model_type` does not.
    config_type: str | None = None
    layer_types: tuple[str, ...] = (FULL,)  # Any other entry of that key is refused.
    # These keys would change the result, so each must be absent or have one of the given values.
    assumed: Mapping[str, tuple[Any, ...]] = SILU
    per_layer_keys: tuple[str, ...] = ()  # `per_layer_config` may set only these.
    default_dtype: str | None = None  # It serves a family that is published without a dtype.


class UnsupportedModelError(ConfigError):
    """The config is valid, but it needs something that our own layers do not implement."""

    def __init__(self, message: str, needs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.needs = tuple(needs)


def unsupported(*needs: str) -> UnsupportedModelError:
    *others, last = needs = tuple(dict.fromkeys(needs))
    subject = f"{'; '.join(others)}; and {last} are" if others else f"{last} is"
    return UnsupportedModelError(f"model: {subject} not supported. Use another model", needs)


def transformer(
    config: Any,
    mixers: Iterable[MixerSpec],
    mlps: Iterable[MlpSpec | MoeSpec],
    is_centered: bool = False,
    **options: Any,
) -> Body:
    """Describes Llama's pre-norm layers around the given mixers and MLPs.

    `options` are further fields of each LayerSpec, and may replace its norms.
    """
    mixer_norm, mlp_norm, final_norm = (
        NormSpec(name, config.rms_norm_eps, is_centered)
        for name in ("input_layernorm", "post_attention_layernorm", "model.norm")
    )
    options = {"mixer_norm": mixer_norm, "mlp_norm": mlp_norm} | options
    sublayers = zip(range(config.num_hidden_layers), mixers, mlps, strict=False)
    layers = tuple(LayerSpec(mixer=mixer, mlp=mlp, **options) for _, mixer, mlp in sublayers)
    positions = max_positions(config)
    if not getattr(config, "layer_types", None):
        # transformers' cache then applies these keys, which change nothing within one window.
        windows = {getattr(config, key, 0) for key in ("sliding_window", "attention_chunk_size")}
        windows -= {getattr(layer.mixer, "window", None) for layer in layers}
        positions = min([positions, *filter(None, windows)])
    return Body(layers, final_norm, positions)


def max_positions(config: Any) -> int:
    positions: int = config.max_position_embeddings
    for parameters in rope_parameters(config):
        if (scaling := _rope_scaling(config, parameters)) and scaling.rope_type == "yarn":
            stretched = int(scaling.original_max_position_embeddings * scaling.factor)
            positions = max(positions, stretched)
    return positions


def attention(
    config: Any, allows_partial_rope: bool = False, rope: RopeSpec | None = None, **options: Any
) -> AttentionSpec:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = rope or rope_spec(config, head_size, allows_partial_rope)
    return AttentionSpec("self_attn", heads, config.num_key_value_heads, head_size, rope, **options)


def windows(config: Any) -> list[int | None]:
    """Returns each layer's window. Without `layer_types`, `sliding_window` applies to all."""
    size = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if kinds and SLIDING in kinds and not size:
        raise ConfigError(f"model: config.json has layers of type {SLIDING}, but no sliding_window")
    if not size or size >= max_positions(config):  # No sequence can outgrow it.
        size = None
    return [
        size if not kinds or kinds[i] == SLIDING else None for i in range(config.num_hidden_layers)
    ]


def windowed(config: Any, mixer: AttentionSpec, by_layer: bool = True) -> list[AttentionSpec]:
    """`by_layer` is whether transformers' model heeds `layer_types`, as vLLM's do."""
    kinds = getattr(config, "layer_types", None) or ()
    if not by_layer and config.sliding_window and FULL in kinds:
        raise unsupported(f"a sliding_window for only some layers of a {config.model_type} model")
    return [msgspec.structs.replace(mixer, window=window) for window in windows(config)]


def qk_norms(config: Any, is_centered: bool = False) -> tuple[NormSpec, NormSpec]:
    epsilon = config.rms_norm_eps
    return NormSpec("q_norm", epsilon, is_centered), NormSpec("k_norm", epsilon, is_centered)


def dense_mlp(config: Any, has_bias: bool = False) -> MlpSpec:
    return MlpSpec("mlp", config.intermediate_size, has_bias)


def rope_parameters(config: Any) -> list[dict[str, Any]]:
    """Returns the parameters of each of the model's ropes. Gemma has one for each layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]


def rope_spec(
    config: Any, head_size: int, allows_partial: bool = False, layer_type: str | None = None
) -> RopeSpec:
    parameters = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if not isinstance(parameters, dict):
        raise ConfigError(f"model: rope_parameters has no entry for {layer_type}")
    theta: float = rope_value(parameters.get("rope_theta"), float)
    scaling = _rope_scaling(config, parameters)
    if scaling and scaling.rope_type == "proportional":
        return RopeSpec(head_size, theta, scaling)
    share = rope_value(parameters.get("partial_rotary_factor", 1.0), Positive)
    if share != 1 and not allows_partial:
        raise unsupported(f"partial_rotary_factor in a {config.model_type} model")
    if not (size := int(head_size * share)):
        raise unsupported(f"a partial_rotary_factor that rotates 0 of {head_size}")
    is_long = scaling and scaling.rope_type == "longrope"
    if scaling and is_long and {len(scaling.short_factor), len(scaling.long_factor)} != {size // 2}:
        raise ConfigError(f"model: longrope needs {size // 2} short and long factors")
    return RopeSpec(size, theta, scaling)


def _rope_scaling(config: Any, parameters: dict[str, Any]) -> RopeScaling | None:
    given = {name: value for name, value in parameters.items() if value is not None}
    kind = given.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise unsupported(f"rope scaling of type {kind!r}")
    if kind == "default":
        if given.get("factor", 1) != 1:
            raise ConfigError(
                "model: the rope scaling has a factor but no type. Add `rope_type: yarn`"
            )
        return None
    if kind == "longrope" and given.keys() & {"short_mscale", "long_mscale"}:
        raise unsupported("longrope with a short_mscale or a long_mscale")
    longest = config.max_position_embeddings
    if outer := getattr(config, "original_max_position_embeddings", None):
        given["original_max_position_embeddings"] = outer  # transformers prefers this one.
    original = rope_value(given.setdefault("original_max_position_embeddings", longest), Size)
    if kind == "proportional":
        rope_value(given.get("partial_rotary_factor", 1), _Share)
        given.setdefault("factor", 1.0)
    else:  # The share is then in the RopeSpec's size.
        given.pop("partial_rotary_factor", None)
    scaling: RopeScaling = rope_value({"factor": longest / original} | given, RopeScaling)
    return scaling


def rope_value(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"model: the rope parameters are not valid: {error}") from error
