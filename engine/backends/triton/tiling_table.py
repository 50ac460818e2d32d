"""The table of tilings that were tuned for a model of GPU, and the file that holds it."""

import logging
import os
import re
from pathlib import Path
from types import MappingProxyType

import msgspec

from engine.errors import ConfigError

log = logging.getLogger(__name__)

FOLDER_VARIABLE = "KVBATON_TILINGS"
_VERSION = 1
# Triton takes only powers of two, and tensor cores take no side below 16.
_SIDES = (16, 32, 64, 128, 256)
CHOICES = MappingProxyType(
    {
        "queries": _SIDES,
        "keys": _SIDES[:-1],
        "columns": (32, 64, 128, 256),
        "depth": _SIDES,
        "warps": (2, 4, 8, 16),
        "stages": (1, 2, 3, 4, 5, 6, 7, 8),
        "segment": (128, 256, 512, 1024, 2048),  # Each is a multiple of any number of keys.
        "programs": (1, 2, 4, 8, 16, 32, 64),
    }
)


class AttentionTiling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    queries: int  # A tile has so many (token, head) pairs.
    keys: int  # A turn of the loop takes so many positions.
    warps: int
    stages: int
    segment: int  # Contexts are cut only at the multiples of this position.
    programs: int  # Cutting them may add so many programs for each multiprocessor.


class ProductTiling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The number of rows in a tile follows from the step, and is part of the tiling's name."""

    columns: int  # A program reads so many rows of a weight matrix.
    depth: int  # A turn of the loop takes this much of the depth.
    warps: int
    stages: int


class TilingTable(msgspec.Struct, frozen=True):
    """The names are those that tiling.py gives. A name that is absent has its built-in tiling."""

    attention: dict[str, AttentionTiling] = {}
    products: dict[str, ProductTiling] = {}


class _Header(msgspec.Struct, frozen=True):
    version: int


class _File(_Header, frozen=True, forbid_unknown_fields=True):
    gpu: str
    triton: str
    attention: dict[str, AttentionTiling]
    products: dict[str, ProductTiling]


def table_path(gpu: str) -> Path:
    """`gpu` is the name of the GPU's model, as the driver gives it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get(FOLDER_VARIABLE) or cache / "kvbaton" / "tilings")
    return folder / (re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json")


def save_table(path: Path, table: TilingTable, gpu: str, triton_version: str) -> None:
    """A worker that starts meanwhile reads either the old file or the new one."""
    file = _File(_VERSION, gpu, triton_version, table.attention, table.products)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(file)) + b"\n")
    unfinished.replace(path)


def load_table(path: Path, gpu: str, triton_version: str) -> TilingTable:
    """Returns an empty table if there is no file, or if it was tuned with another Triton."""
    try:
        file = _parse(path.read_bytes(), gpu)
    except FileNotFoundError:
        return TilingTable()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(
            f"backend: the tuned tilings in {path} cannot be used: {error}. Delete the file to get"
            " the built-in tilings, or tune again with `make gpu-check`"
        ) from error
    if file.triton != triton_version:  # Another compiler may need more shared memory for them.
        log.warning(
            "%s is ignored, because it was tuned with Triton %s and this is %s. Tune again",
            *(path, file.triton, triton_version),
        )
        return TilingTable()
    log.info("using %d tuned tilings from %s", len(file.attention) + len(file.products), path)
    return TilingTable(file.attention, file.products)


def _parse(text: bytes, gpu: str) -> _File:
    if (version := msgspec.json.decode(text, type=_Header).version) != _VERSION:
        raise ValueError(f"its format has version {version}, and this release reads {_VERSION}")
    file = msgspec.json.decode(text, type=_File)
    if file.gpu != gpu:
        raise ValueError(f"they are for {file.gpu}, and this GPU is {gpu}")
    for name, tiling in (*file.attention.items(), *file.products.items()):
        for field, value in msgspec.structs.asdict(tiling).items():
            if value not in CHOICES[field]:
                allowed = ", ".join(map(str, CHOICES[field]))
                raise ValueError(f'{field} of "{name}" is {value}, and must be one of {allowed}')
    return file
