"""`quant_method: fp8`: DeepSeek's blocks, or one scale for each matrix. And `fbgemm_fp8`."""

from typing import Literal

import msgspec

from engine.quantization.configs.common import Config, Rules, Size, is_in_layers, is_within
from engine.quantization.scheme import Activations, Scheme

BY_ROW = Scheme("fp8", activations=Activations("fp8"), reader="unpacked")
BY_MATRIX = msgspec.structs.replace(BY_ROW, block_rows=0)


def by_block(rows: int, columns: int) -> Scheme:
    activations = Activations("fp8", columns)
    return Scheme("fp8", columns, activations=activations, reader="unpacked", block_rows=rows)


class _Keys(msgspec.Struct, frozen=True):
    quant_method: str
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    store_dtype: Literal["fp8"] | None = None
    weight_block_size: tuple[Size, Size] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def parse(config: Config) -> Rules:
    keys = msgspec.convert(config, _Keys)
    scheme = BY_ROW if keys.quant_method == "fbgemm_fp8" else BY_MATRIX
    if keys.weight_block_size:
        scheme = by_block(*keys.weight_block_size)
    ignored = keys.ignored_layers or keys.modules_to_not_convert or ()
    return Rules(
        lambda name: scheme if is_in_layers(name) and not is_within(name, ignored) else None, scheme
    )
