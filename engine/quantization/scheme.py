"""How each of a model's matrices is quantised, as plain numbers. Planning reads it."""

import functools
import re
from typing import Literal, get_args

import msgspec

# fp8 is E4M3, and fp4 is E2M1.
Format = Literal["int8", "fp8", "int4", "fp4"]
FORMATS: tuple[Format, ...] = get_args(Format)
ScaleDtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn"]
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def code_bits(format: str) -> int:
    return 8 if format in ("int8", "fp8") else 4


class Activations(msgspec.Struct, frozen=True):
    """Allows a backend to round a product's input, with scales that it finds for each token."""

    format: Literal["int8", "fp8"]
    group_size: int = 0  # With 0, a token has one scale.


class Scheme(msgspec.Struct, frozen=True, omit_defaults=True):
    format: Format
    group_size: int = 0  # So many columns share a scale. With 0, a row has one.
    has_zeros: bool = False
    scale_dtype: ScaleDtype = "float32"
    activations: Activations | None = None
    # The function of readers.py that reads it. With None, it is rounded from a 16-bit matrix.
    reader: str | None = None
    block_rows: int = 1  # So many rows share a stored scale. With 0, the matrix has one.

    def size_bytes(self, rows: int, columns: int) -> int:
        groups = -(-columns // self.group_size) if self.group_size else 1
        scale_bytes = {"float32": 4, "float8_e4m3fn": 1}.get(self.scale_dtype, 2)
        group_bytes = scale_bytes + 1 if self.has_zeros else scale_bytes
        return rows * (columns * code_bits(self.format) // 8 + groups * group_bytes)

    @property
    def label(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"{self.format}{groups}"


class Quantization(msgspec.Struct, frozen=True, dict=True):
    """How one model is quantised. A matrix is named by its module, such as "lm_head"."""

    method: str  # This is the checkpoint's layout, or the format that it is rounded to.
    # Each scheme has the names of its matrices. A layer's first expert stands for all of them.
    schemes: tuple[tuple[Scheme, tuple[str, ...]], ...]
    # Configs often leave out which matrices are quantised, so the stored tensors have the last
    # word. This serves one that turns out to be quantised, and has no scheme above.
    fallback: Scheme | None = None
    is_stored: bool = True  # If not, the checkpoint has 16-bit weights.

    def scheme(self, name: str) -> Scheme | None:
        return self._by_name.get(_EXPERT_NUMBER.sub("0", name))

    @functools.cached_property
    def _by_name(self) -> dict[str, Scheme]:
        return {name: scheme for scheme, names in self.schemes for name in names}
