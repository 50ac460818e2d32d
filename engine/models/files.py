"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from engine.errors import ConfigError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"model: {path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in. They need not exist."""
    if not (folder / _INDEX).is_file() or (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise ConfigError(f"model: {folder / _INDEX} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def has_tokenizer(folder: Path) -> bool:
    return any(
        (folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    )


def find_model(name: str, revision: str | None) -> Path:
    """The folder with a model's config. From the hub, only the small files are fetched."""
    return _find("model", name, revision, _SMALL_FILES, lambda at: (at / "config.json").is_file())


def find_tokenizer(name: str, revision: str | None) -> Path:
    def complete(folder: Path) -> bool:
        is_local = folder == Path(name)
        return has_tokenizer(folder) and (is_local or (folder / "tokenizer_config.json").is_file())

    folder = _find("tokenizer", name, revision, _SMALL_FILES, complete)
    if not has_tokenizer(folder):
        raise ConfigError(
            f"tokenizer: {name} has no tokenizer.json. Set `tokenizer` to a folder or hub name"
            " that has one"
        )
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Completes the folder that `find_model` gave."""

    def missing(at: Path) -> list[str]:
        return [str(path.relative_to(at)) for path in weight_files(at) if not path.is_file()]

    if missing(folder):
        # A snapshot's folder is named after its commit, so the weights match the config.
        _find("model", name, folder.name, missing(folder), lambda at: not missing(at))
    if absent := missing(folder):
        raise ConfigError(
            f"model: {name} has no {absent[0]}. Only safetensors weights are read;"
            " `load_format: dummy` runs without any"
        )


def _find(
    key: str, name: str, revision: str | None, patterns: list[str], complete: Callable[[Path], bool]
) -> Path:
    if Path(name).is_absolute():
        return Path(name)

    def snapshot(local_files_only: bool) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                local_files_only=local_files_only,
            )
        )

    # The cache comes first: a start should need no network, and never change the model unasked.
    try:
        if complete(folder := snapshot(local_files_only=True)):
            return folder
    except (OSError, ValueError):
        pass
    try:
        return snapshot(local_files_only=False)
    except hub_errors.RevisionNotFoundError as error:
        raise ConfigError(f"revision: {name} has no revision {revision!r}") from error
    except hub_errors.GatedRepoError as error:
        raise ConfigError(
            f"{key}: {name} is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except Exception as error:  # The hub's client raises its HTTP library's errors, too.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(
            f"{key}: {name!r} is not a folder, and could not be fetched from the Hugging Face hub."
            f" Check the name and the network ({reason})"
        ) from error
