"""What an architecture provides, and the parts of a config that most architectures share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from engine.errors import ConfigError
from engine.models.spec import (
    AttentionSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    RopeScaling,
    RopeSpec,
    SsmSpec,
)

_MAX_LAYERS = 1024  # Planning and transformers' config both take time for each layer.

# The upper bounds are far above any real model's. They keep planning quick and its sums finite.
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Keys(msgspec.Struct, frozen=True):
    """The types of the config.json keys that we compute with. transformers may not check them.

    An architecture adds its own keys in a subclass. The defaults only let a key be absent: values
    come from transformers' config, which knows each architecture's defaults.
    """

    vocab_size: Size = 1
    hidden_size: Size = 1
    intermediate_size: Size = 1
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=_MAX_LAYERS)] = 1
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=_MAX_LAYERS)] | None = None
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


class Architecture(NamedTuple):
    keys: type[Keys]
    describe: Callable[[Any], Body]  # It is given transformers' config of the text model.
    # This names transformers' config of the text model, where the `model_type` does not.
    config_type: str | None = None
    layer_types: tuple[str, ...] = ("full_attention",)  # Any other entry of that key is refused.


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
    mixers: Iterable[AttentionSpec | MlaSpec | SsmSpec],
    mlps: Iterable[MlpSpec | MoeSpec],
    is_centered: bool = False,
) -> Body:
    """Describes Llama's pre-norm layers around the given mixers and MLPs."""
    mixer_norm, mlp_norm, final_norm = (
        NormSpec(name, config.rms_norm_eps, is_centered)
        for name in ("input_layernorm", "post_attention_layernorm", "model.norm")
    )
    sublayers = zip(range(config.num_hidden_layers), mixers, mlps, strict=False)
    layers = tuple(LayerSpec(mixer_norm, mixer, mlp_norm, mlp) for _, mixer, mlp in sublayers)
    positions, scaling = config.max_position_embeddings, _rope_scaling(config)
    if scaling and scaling.rope_type == "yarn":
        positions = max(positions, int(scaling.original_max_position_embeddings * scaling.factor))
    if not getattr(config, "layer_types", None):
        # transformers' cache then applies these keys, which change nothing within one window.
        windows = (getattr(config, key, 0) for key in ("sliding_window", "attention_chunk_size"))
        positions = min([positions, *filter(None, windows)])
    return Body(layers, final_norm, positions)


def attention(config: Any, allows_partial_rope: bool = False, **options: Any) -> AttentionSpec:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = rope_spec(config, head_size, allows_partial_rope)
    return AttentionSpec("self_attn", heads, config.num_key_value_heads, head_size, rope, **options)


def qk_norms(config: Any, is_centered: bool = False) -> tuple[NormSpec, NormSpec]:
    epsilon = config.rms_norm_eps
    return NormSpec("q_norm", epsilon, is_centered), NormSpec("k_norm", epsilon, is_centered)


def dense_mlp(config: Any, has_bias: bool = False) -> MlpSpec:
    return MlpSpec("mlp", config.intermediate_size, has_bias)


def rope_spec(config: Any, head_size: int, allows_partial: bool = False) -> RopeSpec:
    share = float(config.rope_parameters.get("partial_rotary_factor", 1.0))
    if share != 1 and not allows_partial:
        raise unsupported(f"partial_rotary_factor in a {config.model_type} model")
    theta: float = _rope_value(config.rope_parameters.get("rope_theta"), float)
    return RopeSpec(int(head_size * share), theta, _rope_scaling(config))


def _rope_scaling(config: Any) -> RopeScaling | None:
    given = {name: value for name, value in config.rope_parameters.items() if value is not None}
    kind = given.get("rope_type", "default")
    supported = ("default", *get_args(RopeScaling.__annotations__["rope_type"]))
    if kind not in supported:
        raise unsupported(f"rope scaling of type {kind!r}")
    if kind == "default":
        if given.get("factor", 1) != 1:
            raise ConfigError(
                "model: the rope scaling has a factor but no type. Add `rope_type: yarn`"
            )
        return None
    longest = config.max_position_embeddings
    if outer := getattr(config, "original_max_position_embeddings", None):
        given["original_max_position_embeddings"] = outer  # transformers prefers this one.
    original = _rope_value(given.setdefault("original_max_position_embeddings", longest), Size)
    scaling: RopeScaling = _rope_value({"factor": longest / original} | given, RopeScaling)
    return scaling


def _rope_value(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"model: the rope parameters are not valid: {error}") from error
