"""Turns a cluster file or a model's name, with `--set` overrides, into a ClusterConfig."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from cluster.config.auto_replicas import take_auto_replicas, with_auto_replicas
from cluster.config.convert import read_section
from cluster.config.files import read_chat_template
from cluster.config.schema import FORMAT_VERSION, ClusterConfig
from cluster.config.tenant_keys import with_keys_from_environment
from cluster.config.vllm_options import adopt_vllm_options
from cluster.config.yaml_reader import Text, normal_key, parse, read_document
from engine.errors import ConfigError, ConfigErrors
from router.config import RouterConfig

# The keys below these are the user's own, so they keep their spelling.
_FREE_FORM = (
    "hf_overrides", "default_chat_template_kwargs", "mm_processor_kwargs", "env", "resources",
    "lora_modules",
)  # fmt: skip
_MAX_OVERRIDES = 1000
_MAX_OVERRIDE_DEPTH = 16


def load_config(target: str, overrides: Sequence[str] = ()) -> ClusterConfig:
    config, _ = read_config(target, overrides, errors := ConfigErrors())
    errors.raise_any()
    return config


def read_config(
    target: str, overrides: Sequence[str], errors: ConfigErrors, gpus: int | None = None
) -> tuple[ClusterConfig, list[str]]:
    """Returns the config, and notes on vLLM's options. A key that adds to `errors` has its default.

    Paths in the result are absolute. A model that is not a path is a hub name. `gpus` stands for
    the number of this host's GPUs.
    """
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() in (".yaml", ".yml") or (os.path.exists(path) and not path.is_dir()):
        root, name, folders = read_document(path), path.stem, [path.parent, Path()]
    else:
        root, name, folders = {Text("model", target): Text(target, target)}, path.name, [Path()]
    if not isinstance(root, dict | None):
        raise ConfigError(
            f"{target}: a cluster file holds `key: value` lines, such as `model: NAME`"
        )
    root = root or {}
    if len(overrides) > _MAX_OVERRIDES:
        raise ConfigError(f"--set: the limit is {_MAX_OVERRIDES:,} overrides. Use a cluster file")
    overridden = {_override(root, override) for override in overrides}
    _check_version(root)
    notes, has_model = adopt_vllm_options(root, errors), "model" in map(normal_key, root)
    has_auto_replicas = take_auto_replicas(root)
    fields = read_section(ClusterConfig, root, errors)
    if "model" not in fields:
        if has_model and errors.messages:
            errors.raise_any()
        raise ConfigError(
            *errors.messages,
            f"{target}: model: this key is required. Add a hub name or a folder, such as"
            " `model: HuggingFaceTB/SmolLM2-135M-Instruct`",
        )
    config = ClusterConfig(**fields)
    if has_auto_replicas:
        with errors.catching():
            config, of_replicas = with_auto_replicas(config, gpus)
            notes += of_replicas

    def locate(key: str) -> str | None:
        # A path in a file is relative to that file first; one on the command line never is.
        with errors.catching():
            return _locate(key, getattr(config, key), [Path()] if key in overridden else folders)
        return None

    default_name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:64] or config.name
    template = config.chat_template
    if template and "{" not in template:
        file, template = locate("chat_template"), None
        with errors.catching():
            template = file and read_chat_template(Path(file))
    with errors.catching():
        is_overridden = overridden & {"decode", "speculative_config"}
        config = _with_draft_folder(config, [Path(), *folders] if is_overridden else folders)
    config = msgspec.structs.replace(
        config,
        name=config.name if "name" in map(normal_key, root) else default_name,
        model=locate("model") or config.model,
        tokenizer=locate("tokenizer") or config.tokenizer,
        chat_template=template,
        lora_modules=_adapter_sources(
            config, [Path(), *folders] if "lora_modules" in overridden else folders, errors
        ),
        router=_with_tls_paths(with_keys_from_environment(config.router), folders, overrides),
        served_model_name=config.served_model_name or (config.model,),
    )
    return config, notes


def _adapter_sources(
    config: ClusterConfig, folders: list[Path], errors: ConfigErrors
) -> dict[str, str]:
    sources = {}
    for name, source in config.lora_modules.items():
        with errors.catching():
            sources[name] = _locate(f"lora_modules.{name}", source, folders) or source
    return sources


def _with_draft_folder(config: ClusterConfig, folders: list[Path]) -> ClusterConfig:
    """Makes the path of the drafter's checkpoint absolute, under each role that names it."""
    name, replace = config.decode.speculative_config.model, msgspec.structs.replace
    if not (folder := _locate("decode.speculative_config.model", name, folders)):
        return config
    sections = {
        role: replace(section, speculative_config=replace(section.speculative_config, model=folder))
        for role, section in (("prefill", config.prefill), ("decode", config.decode))
        if section.speculative_config.model == name
    }
    return replace(config, **sections)


