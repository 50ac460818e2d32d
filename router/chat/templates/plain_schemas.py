"""Tools for a template that walks through their schemas, and knows only the plainest keywords.

Gemma 4's and gpt-oss's templates show nothing behind a `$ref` or an `anyOf`, which is how pydantic
writes every nested or optional parameter. This changes only what the model reads. The grammar
follows the client's own schema.
"""

from typing import Any

import msgspec

from router.chat.tools.parameters import Budget, Parameters, Schema, properties
from router.client_json import Json

_MAX_DEPTH = 8
_MAX_LOOKUP_ITEMS = 2_000_000
_MAX_CHARS = 4 << 20  # Each use of a reference gets a copy, so a small schema could fill gigabytes.


def with_plain_schemas(tools: list[Json]) -> list[Json]:
    lookups, chars = Budget(_MAX_LOOKUP_ITEMS), Budget(_MAX_CHARS)
    plain = []
    for tool in tools:
        function = {"description": ""} | tool["function"]  # gpt-oss's template fails without one.
        schema = function["parameters"]
        function["parameters"] = _plain(schema, Parameters(schema, lookups), chars, ())
        plain.append(tool | {"function": function})
    return plain


def _plain(schema: Any, root: Parameters, chars: Budget, path: tuple[int, ...]) -> Schema:
    """A schema stays as it is if it allows several types, or lies too deep or within itself."""
    if not isinstance(schema, dict):
        return {}
    may_expand = len(path) < _MAX_DEPTH and id(schema) not in path and chars.spend(0)
    branches = root.branches(schema) if may_expand else []
    types = {branch["type"] for branch in branches}
    implied = ("null", "integer") if "number" in types else ("null",)
    typed = [branch for branch in branches if branch["type"] not in implied]
    if len(typed) != 1 or not chars.spend(len(msgspec.json.encode(typed[0]))):
        return _with_text_default(schema)
    node, path = dict(typed[0]), (*path, id(schema))
    if "null" in types:
        node["nullable"] = True
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if listed := properties(node):
        node["properties"] = {key: _plain(each, root, chars, path) for key, each in listed.items()}
    if isinstance(node.get("items"), dict):
        node["items"] = _plain(node["items"], root, chars, path)
    return _with_text_default(node)


def _with_text_default(schema: Schema) -> Schema:
    """gpt-oss's template joins the default of a choice to a string, whatever its type is."""
    if isinstance(schema.get("default", ""), str) or not schema.keys() & {"enum", "oneOf"}:
        return schema
    return schema | {"default": msgspec.json.encode(schema["default"]).decode()}
