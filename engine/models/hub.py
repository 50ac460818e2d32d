"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub

from engine.errors import ConfigError
from engine.quantization.layouts import LAYOUTS, SIDE_FILES

MODULES_FILE = "modules.json"  # sentence-transformers lists a model's modules there.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# ModelSlim has its own names for both, which differ between its releases.
_MODELSLIM_WEIGHTS = "quant_model_weight*.safetensors"
_SMALL_FILES = (
    "config.json", "generation_config.json", _INDEX, "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "additional_chat_templates/*.jinja", f"{_MODELSLIM_WEIGHTS}.index.json", *SIDE_FILES,
    MODULES_FILE, "config_sentence_transformers.json", "sentence_*_config.json",
    "[0-9]*_*/config.json", "preprocessor_config.json", "processor_config.json",
    "chat_template.json",
)  # fmt: skip
_OLDER_VOCABULARIES = ("*.model", "*.tiktoken", "vocab.json", "merges.txt", "vocab.txt")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=_with_infinity)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"model: {path} must hold a JSON object")
    return content


def _with_infinity(value: dict[str, Any]) -> Any:
    """transformers writes a number that JSON lacks as an object."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that the weights should be in. They need not exist."""
    single, index = _weights_and_index(folder)
    if single.is_file() or not index.is_file():
        return [single]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ConfigError(f"model: {index} has no weight_map")
    names = sorted({str(name) for name in shards.values()})
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise ConfigError(f"model: {index} names {outside[0]}, outside its folder")
    return [folder / name for name in names]


def listed_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class and the folder of each of sentence-transformers' modules, in order."""
    if not (path := folder / MODULES_FILE).is_file():
        return []
    try:
        modules = [(str(each["type"]), str(each["path"])) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(
            f"model: {path} must list modules, each with a type and a path ({error})"
        ) from error
    if outside := [at for _, at in modules if Path(at).is_absolute() or ".." in Path(at).parts]:
        raise ConfigError(f"model: {path} names {outside[0]}, outside its folder")
    return modules


def module_weight_files(folder: Path) -> list[Path]:
    """Returns where those modules' weights should be. Only a model that pools needs them."""
    try:
        modules = listed_modules(folder)
    except ConfigError:
        return []
    return [folder / at / _WEIGHTS for kind, at in modules if kind.endswith(("Dense", "LayerNorm"))]


def indexed_names(folder: Path) -> list[str]:
    """Returns the tensors' names from the index of the files. A single file has no index."""
    _, index = _weights_and_index(folder)
    return list(read_json(index).get("weight_map") or ()) if index.is_file() else []


def _weights_and_index(folder: Path) -> tuple[Path, Path]:
    single = folder / _WEIGHTS
    if _has(folder, str(LAYOUTS["modelslim"].side_file)) and not _has(folder, _WEIGHTS, _INDEX):
        found = [*folder.glob(f"{_MODELSLIM_WEIGHTS}.index.json"), *folder.glob(_MODELSLIM_WEIGHTS)]
        name = found[0].name if found else _MODELSLIM_WEIGHTS.replace("*", "s")
        single = folder / name.removesuffix(".index.json")
    return single, single.with_name(f"{single.name}.index.json")


def _has_weights(folder: Path) -> bool:
    return any(path.is_file() for path in _weights_and_index(folder))


def has_config_alone(folder: Path) -> bool:
    return not (_has_weights(folder) or _has(folder, *_VOCABULARIES))


def find_model(name: str, revision: str | None) -> Path:
    """Returns the folder with a model's config. From the hub, only the small files are fetched."""
    return _small_files("model", name, revision)


def model_at_hand(name: str, revision: str | None) -> Path | None:
    """Returns a model's folder if its weights are here.

    It reads the cache by its documented layout. Importing the client's own look-up takes 0.2 s, and
    every `cluster up` would start Ray that much later.
    """
    if Path(name).is_absolute():
        return Path(name)
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, commit = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}"), revision or ""
    with contextlib.suppress(OSError, ValueError):  # Then the revision is itself a commit.
        commit = (repository / "refs" / (revision or "main")).read_text()
    with contextlib.suppress(OSError):
        folder = repository / "snapshots" / commit
        return folder if _has(folder, "config.json") and _has_weights(folder) else None
    return None


