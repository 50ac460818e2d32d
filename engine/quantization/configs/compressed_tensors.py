"""`quant_method: compressed-tensors`, which llm-compressor writes."""

from typing import Annotated, Any, Literal

import msgspec

from engine.quantization.configs.common import (
    FINE_INT8,
    Config,
    GroupSize,
    Rules,
    Size,
    integer_format,
    matches,
    spellings,
    unsupported,
)
from engine.quantization.scheme import Activations, ScaleDtype, Scheme

_READERS = {
    "int-quantized": "unpacked",
    "float-quantized": "unpacked",
    "naive-quantized": "unpacked",
    "pack-quantized": "packed",
    "nvfp4-pack-quantized": "fp4",
    "mxfp4-pack-quantized": "fp4",
}
_SCALE_DTYPES: dict[str, ScaleDtype] = {"bfloat16": "bfloat16", "float16": "float16"}
# Older releases wrote a block's size as "128x128".
_Block = Annotated[str, msgspec.Meta(pattern=r"^[1-9][0-9]{0,5}x[1-9][0-9]{0,5}$")]


class _Arguments(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token", "tensor_group"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | _Block | None = None
    dynamic: bool | str = False


class _Group(msgspec.Struct, frozen=True):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Keys(msgspec.Struct, frozen=True):
    config_groups: dict[str, _Group]
    format: str
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    dtype: str = "float32"  # This is the checkpoint's, which its scales have too.


class _Transforms(msgspec.Struct, frozen=True):
    class Group(msgspec.Struct, frozen=True):
        apply: list[dict[str, Any]] = []

    config_groups: dict[str, Group] = {}


def parse(config: Config) -> Rules:
    keys = msgspec.convert(config, _Keys)
    _refuse_other_compression(keys)
    groups = [group for group in keys.config_groups.values() if group.weights]
    schemes = {target: _scheme(group, keys) for group in groups for target in group.targets}
    patterns = sorted(target for target in schemes if target.startswith("re:"))
    ignored = set(keys.ignore or ())
    ignored_patterns = [each[3:] for each in ignored if each.startswith("re:")]

    def scheme_of(name: str) -> Scheme | None:
        """A module's own name counts first, then a pattern, and then its class."""
        if ignored.intersection(spellings(name)) or any(matches(p, name) for p in ignored_patterns):
            return None
        kind = "Embedding" if "embed" in name else "Linear"
        targets = (*spellings(name), *(each for each in patterns if matches(each[3:], name)), kind)
        return next((schemes[target] for target in targets if target in schemes), None)

    distinct = set(schemes.values())
    return (
        Rules(scheme_of, distinct.pop()) if len(distinct) == 1 else Rules(scheme_of, is_mixed=True)
    )


def _refuse_other_compression(keys: _Keys) -> None:
    if (sparsity := (keys.sparsity_config or {}).get("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors with {sparsity} sparsity")
    if keys.moe_sparsity_config:
        raise unsupported("compressed-tensors with a moe_sparsity_config")
    for group in msgspec.convert(keys.transform_config or {}, _Transforms).config_groups.values():
        # A transform of the weights alone is already in the stored values.
        if any(
            each.get("location") not in ("weight_input", "weight_output") for each in group.apply
        ):
            raise unsupported("compressed-tensors with a transform_config that rotates activations")


def _scheme(group: _Group, keys: _Keys) -> Scheme:
    weights, layout = group.weights, group.format or keys.format
    assert weights is not None
    if not (reader := _READERS.get(layout)):
        raise unsupported(f"compressed-tensors in the format {layout}")
    block = weights.block_structure or (1, max(weights.group_size or 0, 0))
    block_rows, group_size = map(int, block.split("x") if isinstance(block, str) else block)
    if weights.strategy == "tensor" or (not weights.strategy and weights.group_size is None):
        block_rows = 0
    scale_dtype: ScaleDtype = "float32"
    if weights.type == "int" and reader != "fp4":
        format = integer_format("compressed-tensors", weights.num_bits)
        scale_dtype = _SCALE_DTYPES.get(keys.dtype, "float32")
    elif (weights.type, weights.num_bits, reader) == ("float", 8, "unpacked") and weights.symmetric:
        format = "fp8"
    elif (weights.type, weights.num_bits, reader) == ("float", 4, "fp4"):
        format, scale_dtype = "fp4", "float8_e4m3fn" if layout.startswith("nv") else "bfloat16"
    else:
        what = f"{weights.num_bits}-bit {weights.type} weights in the format {layout}"
        raise unsupported(f"compressed-tensors with {what}")
    activations = _activations(group.input_activations, weights)
    return Scheme(
        format, group_size, not weights.symmetric, scale_dtype, activations, reader, block_rows
    )


def _activations(inputs: _Arguments | None, weights: _Arguments) -> Activations | None:
    """Any input that no kernel rounds, such as FP4, keeps its full precision."""
    if not inputs or inputs.num_bits != 8 or inputs.type != weights.type:
        return None
    group_size = max(inputs.group_size or 0, 0)
    if inputs.type == "float":
        return Activations("fp8", group_size) if weights.num_bits == 8 else None
    return Activations("int8", group_size) if inputs.dynamic and inputs.symmetric else FINE_INT8
