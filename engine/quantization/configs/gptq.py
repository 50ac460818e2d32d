"""GPTQ, AWQ, and auto-round's own config, whose tensors are in one of those two layouts."""

import re
from typing import Any, Literal

import msgspec

from engine.quantization.configs.common import (
    Config,
    GroupSize,
    Rules,
    integer_format,
    is_in_layers,
    is_within,
    matches,
    spellings,
    unsupported,
)
from engine.quantization.scheme import Scheme

_AUTO_ROUND_READERS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class _Sizes(msgspec.Struct, frozen=True):
    bits: int
    group_size: GroupSize = 128
    sym: bool = True
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    act_bits: Literal[16, 32] | None = None


class _GptqKeys(msgspec.Struct, frozen=True):
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"  # Newer writers use this name.
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: None = None
    adapter: None = None
    lm_head: bool = False
    modules_in_block_to_quantize: list[list[str] | str] | None = None
    # A pattern that starts with "-:" leaves modules unquantised. Any other changes their sizes.
    dynamic: dict[str, dict[str, Any]] | None = None


def _scheme(reader: str, config: Config) -> Scheme:
    sizes, is_awq = msgspec.convert(config, _Sizes), reader == "awq"
    if is_awq and sizes.bits != 4:
        raise unsupported(f"awq with {sizes.bits} bits")
    format, has_zeros = integer_format(reader, sizes.bits), is_awq or not sizes.sym
    return Scheme(format, max(sizes.group_size, 0), has_zeros, "float16", reader=reader)


def parse_gptq(config: Config) -> Rules:
    keys = msgspec.convert(config, _GptqKeys)
    blocks = keys.modules_in_block_to_quantize or []
    listed = [name for each in blocks for name in ([each] if isinstance(each, str) else each)]
    reader = keys.checkpoint_format or keys.format
    usual = _scheme(reader, config)
    exceptions = {
        pattern[2:] if pattern[:2] in ("-:", "+:") else pattern: (
            None if pattern.startswith("-:") else _scheme(reader, {**config, **changes})
        )
        for pattern, changes in (keys.dynamic or {}).items()
    }

    def scheme_of(name: str) -> Scheme | None:
        if not (is_in_layers(name) or (name == "lm_head" and keys.lm_head)):
            return None
        if listed and is_in_layers(name) and not is_within(name, listed):
            return None
        return next((each for key, each in exceptions.items() if matches(key, name)), usual)

    return Rules(scheme_of, usual, is_mixed=any(exceptions.values()))


class _AwqKeys(msgspec.Struct, frozen=True):
    version: str = "gemm"
    format: str = "gemm"
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def parse_awq(config: Config) -> Rules:
    keys = msgspec.convert(config, _AwqKeys)
    if other := {keys.version.lower(), keys.format.lower()} - {"gemm"}:
        raise unsupported(f"awq in the version {other.pop()}")
    if keys.backend == "llm-awq":
        raise unsupported("awq as llm-awq packs it")
    older = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size", 128)}
    scheme, ignored = _scheme("awq", older | dict(config)), keys.modules_to_not_convert or ()
    return Rules(
        lambda name: scheme if is_in_layers(name) and not is_within(name, ignored) else None, scheme
    )


class _AutoRoundKeys(msgspec.Struct, frozen=True):
    packing_format: str | None = None
    extra_config: dict[str, dict[str, Any]] | None = None  # Its keys are names or patterns.
    rotation_config: None = None


def parse_auto_round(config: Config) -> Rules:
    keys = msgspec.convert(config, _AutoRoundKeys)
    if not (keys.packing_format or config.get("sym", True)):  # Its zeros could be 1 off.
        raise unsupported("asymmetric auto-round without a packing_format")
    if not (reader := _AUTO_ROUND_READERS.get(keys.packing_format or "auto_round:auto_gptq")):
        raise unsupported(f"auto-round in the format {keys.packing_format}")
    usual = _scheme(reader, config)
    exceptions = {
        key: None if changes.get("bits") in (16, 32) else _scheme(reader, {**config, **changes})
        for key, changes in (keys.extra_config or {}).items()
    }
    patterns = [key for key in exceptions if not re.fullmatch(r"[\w.]+", key)]

    def scheme_of(name: str) -> Scheme | None:
        named = (*spellings(name), *(each for each in patterns if matches(each, name)))
        default = usual if is_in_layers(name) else None
        return next((exceptions[key] for key in named if key in exceptions), default)

    return Rules(scheme_of, usual, is_mixed=any(exceptions.values()))
