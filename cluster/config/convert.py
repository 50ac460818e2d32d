"""Converts parsed YAML to the schema's types, with errors that name the line, the key and the fix.

This module reads the spellings that people use, and msgspec checks the types and the bounds.
"""

import json
import re
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from cluster.config import values
from cluster.config.hints import explain_unknown
from cluster.config.schema import FORMATS, ClusterConfig
from cluster.config.values import BadValue
from cluster.config.yaml_reader import MAX_VALUES, Text, duplicate_key, normal_key, parse
from engine.errors import ConfigError, ConfigErrors
from router.config import ApiKeys, TenantConfig


def read_section(
    kind: type, section: dict[Text, Any], errors: ConfigErrors, path: str = ""
) -> dict[str, Any]:
    """Returns those fields of the struct `kind` to which the section gives a value.

    A key that is wrong adds to `errors`, and is taken out of the section.
    """
    hints, prefix = get_type_hints(kind, include_extras=True), f"{path}." if path else ""
    seen: dict[str, Text] = {}
    fields = {}
    for written, value in list(section.items()):
        key, where = normal_key(written), written.where
        try:
            if key in seen:
                raise duplicate_key(prefix + key, seen[key], written)
            seen[key] = written
            if key not in hints:
                known = dict.fromkeys([*_dotted_keys(ClusterConfig), *_dotted_keys(kind, prefix)])
                advice = explain_unknown(key, path, list(known))
                key = re.sub(r"(?<=^api_key)[:= ].*", ":...", key)  # A space may be missing.
                raise ConfigError(f"{where}: {prefix}{key}: {advice}")
            if value is not None:
                fields[key] = _read(hints[key], value, prefix + key, where, errors)
            elif key == "api_key":  # The default would let everyone in.
                wanted = "a key, in quotes if it starts with # or &"
                raise _expected(wanted, value, prefix + key, where)
        except ConfigError as error:
            errors.add(*error.args)
            del section[written]
    return fields


def _read(hint: Any, value: Any, path: str, where: str, errors: ConfigErrors) -> Any:
    if _is_section(hint):
        if not isinstance(value, dict):
            example = f"{path}: {{{hint.__struct_fields__[0]}: ...}}"
            raise _expected(f"keys below it, such as `{example}`", value, path, where)
        return hint(**read_section(hint, value, errors, path))
    if hint == ApiKeys and isinstance(value, list) and value:
        return tuple(_scalar(str, key, path, where) for key in value)
    kind, _ = _unwrapped(hint)
    if get_origin(kind) is dict and _is_section(get_args(kind)[1]):
        return _named_sections(get_args(kind)[1], value, path, where, errors)
    if get_origin(kind) is dict:
        return _mapping(get_args(kind)[1], value, path, where)
    if get_origin(kind) is tuple:
        if isinstance(value, str) and re.fullmatch(r"[\d\s,-]+", value):
            value = value.split(",")
        items = value if isinstance(value, list) else [value]
        if len(items) > MAX_VALUES:
            raise ConfigError(f"{where}: {path}: the limit is {MAX_VALUES:,} values")
        return tuple(_scalar(get_args(kind)[0], item, path, where) for item in items)
    return _scalar(hint, value, path, where)


def _named_sections(
    kind: Any, value: Any, path: str, where: str, errors: ConfigErrors
) -> dict[str, Any]:
    if not isinstance(value, dict):
        example = f"{{NAME: {{{kind.__struct_fields__[0]}: ...}}}}"
        raise _expected(f"a mapping, such as `{example}`", value, path, where)
    sections = {}
    for name, section in value.items():
        with errors.catching():
            try:
                values.name(name)
            except BadValue as error:
                raise ConfigError(f"{name.where}: {path}: a name has {error}") from None
            given = {} if section is None else section
            sections[str(name)] = _read(kind, given, f"{path}.{name}", name.where, errors)
    return sections


def _mapping(item_hint: Any, value: Any, path: str, where: str) -> dict[str, Any]:
    if item_hint is Any and isinstance(value, str):  # vLLM takes hf_overrides as a JSON string.
        value = parse(str(value), where)
    if not isinstance(value, dict):
        raise _expected("a mapping, such as `{NAME: value}`", value, path, where)
    if item_hint is Any:
        return dict(_free_form(value))
    return {
        str(key): _scalar(item_hint, item, f"{path}.{key}", key.where)
        for key, item in value.items()
    }


def _scalar(hint: Any, value: Any, path: str, where: str) -> Any:
    kind, extra = _unwrapped(hint)
    if not isinstance(value, str):
        raise _expected(_described(hint), value, path, where)
    text = str(value) if "\n" in value else value.strip()
    if extra.get("auto") and text.lower() == "auto":
        return None
    try:
        if "format" in extra:
            return msgspec.convert(FORMATS[extra["format"]](text), hint)
        if get_origin(kind) is Literal:
            return values.choice(*get_args(kind))(text)
        read = {int: values.whole_number, float: float, bool: values.flag, str: values.text}[kind]
        return msgspec.convert(read(text), hint)
    except (BadValue, ValueError) as error:
        wanted = str(error) if isinstance(error, BadValue) else _described(hint)
        prefix = "auto, or " if extra.get("auto") else ""
        raise _expected(prefix + wanted, value, path, where) from None


def _unwrapped(hint: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the type inside `Annotated` and `| None`, and the `extra` of its annotations."""
    extra: dict[str, Any] = {}
    while get_origin(hint) in (Annotated, Union, UnionType):
        for meta in getattr(hint, "__metadata__", ()):
            extra |= meta.extra or {}
        hint = get_args(hint)[0]
    return hint, extra


def _described(hint: Any) -> str:
    if hint == ApiKeys:
        return "a key, or a list of at least one"
    schema = msgspec.json.schema(hint)
    schema = schema.get("anyOf", [schema])[0]
    noun = "a whole number" if schema.get("type") == "integer" else "a number"
    if "exclusiveMinimum" in schema:
        return (
            f"{noun} above {schema['exclusiveMinimum']} and below {schema['exclusiveMaximum']:.0f}"
        )
    if "maximum" in schema:
        return f"{noun} from {schema['minimum']} to {schema['maximum']}"
    if "minimum" in schema:
        return f"{noun}, {schema['minimum']} or more"
    return "a single value"


def _expected(wanted: str, value: Any, path: str, where: str) -> ConfigError:
    shapes = {list: "a list", dict: "a mapping", type(None): "nothing"}
    key = path.rpartition(".")[2]
    is_tenant = path.startswith("router.tenants") and key not in TenantConfig.__struct_fields__
    may_be_key = key == "api_key" or is_tenant  # As in `tenants: {NAME: KEY}`.
    found = shapes.get(type(value)) or ("other text" if may_be_key else repr(value)[:80])
    return ConfigError(f"{where}: {path}: expected {wanted}, but found {found}")


def _free_form(value: Any) -> Any:
    """Where the schema gives no type, an unquoted number or boolean is one, as in JSON."""
    if isinstance(value, dict):
        return {str(key): _free_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_free_form(item) for item in value]
    if value is None:
        return None
    try:
        return str(value) if value.is_quoted else json.loads(value.lower())
    except ValueError:
        return str(value)


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, msgspec.Struct)


def _dotted_keys(kind: type, prefix: str = "") -> Iterator[str]:
    for key, hint in get_type_hints(kind).items():
        yield prefix + key
        if _is_section(hint):
            yield from _dotted_keys(hint, f"{prefix}{key}.")
