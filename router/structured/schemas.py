"""Rewrites a JSON schema to say what its author will have meant, in words that llguidance knows."""

from collections.abc import Iterator
from typing import Any

import msgspec

from engine.sampling.grammar import GrammarError
from router.structured import keywords
from router.structured.keywords import Schema, referred_to

_BRANCHES = ("$ref", "anyOf", "oneOf", "allOf")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_BRANCHES[1:])
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = ("description", "title", "$comment")
# An object with one of these may need, or allow, keys that its `properties` do not list.
_OTHER_KEYS = frozenset(
    {"minProperties", "patternProperties", "propertyNames", "unevaluatedProperties", "enum"}
    | {"const", "if", "dependencies", "dependentRequired", "dependentSchemas"}
)
_SHAPES = _OTHER_KEYS | {"properties", "required", "items", "prefixItems"}


def for_llguidance(schema: Schema, is_lenient: bool = False) -> Schema:
    """Returns a copy in which `nullable` allows null, and objects have only the keys they list.

    JSON Schema's default lets a model add keys until its tokens run out. Where two schemas describe
    one object, closing either could shut out the other's keys, so then no object is closed.
    """
    copy = _with_known_keywords(schema, is_lenient)
    nodes = list(_walk(copy))
    may_close = not any(map(_combines, nodes))
    for node in nodes:
        # An object that lists no property at all is one whose keys are not known in advance.
        if may_close and _lists_all_keys(node) and node["properties"]:
            node.setdefault("additionalProperties", False)
        for key in _ANNOTATIONS:
            if isinstance(node.get(key), str):
                del node[key]
        _check_integers(node, is_lenient)
        if node.get("nullable") is True:
            _allow_null(node)
    return copy


def as_arguments(schema: Schema, is_lenient: bool) -> Schema:
    """A tool's arguments are never null, and empty `properties` mean that it takes none."""
    schema = _with_known_keywords(schema, is_lenient)
    schema.pop("nullable", None)
    if _lists_all_keys(schema) and not (schema["properties"] or _combines(schema)):
        schema.setdefault("additionalProperties", False)
    return schema


def _with_known_keywords(schema: Schema, is_lenient: bool) -> Schema:
    copy: Schema = msgspec.json.decode(msgspec.json.encode(schema))
    for node in _walk(copy):
        keywords.rewrite(node, copy, is_lenient)
    return copy


def _walk(root: Schema) -> Iterator[Schema]:
    """Yields each subschema once, those that only a `$ref` leads to included."""
    waiting: list[Any] = [root]
    seen: set[int] = set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict | list) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, list):
            waiting += node
            continue
        yield node
        for key, value in node.items():
            if key in _HOLD_SCHEMAS:
                waiting.append(value)
            elif key in _NAME_SCHEMAS and isinstance(value, dict):
                waiting += value.values()
            elif key == "$ref":
                waiting.append(referred_to(node, root))


def _combines(node: Schema) -> bool:
    branches, every = node.keys() & _BRANCHES, node.get("allOf")
    return bool(
        len(branches) > 1
        or (isinstance(every, list) and len(every) > 1)
        or "oneOf" in node  # Narrowing one branch could let through a value that matches two.
        or (branches and not _SHAPES.isdisjoint(node))
        or (node.get("properties") and node.get("patternProperties"))
    )


def _lists_all_keys(node: Schema) -> bool:
    named, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
        and _OTHER_KEYS.isdisjoint(node)
    )


def _allow_null(node: Schema) -> None:
    """Subschemas stay where they are if they can, since a `$ref` may name one."""
    del node["nullable"]
    if "type" in node:
        types = node["type"] if isinstance(node["type"], list) else [node["type"]]
        node["type"] = types if "null" in types else [*types, "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    others = {key: node.pop(key) for key in ("const", *_BRANCHES) if key in node}
    if others.keys() == {"anyOf"} and isinstance(others["anyOf"], list):
        node["anyOf"] = [*others["anyOf"], {"type": "null"}]
    elif others:
        node["anyOf"] = [others, {"type": "null"}]


def _check_integers(node: Schema, is_lenient: bool) -> None:
    """llguidance holds numbers as doubles, so it would demand a neighbour of a long integer."""
    for key in ("const", "enum"):
        if key in node and (rounded := next(_long_integers(node[key]), None)):
            if not is_lenient:
                raise GrammarError(f"the integer {rounded} in its `{key}` is beyond 2^53")
            del node[key]


def _long_integers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _long_integers(item)
    elif isinstance(value, int) and abs(value) > 1 << 53:
        yield value
