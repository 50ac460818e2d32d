"""Reads vLLM's spellings of `lora_modules`, which is a mapping in a cluster file."""

from typing import Any

from cluster.config.yaml_reader import Text, parse
from engine.errors import ConfigError


def adopt_lora_modules(given: Any, where: str, subject: str) -> Any:
    """vLLM takes a list, each of whose items is NAME=PATH or a mapping with `name` and `path`."""
    if given is None or (isinstance(given, dict) and not given.keys() >= {"name", "path"}):
        return given
    modules = {}
    for item in given if isinstance(given, list) else [given]:
        name, path = _name_and_path(item, where)
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise ConfigError(f"{subject}: expected a mapping, such as `{{NAME: FOLDER}}`")
        if name in modules:
            raise ConfigError(f"{subject}: two adapters have the name {name}. Rename one")
        modules[Text(name, where)] = Text(path, where)
    return modules


def _name_and_path(item: Any, where: str) -> tuple[Any, Any]:
    if isinstance(item, str) and item.startswith("{"):
        item = parse(str(item), where)
    if isinstance(item, dict):
        return item.get("name"), item.get("path")
    name, _, path = item.partition("=") if isinstance(item, str) else ("", "", "")
    return name, path
