"""What adapter_config.json says, read as PEFT reads it."""

import json
import math
import re
from typing import Annotated, Any

import msgspec

from engine.errors import AdapterError

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]  # json also reads NaN and Infinity.
# With any of these, PEFT computes something other than the base's product plus B @ A.
_VARIANTS = (
    ("use_dora", "DoRA"),
    ("modules_to_save", "whole trained modules"),
    ("trainable_token_indices", "trained token embeddings"),
    ("lora_bias", "a trained bias"),
    ("target_parameters", "LoRA on parameters, such as a layer's experts"),
    ("layer_replication", "repeated layers"),
    ("alora_invocation_tokens", "Activated LoRA"),
    ("use_qalora", "QALoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("arrow_config", "Arrow"),
    ("kasa_config", "KaSA"),
    ("monteclora_config", "MonteCLoRA"),
    ("velora_config", "VeLoRA"),
)
# Any other start, such as PiSSA or LoftQ, may also have changed the base's weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")


class PeftConfig(msgspec.Struct, frozen=True):
    """A module's name is the one in the adapter's file, without PEFT's own prefix."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """PEFT ignores the stored matrices of any other module."""
        wanted, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_named(module, self.exclude_modules):
            return False
        if wanted is None or wanted == "all-linear":
            return True
        if isinstance(wanted, str) or module in wanted or layers in (None, []):
            return _is_named(module, wanted)
        numbers = layers if isinstance(layers, list) else [layers]
        layer = re.search(r"\.(\d+)\.", module)
        return _is_named(module, wanted) and layer is not None and int(layer[1]) in numbers


def parse_config(data: bytes) -> PeftConfig:
    try:
        keys = msgspec.convert(json.loads(data), dict[str, Any])
        _require_plain_lora(keys)
        return msgspec.convert(keys, PeftConfig)
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise AdapterError(f"its adapter_config.json is not PEFT's: {error}") from None


def _require_plain_lora(keys: dict[str, Any]) -> None:
    merge = "which cannot be applied. Merge the adapter into the model"
    if (kind := keys.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"its peft_type is {kind}, and only LORA can be applied")
    for key, meaning in _VARIANTS:
        if keys.get(key):
            raise AdapterError(f"it uses {meaning} ({key}), {merge}")
    if keys.get("bias") not in (None, "none"):
        raise AdapterError(f"it uses trained biases (bias: {keys['bias']}), {merge}")
    if (start := str(keys.get("init_lora_weights", True)).lower()) not in _PLAIN_STARTS:
        raise AdapterError(
            f"it was trained on a changed base (init_lora_weights: {start}). Have PEFT convert it"
            " to plain LoRA, or merge it into the model"
        )


def _by_pattern(
    values: dict[str, int] | dict[str, float] | None, module: str, usual: float
) -> float:
    """The first pattern that matches the end of the module's name counts."""
    for pattern, value in (values or {}).items():
        if _matches(rf"(.*\.)?({pattern})", module):
            return value
    return usual


def _is_named(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return _matches(names, module)
    return any(module == name or module.endswith(f".{name}") for name in names)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterError(f"its adapter_config.json has a broken pattern: {error}") from None
