"""Parses YAML into dicts, lists and text that knows where it was written.

Scalars stay text until the schema says what they are. YAML's own typing would turn the revision
`0123456` into a number, and the ports `28000:28399` into a number in base 60.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from cluster.config.files import read_text
from engine.errors import ConfigError

# Both limits also count what aliases stand for, because a few lines of those can mean gigabytes.
MAX_VALUES = 10_000
_MAX_CHARACTERS = 1 << 20
# In a block scalar or in quotes, such as in a chat template, a tab is content.
_LITERAL_VALUE = r"""
    ^(?P<indent>\ *)[\w-]+:\ +
    (?: [|>][-+0-9]*\ *(?:\#.*)?$ (?:\n(?:(?P=indent)\ .*)?$)*
      | "(?:[^"\\]|\\[\s\S])*"
      | '(?:[^']|'')*' )
"""
_BLANKS = r"^[ \t\xa0]*[\w-]+:[\t\xa0]+ | ^[ \t\xa0]+ | (?<![ \t\xa0])[ \t\xa0]+(?=\#|$)"
_MARKDOWN_FENCE = r"^```\w*$"


class Text(str):
    """A key or a scalar, with its place for error messages."""

    where: str
    is_quoted: bool

    def __new__(cls, text: str, where: str, is_quoted: bool = False) -> "Text":
        self = super().__new__(cls, text)
        self.where, self.is_quoted = where, is_quoted
        return self


def normal_key(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")


def read_document(path: Path) -> Any:
    return parse(_normalized(read_text(path)), str(path), is_file=True)


def _normalized(text: str) -> str:
    """Undoes what editors and web pages do to a layout: tabs, no-break spaces and fences."""
    level = min(re.findall(r"(?m)^( {1,16})[\w-]", text), key=len, default="  ")

    def replacement(found: re.Match[str]) -> str:
        return found["literal"] or (found["blanks"] or "").replace("\xa0", " ").replace("\t", level)

    pattern = f"(?P<literal>{_LITERAL_VALUE}) | (?P<blanks>{_BLANKS}) | {_MARKDOWN_FENCE}"
    return re.sub(pattern, replacement, text, flags=re.MULTILINE | re.VERBOSE)


def parse(text: str, source: str, is_file: bool = False) -> Any:
    """Errors name `source`, and the line too if it is a file."""
    if len(text) > _MAX_CHARACTERS:  # Tabs have become spaces since the file's size was checked.
        raise _too_large(source)
    try:
        documents = _Loader(text, source, is_file).documents()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if is_file and error.problem_mark else ""
        raise ConfigError(
            f"{source}{line}: not valid YAML: {error.problem}. Check the indentation and quotes"
        ) from error
    except RecursionError:
        raise ConfigError(f"{source}: lists or mappings are nested too deeply") from None
    # PyYAML lets Python's own errors out, for an escape or a number that is too large.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise ConfigError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from error
    if len(documents) > 1:
        raise ConfigError(f"{source} holds several YAML documents. Keep one cluster in a file")
    return documents[0] if documents else None


def duplicate_key(path: str, first: Text, second: Text) -> ConfigError:
    return ConfigError(f"{second.where}: {path}: duplicate key, also at {first.where}. Keep one")


def _too_large(where: str) -> ConfigError:
    return ConfigError(
        f"{where}: the limit is {MAX_VALUES:,} values and {_MAX_CHARACTERS >> 20} MiB of text, with"
        " aliases and tabs expanded. Is it the right file?"
    )


class _Loader(yaml.BaseLoader, yaml.resolver.Resolver):
    """Adds nulls, merge keys, limits and a check for repeated keys to PyYAML's untyped loader."""

    def __init__(self, text: str, source: str, is_file: bool) -> None:
        super().__init__(text)
        self._source = source
        self._is_file = is_file
        self._nodes = self._values = self._characters = 0
        self._keys_above: list[str] = []

    def documents(self) -> list[Any]:
        documents = []
        while self.check_node():
            documents.append(self.get_data())
        return [document for document in documents if document is not None]

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        # PyYAML takes seconds to read a large list, so the count stops it on the way.
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _too_large(self._source)
        return super().compose_node(parent, index)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Each alias gets a copy, so that `--set` changes one place.
        self.constructed_objects.clear()
        if node in self.recursive_objects:
            raise ConfigError(f"{self._where(node)}: an anchor contains itself")
        self._count_copy(node)
        return super().construct_object(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        if node.tag.endswith(":null"):
            return None
        return Text(node.value, self._where(node), is_quoted=bool(node.style))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        own: dict[Text, Any] = {}
        merged: dict[Text, Any] = {}
        for key_node, value_node in node.value:
            self._count_copy(key_node)
            name = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            key = Text(name, self._where(key_node))
            self._keys_above.append(key)
            value = self.construct_object(value_node)
            if key == "<<":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise ConfigError(f"{key.where}: `<<` takes an anchor to a mapping")
                    merged = base | merged
            elif key in own:
                first = next(other for other in own if other == key)
                raise duplicate_key(".".join(self._keys_above), first, key)
            else:
                own[key] = value
            self._keys_above.pop()
        overridden = set(map(normal_key, own))
        return {key: merged[key] for key in merged if normal_key(key) not in overridden} | own

    def _count_copy(self, node: yaml.Node) -> None:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise _too_large(self._where(node))

    def _where(self, node: yaml.Node) -> str:
        line = f", line {node.start_mark.line + 1}" if self._is_file else ""
        return self._source + line
