"""The table of checkpoint layouts. Planning reads it, so it imports no torch.

A new layout is a reader and a row in `LAYOUTS`. A reader is called as
`reader(files, name, shape, cuts, quantization)` and returns a Weight. `name` is the stored name.
It ends in the layout's suffix, unless the checkpoint has left that matrix unquantised. `shape` is
that of the whole unquantised tensor. `cuts` select one matrix of a stack, if the tensor is one, and
then its rows.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import msgspec

from engine.errors import ConfigError

_Size = Annotated[int, msgspec.Meta(ge=1)]


class Layout(NamedTuple):
    label: str
    reader: str  # The reader is named as "module:function", because it imports torch.
    # Checks config.json's quantization_config, and returns what the reader needs of it.
    parse_options: Callable[[Mapping[str, Any]], Mapping[str, int | str]]
    suffix: str = ".weight"  # A quantised matrix is stored under this suffix, such as ".qweight".


class _Fp8Keys(msgspec.Struct, frozen=True):
    weight_block_size: tuple[_Size, _Size]


def _fp8_options(config: Mapping[str, Any]) -> dict[str, int]:
    if config.get("fmt", "e4m3") != "e4m3":
        raise _unsupported(f"fp8 in the format {config['fmt']}")
    try:
        rows, columns = msgspec.convert(config, _Fp8Keys).weight_block_size
    except msgspec.ValidationError as error:
        raise _unsupported("fp8 without a weight_block_size") from error
    return {"block_rows": rows, "block_columns": columns}


DENSE_READER = "engine.quantization.dense:read_dense"
# The quantised layouts, by their `quant_method`.
LAYOUTS: Mapping[str, Layout] = MappingProxyType(
    {"fp8": Layout("block FP8", "engine.quantization.fp8:read_block_fp8", _fp8_options)}
)


class Quantization(msgspec.Struct, frozen=True):
    """How one checkpoint is quantised."""

    method: str
    options: tuple[tuple[str, int | str], ...]  # They are pairs, so that a spec can be hashed.

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.method]


def parse_quantization(config: Any) -> Quantization | None:
    """Reads config.json's quantization_config."""
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else None
    if str(method) not in LAYOUTS:
        raise _unsupported(method or "quantization_config")
    return Quantization(str(method), tuple(LAYOUTS[str(method)].parse_options(config).items()))


def _unsupported(kind: str) -> ConfigError:
    labels = ", ".join(layout.label for layout in LAYOUTS.values())
    return ConfigError(
        f"model: quantised checkpoints ({kind}) are not supported, but for {labels}."
        " Use the model's bfloat16, float16 or float32 checkpoint"
    )
