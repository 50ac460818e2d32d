"""From a cluster file or a model's name, and `--set` overrides, to a ClusterConfig."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from cluster.config.hints import explain_unknown
from cluster.config.schema import FORMAT_VERSION, ClusterConfig
from cluster.config.values import BadValue
from cluster.config.yaml_reader import Value, duplicate, normal_key, parse, read_document, read_text
from engine.errors import ConfigError

API_KEY_VARIABLE = "KVBATON_API_KEY"
_FREE_FORM = (
    "hf_overrides",
    "env",
    "resources",
)  # Their keys are not ours, so they keep their spelling.


def load_config(target: str, overrides: Sequence[str] = ()) -> ClusterConfig:
    """Paths in the result are absolute. A model that is not a path is a hub name."""
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() in (".yaml", ".yml") or (os.path.exists(path) and not path.is_dir()):
        root, name, folders = read_document(path), path.stem, [path.parent, Path()]
    else:
        root, name, folders = Value({"model": Value(target, target)}, target), path.name, [Path()]
    if not isinstance(root.content, dict | None):
        raise ConfigError(
            f"{target}: a cluster file holds `key: value` lines, such as `model: NAME`"
        )
    root.where = target
    overridden = {_override(root, override) for override in overrides}
    given = _entries(root, "")
    _check_version(given.get("version"))
    config: ClusterConfig = _section(ClusterConfig, root, "")

    def locate(key: str) -> str | None:
        # A path in a file is relative to that file first; one on the command line never is.
        return _locate(key, getattr(config, key), [Path()] if key in overridden else folders)

    default_name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:64] or config.name
    api_key = config.router.api_key or os.environ.get(API_KEY_VARIABLE, "").strip() or None
    template = config.chat_template
    if template and "{" not in template:
        template = read_text(Path(locate("chat_template") or template))
    return msgspec.structs.replace(
        config,
        name=config.name if "name" in given else default_name,
        model=locate("model") or config.model,
        tokenizer=locate("tokenizer") or config.tokenizer,
        chat_template=template,
        router=msgspec.structs.replace(config.router, api_key=api_key),
        served_model_name=config.served_model_name or (config.model,),
    )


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


def _override(root: Value, override: str) -> str:
    """Applies one `--set a.b=VALUE`, and returns its first key."""
    dotted, equals, text = override.partition("=")
    where, keys = f"--set {dotted}", dotted.split(".")
    if not equals or not all(keys):
        raise ConfigError(
            f"--set {override}: expected KEY=VALUE, such as `--set decode.replicas=2`"
        )
    node, free_form = root, False
    for key in keys:
        if not isinstance(node.content, dict | None):
            raise ConfigError(f"{where}: `{key}` cannot be set inside a plain value")
        # Copied, because an anchor may have put the same mapping under two keys.
        entries = node.content = dict(node.content or {})
        if not free_form:
            key = next((old for old in entries if normal_key(old) == normal_key(key)), key)
        node = entries[key] = Value(entries[key].content if key in entries else None, where)
        free_form |= normal_key(key) in _FREE_FORM
    value = parse(text, where)
    node.content, node.plain = value.content, value.plain
    return normal_key(keys[0])


def _check_version(version: Value | None) -> None:
    """First of all, since a newer file would otherwise be blamed for its new keys."""
    if version and version.content is not None:
        number = _scalar(get_args(_fields(ClusterConfig)["version"])[1], version, "version")
        if number > FORMAT_VERSION:
            raise ConfigError(
                f"{version.where}: version: this kvbaton reads version {FORMAT_VERSION}, not"
                f" {number}. Upgrade kvbaton"
            )


def _fields(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, msgspec.Struct)


def _known_keys(kind: type = ClusterConfig, prefix: str = "") -> Iterator[str]:
    for key, hint in _fields(kind).items():
        yield prefix + key
        if _is_section(hint):
            yield from _known_keys(hint, f"{prefix}{key}.")


def _entries(section: Value, prefix: str) -> dict[str, Value]:
    entries: dict[str, Value] = {}
    for written, value in section.content.items() if isinstance(section.content, dict) else ():
        if (key := normal_key(written)) in entries:
            raise duplicate(prefix + key, entries[key], value)
        entries[key] = value
    return entries


def _section(kind: type, section: Value, path: str) -> Any:
    fields, prefix = _fields(kind), f"{path}." if path else ""
    if not isinstance(section.content, dict | None):
        raise _expected(
            section, path, f"keys below it, such as `{path}: {{{next(iter(fields))}: ...}}`"
        )
    values = {}
    for key, value in _entries(section, prefix).items():
        if key not in fields:
            nested = re.findall(r"\w+", repr(_free_form(value)))
            hint = explain_unknown(key, nested, path, list(_known_keys()))
            raise ConfigError(f"{value.where}: {prefix}{key}: {hint}")
        if value.content is None and key == "api_key":  # The default would let everyone in.
            raise _expected(value, prefix + key, "a key, in quotes if it starts with # or &")
        if value.content is not None:
            values[key] = _read(fields[key], value, prefix + key)
    if kind is ClusterConfig and "model" not in values:
        raise ConfigError(
            f"{section.where}: model: this key is required. Add a hub name or a folder, such as"
            " `model: HuggingFaceTB/SmolLM2-135M-Instruct`"
        )
    return kind(**values)


def _read(hint: Any, value: Value, path: str) -> Any:
    if _is_section(hint):
        return _section(hint, value, path)
    if get_origin(hint) is not Annotated:
        if isinstance(value.content, str):  # vLLM takes these as a JSON string.
            value = parse(value.content, value.where)
        if not isinstance(value.content, dict):
            raise _expected(value, path, "a mapping, such as `{num_hidden_layers: 2}`")
        return _free_form(value)
    kind, read = get_args(hint)
    container = get_origin(get_args(kind)[0] if isinstance(kind, UnionType) else kind)
    if container is dict:
        if not isinstance(value.content, dict):
            raise _expected(value, path, "a mapping, such as `{NAME: value}`")
        return {key: _scalar(read, item, f"{path}.{key}") for key, item in value.content.items()}
    if container is tuple:
        if isinstance(value.content, str) and re.fullmatch(r"[\d\s,-]+", value.content):
            items = [Value(item, value.where) for item in value.content.split(",")]
        else:
            items = value.content if isinstance(value.content, list) else [value]
        return tuple(_scalar(read, item, path) for item in items)
    return _scalar(read, value, path)


def _scalar(read: Callable[[str], Any], value: Value, path: str) -> Any:
    try:
        if isinstance(value.content, str):
            return read(value.content if "\n" in value.content else value.content.strip())
        read("")  # For its account of what it takes.
        raise BadValue("a single value")
    except BadValue as error:
        raise _expected(value, path, str(error)) from None


def _expected(value: Value, path: str, wanted: str) -> ConfigError:
    shapes = {list: "a list", dict: "a mapping", type(None): "nothing"}
    found = shapes.get(type(value.content)) or repr(value.content)[:80]
    return ConfigError(f"{value.where}: {path}: expected {wanted}, but found {found}")


def _free_form(value: Value) -> Any:
    content = value.content
    if isinstance(content, dict):
        return {key: _free_form(item) for key, item in content.items()}
    if isinstance(content, list):
        return [_free_form(item) for item in content]
    try:
        return (
            json.loads(content.lower())
            if content and value.plain and content[0] != '"'
            else content
        )
    except ValueError:
        return content