def _with_tls_paths(
    router: RouterConfig, folders: list[Path], overrides: Sequence[str]
) -> RouterConfig:
    """Links stay unresolved, since a renewal often points them to new files."""
    paths = {}
    for key in ("ssl_certfile", "ssl_keyfile"):
        if name := getattr(router, key):
            is_overridden = any(normal_key(o.partition("=")[0]).endswith(key) for o in overrides)
            places = [Path()] if is_overridden else folders
            found = [(place / os.path.expanduser(name)).absolute() for place in places]
            paths[key] = str(next(filter(os.path.exists, found), found[0]))
    return msgspec.structs.replace(router, **paths)


def _locate(key: str, name: str | None, folders: list[Path]) -> str | None:
    if name is None:
        return None
    wants_file = key == "chat_template"
    for folder in folders:
        path = folder / os.path.expanduser(name)
        if os.path.isfile(path) if wants_file else os.path.isdir(path):
            return str(path.resolve())
    if wants_file:
        raise ConfigError(
            f"{key}: there is no file {name}. Give a file, or the Jinja template itself"
        )
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(
            f"{key}: there is no folder {name}. Give a folder, or a hub name (org/name)"
        )
    return None


def _override(root: dict[Text, Any], override: str) -> str:
    """Applies one `--set a.b=VALUE`, and returns its first key."""
    dotted, equals, text = override.partition("=")
    where, keys = f"--set {dotted}", dotted.split(".")
    if not equals or not all(keys):
        raise ConfigError(
            f"--set {override}: expected KEY=VALUE, such as `--set decode.replicas=2`"
        )
    if len(keys) > _MAX_OVERRIDE_DEPTH:
        raise ConfigError(f"{where[:80]}: the limit is {_MAX_OVERRIDE_DEPTH} levels of keys")
    section, is_free_form = root, False
    for depth, key in enumerate(keys, 1):
        if not is_free_form:
            key = next((old for old in section if normal_key(old) == normal_key(key)), key)
        is_free_form |= normal_key(key) in _FREE_FORM
        # The key is put in anew, so that an error names the override and not the file.
        written = Text(key, where)
        inner = section.pop(written, None)
        if depth == len(keys):
            section[written] = parse(text, where)
        elif isinstance(inner, dict | None):
            section[written] = inner or {}
            section = section[written]
        else:
            raise ConfigError(f"{where}: `{keys[depth]}` cannot be set inside a plain value")
    return normal_key(keys[0])


def _check_version(root: dict[Text, Any]) -> None:
    """The version is read first, since a newer file would otherwise be blamed for its new keys."""
    given = {key: value for key, value in root.items() if normal_key(key) == "version"}
    version = read_section(ClusterConfig, given, ConfigErrors()).get("version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{next(iter(given)).where}: version: this kvbaton reads version {FORMAT_VERSION}, not"
            f" {version}. Upgrade kvbaton"
        )
