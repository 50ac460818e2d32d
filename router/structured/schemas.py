"""Narrows a JSON schema to what its author will have meant."""

import copy
from collections.abc import Iterator
from typing import Any

_HOLD_SCHEMAS = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = frozenset(["$ref", "anyOf", "oneOf", "allOf"])
_OBJECT_RULES = frozenset(["properties", "required", "minProperties", "patternProperties"])


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """An object that lists its properties gets no others, unless the schema allows them by name.

    JSON Schema's default lets a model add keys until its tokens run out. Every value that the
    result accepts, the original accepts too. Where two schemas describe one object, closing either
    could shut out the other's keys, so such a schema is left as it is.
    """
    schema = copy.deepcopy(schema)
    nodes = list(_walk(schema))
    if any(_combines(node) for node in nodes):
        return schema
    for node in nodes:
        named, required = node.get("properties"), node.get("required", [])
        if (
            isinstance(named, dict)
            and isinstance(required, list)
            and all(isinstance(name, str) and name in named for name in required)
            and node.keys().isdisjoint(("minProperties", "patternProperties", "enum", "const"))
        ):
            node.setdefault("additionalProperties", False)
    return schema


def _combines(node: dict[str, Any]) -> bool:
    branches, every = _BRANCHES & node.keys(), node.get("allOf")
    is_several = len(branches) > 1 or (isinstance(every, list) and len(every) > 1)
    # Narrowing one branch of a oneOf could let through a value that matches two.
    return is_several or "oneOf" in node or bool(branches and _OBJECT_RULES & node.keys())


def _walk(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _walk(item)
    elif isinstance(node, dict):
        yield node
        for key in _HOLD_SCHEMAS:
            yield from _walk(node.get(key))
        for key in _NAME_SCHEMAS:
            if isinstance(named := node.get(key), dict):
                yield from _walk(list(named.values()))
