"""What the parsers of quantisation configs share."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from engine.errors import ConfigError
from engine.quantization.scheme import Activations, Format, Scheme

Config = Mapping[str, Any]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 20)]  # With -1, a row is one group.
# This serves checkpoints whose input scales are calibrated or asymmetric, which we do not use.
# Scales for each token and group of columns are finer than either.
FINE_INT8 = Activations("int8", 64)


class Rules(NamedTuple):
    scheme_of: Callable[[str], Scheme | None]  # It is given a module's name.
    fallback: Scheme | None = None  # See Quantization.fallback.
    # The config's list of tensors that the model must call for, if it has one.
    listed_tensors: Iterable[str] = ()
    is_mixed: bool = False  # Whether `scheme_of` may give several schemes.


def unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"model: this checkpoint's quantisation is not supported ({what}). docs/quantization.md"
        " lists the layouts that are. Or use the 16-bit checkpoint, with `quantization: int8`"
    )


def integer_format(method: str, bits: int) -> Format:
    if bits not in (4, 8):
        raise unsupported(f"{method} with {bits} bits")
    return "int8" if bits == 8 else "int4"


def spellings(name: str) -> tuple[str, ...]:
    """A multimodal checkpoint's config may name its text model's modules in several ways."""
    inner = (name.replace("model.", f"model.{at}_model.", 1) for at in ("language", "text"))
    return name, *inner, f"language_model.{name}"


def matches(pattern: str, name: str) -> bool:
    return any(re.match(pattern, each) for each in spellings(name))


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Whether a module is listed, or lies in one that is. An entry may leave out its parents."""
    dotted = [f".{each}." for each in spellings(name)]
    return any(f".{module.strip('.')}." in each for module in modules for each in dotted)


def is_in_layers(name: str) -> bool:
    """Most writers quantise nothing else, whether or not their config says so."""
    return ".layers." in name