def find_tokenizer(name: str, revision: str | None) -> Path:
    folder = _small_files("tokenizer", name, revision)
    if not (_has(folder, "tokenizer.json") or Path(name).is_absolute()):
        _download("tokenizer", name, folder.name, _OLDER_VOCABULARIES)
    if not _has(folder, *_VOCABULARIES):
        raise ConfigError(
            f"tokenizer: {name} has no tokenizer.json. Set `tokenizer` to a folder or hub name"
            " that has one"
        )
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Completes the folder that `find_model` gave."""
    needed = weight_files(folder)
    for path in (*needed, *module_weight_files(folder)):
        file = path.relative_to(folder).as_posix()
        if not path.is_file() and not Path(name).is_absolute():
            # A snapshot's folder is named after its commit, so the weights match the config.
            # Files are fetched one by one on this thread, as a snapshot would not stop for Ctrl-C.
            _download_if_present(name, folder.name, file)
        if path in needed and not path.is_file():
            raise ConfigError(
                f"model: {name} has no {file}. Only safetensors weights are read;"
                " `load_format: dummy` runs without any"
            )


def fetch_files(name: str, commit: str | None, files: tuple[str, ...]) -> Path:
    """Returns the folder with these files, if they exist. Cached ones need no network."""
    if Path(name).is_absolute():
        return Path(name)
    with contextlib.suppress(ValueError):  # If it is no hub name, the download will say so.
        cached = huggingface_hub.try_to_load_from_cache(name, files[0], revision=commit)
        if isinstance(cached, str) and all(_has(Path(cached).parent, file) for file in files):
            return Path(cached).parent
    return _download("model", name, commit, files)


def _has(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def _small_files(key: str, name: str, revision: str | None) -> Path:
    """A cached model stays at its commit, and needs no network unless its files may be partial."""
    if Path(name).is_absolute():
        return Path(name)
    with contextlib.suppress(ValueError):  # If it is no hub name, the download will say so.
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached, str):
            folder = Path(cached).parent
            if _looks_complete(name, folder):
                return folder
            revision = folder.name
    return _download(key, name, revision, _SMALL_FILES)


def _looks_complete(name: str, folder: Path) -> bool:
    """A download may have been interrupted, or another program may have fetched only some files."""
    try:  # Newer clients keep each commit's list of files, and check the folder against it.
        huggingface_hub.snapshot_download(
            name, revision=folder.name, allow_patterns=list(_SMALL_FILES), local_files_only=True
        )
    except OSError:
        return False
    needed = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")
    if not (all(_has(folder, file) for file in needed) and _has_weights(folder)):
        return False
    config = folder / "tokenizer_config.json"
    return _has(folder, "chat_template.jinja") or "chat_template" in read_json(config)


def _download(key: str, name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """Without a network, the hub's client gives what its cache has."""
    with _hub_errors(key, name):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=list(patterns)
            )
        )


def _download_if_present(name: str, revision: str, file: str) -> None:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with _hub_errors("model", name), contextlib.suppress(RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download(name, file, revision=revision)


@contextlib.contextmanager
def _hub_errors(key: str, name: str) -> Iterator[None]:
    # That module imports an HTTP client, which would slow the start of every command.
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise ConfigError(
            f"{key}: {name} is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except Exception as error:  # The hub's client raises its HTTP library's errors, too.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConfigError(
            f"{key}: {name!r} is not a folder, and could not be fetched from the Hugging Face hub."
            f" Check the name, the revision and the network ({reason})"
        ) from error
