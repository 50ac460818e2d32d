"""Finds and reads an adapter's files, and checks them against a model. It imports no torch.

The files are read and not mapped, because a trainer may write them anew at any time.
"""

import hashlib
import os
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import safetensors

from engine.errors import AdapterError, ConfigError
from engine.lora.peft_config import PeftConfig, parse_config
from engine.lora.targets import LoraTargets, Target
from engine.models.hub import fetch_files
from engine.models.inventory import bare_name, is_of_tower, is_served
from engine.protocol.messages import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight")
_DTYPES = MappingProxyType({"F32": "float32", "BF16": "bfloat16", "F16": "float16"})
_MOST_CONFIG_BYTES = 1 << 24
_SPARE_BYTES = 256 << 20  # A file may have this much beside its matrices, as for a vision tower.
_Tensor = dict[str, Any]  # safetensors gives its "dtype", "shape" and "data".


class StoredMatrix(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class StoredModule(NamedTuple):
    name: str  # It is a `Target.name`.
    scale: float
    a: StoredMatrix  # [rank, columns]
    b: StoredMatrix  # [rows, rank]


def find_adapter(name: str, source: str, targets: LoraTargets) -> Adapter:
    """`source` is an absolute path or a hub name. It reads all of the adapter, to check it."""
    tensors, config = _read_files(folder := _folder(source, None), targets)
    modules = _checked_modules(tensors, config, targets)
    changes_tower = any(is_of_tower(stored.removeprefix(_PEFT_PREFIX)) for stored in tensors)
    rank = max(module.a.shape[0] for module in modules)
    commit = None if Path(source).is_absolute() else folder.name
    return Adapter(name, _digest(modules), rank, source, commit, changes_tower)


def read_adapter(adapter: Adapter, targets: LoraTargets) -> list[StoredModule]:
    """Returns the very content that `find_adapter` saw, on whichever host that was."""
    tensors, config = _read_files(_folder(adapter.source, adapter.commit), targets)
    modules = _checked_modules(tensors, config, targets)
    if _digest(modules) != adapter.digest:
        raise AdapterError(
            "its files have changed since it was added. Add it again, or run `cluster apply`"
        )
    return modules


def _digest(modules: list[StoredModule]) -> str:
    digest = hashlib.sha256()
    for name, scale, a, b in modules:
        digest.update(msgspec.msgpack.encode((name, scale, a.dtype, a.shape, b.dtype, b.shape)))
        digest.update(a.data)
        digest.update(b.data)
    return digest.hexdigest()


def _folder(source: str, commit: str | None) -> Path:
    try:
        folder = fetch_files(source, commit, (CONFIG, WEIGHTS))
    except ConfigError as error:
        raise AdapterError(str(error).partition(": ")[2]) from None
    if not os.path.isdir(folder):
        raise AdapterError(f"there is no folder {source}")
    if not os.path.isfile(folder / CONFIG):
        raise AdapterError(f"{source} has no {CONFIG}. Give the folder that PEFT saved")
    if not os.path.isfile(folder / WEIGHTS):
        raise AdapterError(f"{source} has no {WEIGHTS}. Only safetensors weights are read")
    return folder


def _read_files(folder: Path, targets: LoraTargets) -> tuple[dict[str, _Tensor], PeftConfig]:
    config = parse_config(_read_file(folder / CONFIG, _MOST_CONFIG_BYTES, "a config can take"))
    values = sum(target.rows + target.columns for target in set(targets.modules.values()))
    most_bytes = 4 * targets.max_rank * values + _SPARE_BYTES
    limit = f"LoRA matrices can take with a max_lora_rank of {targets.max_rank}"
    try:
        tensors = dict(safetensors.deserialize(_read_file(folder / WEIGHTS, most_bytes, limit)))
    except safetensors.SafetensorError as error:
        raise AdapterError(
            f"its {WEIGHTS} is damaged or cut short ({error}). Download or save it again"
        ) from None
    return tensors, config


def _read_file(path: Path, most_bytes: int, limit: str) -> bytes:
    try:
        if path.stat().st_size > most_bytes:
            raise AdapterError(
                f"its {path.name} has more than the {most_bytes >> 20} MiB that {limit}"
            )
        return path.read_bytes()
    except OSError as error:
        raise AdapterError(f"cannot read {path} ({error.strerror})") from None


def _checked_modules(
    tensors: dict[str, _Tensor], config: PeftConfig, targets: LoraTargets
) -> list[StoredModule]:
    pairs: dict[str, dict[str, _Tensor]] = {}
    for stored, tensor in sorted(tensors.items()):
        if not is_served(name := stored.removeprefix(_PEFT_PREFIX)):
            continue  # A vision tower's matrices change no answer to a text.
        if not (found := _MATRIX.fullmatch(name)):
            raise AdapterError(
                f"it stores {name}, which is no linear layer's LoRA matrix and cannot be applied."
                " Merge the adapter into the model"
            )
        if config.targets(found[1]):
            pairs.setdefault(found[1], {})[found[2]] = tensor
    if not pairs:
        raise AdapterError("it has no LoRA matrices for the text model")
    modules = []
    for module, pair in pairs.items():
        target, rank = _target(module, targets), config.rank(module)
        if rank > targets.max_rank:
            raise AdapterError(
                f"it has the rank {rank}, but max_lora_rank is {targets.max_rank}. Raise that"
            )
        a = _matrix(f"{module}.lora_A", pair.get("A"), (rank, target.columns))
        b = _matrix(f"{module}.lora_B", pair.get("B"), (target.rows, rank))
        modules.append(StoredModule(target.name, config.scale(module), a, b))
    return modules


def _target(module: str, targets: LoraTargets) -> Target:
    """A multimodal model's names have a longer prefix."""
    if target := targets.modules.get(bare_name(module)):
        return target
    kinds = sorted({each.name.rpartition(".")[2] for each in targets.modules.values()})
    raise AdapterError(
        f"it changes {module}, which this model lacks or cannot adapt. Outside its experts, the"
        f" model's layers can adapt: {', '.join(kinds)}"
    )


def _matrix(name: str, tensor: _Tensor | None, shape: tuple[int, int]) -> StoredMatrix:
    if tensor is None:
        raise AdapterError(f"it lacks {name}")
    if (stored := tuple(tensor["shape"])) != shape:
        raise AdapterError(
            f"its {name} has the shape {stored}, but the model and {CONFIG} call for {shape}."
            " It may be for another model"
        )
    if (dtype := tensor["dtype"]) not in _DTYPES:
        raise AdapterError(f"its {name} holds {dtype}, and not one of {', '.join(_DTYPES)}")
    return StoredMatrix(_DTYPES[dtype], shape, tensor["data"])
