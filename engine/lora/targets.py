"""Which of a model's matrices an adapter may change, and the memory that their slots take."""

from collections.abc import Iterator

import msgspec

from engine.models.spec import (
    AttentionSpec,
    MatrixSpec,
    MlaSpec,
    ModelSpec,
    MoeSpec,
    ShortConvSpec,
    SsmSpec,
    SublayerSpec,
    item_bytes,
)


class Target(msgspec.Struct, frozen=True, array_like=True):
    name: str  # The model's layers call the module this.
    rows: int
    columns: int


class LoraTargets(msgspec.Struct, frozen=True):
    """All that it takes to check an adapter against a model."""

    max_rank: int
    modules: dict[str, Target]  # A module is here under each of its spellings.


def lora_targets(model: ModelSpec, max_rank: int) -> LoraTargets:
    modules = {
        spelling: Target(name, matrix.rows, matrix.columns)
        for name, matrix, _ in _matrices(model)
        for spelling in model.spellings(name)
    }
    return LoraTargets(max_rank, modules)


def lora_bytes(model: ModelSpec) -> int:
    """Returns the most that all slots of a rank's shard take."""
    if not model.lora:
        return 0
    values = sum(
        matrix.copies * matrix.rows + products * matrix.columns
        for _, matrix, products in _matrices(model)
    )
    return model.lora.slots * model.lora.max_rank * values * item_bytes(model.dtype)


def _matrices(model: ModelSpec) -> Iterator[tuple[str, MatrixSpec, int]]:
    """Yields each with the most products that its layer cuts it into, since each has its own A."""
    for prefix, layer in zip(model.layer_prefixes, model.layers, strict=True):
        for sublayer in layer.sublayers:
            for name, matrix in sublayer.all_matrices(model.hidden_size).items():
                if _can_adapt(sublayer, name):
                    yield prefix + sublayer.prefix + name, matrix, _products(sublayer, name)


def _can_adapt(sublayer: SublayerSpec, name: str) -> bool:
    """Experts and `kv_b_proj` are held as stacks, and PEFT takes no router for a linear module."""
    if isinstance(sublayer, MoeSpec):
        return name != sublayer.router_name and not name.startswith(f"{sublayer.expert.name}.0.")
    return name != "kv_b_proj"


def _products(sublayer: SublayerSpec, name: str) -> int:
    match sublayer:
        case SsmSpec() | ShortConvSpec() if name != "out_proj":
            return 3
        case MlaSpec() | AttentionSpec(output_gate=True) if name in ("q_proj", "q_b_proj"):
            return 2
    return 1
