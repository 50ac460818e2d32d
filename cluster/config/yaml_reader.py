"""A cluster file as a tree of text, each value knowing where it was written.

Scalars stay text until their key's reader sees them. YAML's own guesses would turn the revision
`0123456` into a number, and the ports `28000:28399` into one in base 60.
"""

import codecs
import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from engine.errors import ConfigError

_MAX_DEPTH = 20
_MAX_VALUES = 100_000


@dataclass
class Value:
    content: "str | list[Value] | dict[str, Value] | None"
    where: str
    plain: bool = True  # It was not quoted.


def normal_key(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_")


def read_text(path: Path, max_mib: int = 1) -> str:
    """A text file, however its editor encoded it."""
    try:
        with path.open("rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    if len(data) > max_mib << 20:
        raise ConfigError(f"{path} is larger than {max_mib} MiB. Is it the right file?")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", lambda end: "\n" if "\n" in end[0] else "\n" * len(end[0]), text)


def read_document(path: Path) -> Value:
    text = read_text(path)
    # As written first: inside a chat template, a tab is content. YAML takes a no-break space for
    # part of a word, so an indentation of those would be misread and not refused.
    if not re.search(r"(?m)^ *([\w-]+:)?\xa0", text):
        with contextlib.suppress(ConfigError):
            return parse(text, str(path), numbered=True)
    return parse(_repaired(text), str(path), numbered=True)


def _repaired(text: str) -> str:
    """Undoes what editors and web pages do: tabs, no-break spaces, and a Markdown fence."""
    level = min(re.findall(r"(?m)^( +)[\w-]", text), key=len, default="  ")
    return re.sub(
        r"(?m)^[ \t\xa0]*[\w-]+:[\t\xa0]+|^[ \t\xa0]+|[ \t\xa0]+(?=#|$)",
        lambda blank: blank[0].replace("\xa0", " ").replace("\t", level),
        re.sub(r"(?m)^```\w*$", "", text.removesuffix("\x1a")),
    )


def parse(text: str, source: str, numbered: bool = False) -> Value:
    try:
        nodes = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
        if len(nodes) > 1:
            raise ConfigError(f"{source} holds several YAML documents. Keep one cluster in a file")
        return _Converter(source, numbered).convert(nodes[0], "") if nodes else Value(None, source)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if numbered and error.problem_mark else ""
        raise ConfigError(
            f"{source}{line}: not valid YAML: {error.problem}. Check the indentation and quotes"
        ) from error
    # PyYAML lets Python's own errors out, for an escape or a number that is too large.
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise ConfigError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from error


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


class _Converter:
    def __init__(self, source: str, numbered: bool) -> None:
        self._source = source
        self._numbered = numbered
        self._values = 0

    def convert(self, node: yaml.Node, path: str, depth: int = 0) -> Value:
        where = self._where(node)
        self._values += 1
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise ConfigError(f"{where}: this nests too deeply, or an anchor contains itself")
        if isinstance(node, yaml.SequenceNode):
            return Value([self.convert(item, path, depth + 1) for item in node.value], where)
        if isinstance(node, yaml.ScalarNode):
            return Value(None if _is_null(node) else node.value, where, not node.style)
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, value_node in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            value = self.convert(value_node, f"{path}{key}.", depth + 1)
            value.where = self._where(key_node)
            if key == "<<":
                for base in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(base.content, dict):
                        raise ConfigError(f"{value.where}: `<<` takes an anchor to a mapping")
                    merged = base.content | merged
            elif key in own:
                raise duplicate(path + key, own[key], value)
            else:
                own[key] = value
        overridden = set(map(normal_key, own))
        return Value(
            {k: v for k, v in merged.items() if normal_key(k) not in overridden} | own, where
        )

    def _where(self, node: yaml.Node) -> str:
        return (
            f"{self._source}, line {node.start_mark.line + 1}" if self._numbered else self._source
        )


def duplicate(path: str, first: Value, second: Value) -> ConfigError:
    return ConfigError(f"{second.where}: {path}: duplicate key, also at {first.where}. Keep one")
