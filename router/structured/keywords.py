"""Says in other words what pydantic and zod write with keywords that llguidance lacks.

A rewrite may allow fewer values than the original, but never more.
"""

import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ENFORCED_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
# zod writes these beside a format that demands the same.
_IMPLIED_LOOK_AHEADS = {
    "email": (r"(?!\.)", r"(?!.*\.\.)"),
    "duration": (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"),
}
_LEADING_LOOK_AHEAD = re.compile(r"\^\(\?=((?:\\.|[^()\\])*+)\)")
_MAX_LOOK_AHEADS, _MAX_TAGS = 8, 16
_LITERAL_KEYS = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")


def rewrite(node: Schema, root: Schema, is_lenient: bool) -> None:
    """Changes one subschema in place. A lenient one loses a pattern that cannot be enforced."""
    _rewrite_format(node)
    _rewrite_look_around(node, is_lenient)
    _rewrite_property_names(node, root)
    _list_literal_keys(node, root)
    _rewrite_tagged_union(node, root)


def referred_to(node: Schema, root: Schema) -> Any:
    """Follows a local `$ref`. `referencing` would also step into a string, or by -1."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and len(key) < 10:
            target = target[int(key)] if int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, dict) else None
    return target


def _resolved(node: Any, root: Schema) -> Any:
    return referred_to(node, root) if isinstance(node, dict) and node.keys() == {"$ref"} else node


def _shared(node: Any, root: Schema) -> Schema:
    """Returns a reference to a subschema, since copies within copies would grow exponentially."""
    if not isinstance(root.get("x-shared"), list):
        root["x-shared"] = []
    root["x-shared"].append(node)
    return {"$ref": f"#/x-shared/{len(root['x-shared']) - 1}"}


def _rewrite_format(node: Schema) -> None:
    """By the standard, a format that a validator does not know restricts nothing."""
    name = node.get("format")
    if not isinstance(name, str) or name in _ENFORCED_FORMATS:
        return
    del node["format"]
    if re.fullmatch("uuid[1-8]", name):
        node["format"] = "uuid"
        node.setdefault("pattern", f"^.{{14}}{name[-1]}.{{4}}[89ab]")


def _rewrite_look_around(node: Schema, is_lenient: bool) -> None:
    if isinstance(options := node.get("anyOf"), list):  # A Decimal is a number, or such a string.
        node["anyOf"] = [each for each in options if not _is_decimal_text(each, options)]
    if not _looks_around(node):
        return
    pattern, further = node.pop("pattern"), list[Schema]()
    for implied in _IMPLIED_LOOK_AHEADS.get(str(node.get("format")), ()):
        pattern = pattern.replace(implied, "")
    while len(further) < _MAX_LOOK_AHEADS and (found := _LEADING_LOOK_AHEAD.match(pattern)):
        further.append({"pattern": f"^(?:{found[1]})"})
        pattern = f"^{pattern[found.end() :]}"
    if further and isinstance(every := node.setdefault("allOf", []), list):
        every += further
    if not (is_lenient and _LOOK_AROUND.search(pattern)):
        node["pattern"] = pattern


def _looks_around(node: Any) -> bool:
    pattern = node.get("pattern") if isinstance(node, dict) else None
    return isinstance(pattern, str) and bool(_LOOK_AROUND.search(pattern))


def _is_decimal_text(option: Any, options: list[Any]) -> bool:
    first = options[0]
    is_number = isinstance(first, dict) and first.get("type") == "number" and option is not first
    return is_number and _looks_around(option)


def _rewrite_property_names(node: Schema, root: Schema) -> None:
    names = _resolved(node.get("propertyNames"), root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    values = node.get("additionalProperties", {})
    if rules and (node.get("properties") or node.get("patternProperties") or values is False):
        return
    match rules:
        case {"enum": [*keys], **others} if not others and all(isinstance(k, str) for k in keys):
            named = dict.fromkeys(keys, _shared(values, root))
            node |= {"properties": named, "additionalProperties": False}
        case {"pattern": str(pattern), **others} if not others:
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules and rules.keys() <= {"minLength", "maxLength"}:
            pattern = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case _ if rules:
            return
    del node["propertyNames"]


def _list_literal_keys(node: Schema, root: Schema) -> None:
    """llguidance would begin a further key after the last one that such a pattern allows."""
    patterns, named = node.get("patternProperties"), node.get("properties", {})
    if not (isinstance(patterns, dict) and isinstance(named, dict)):
        return
    for pattern in list(patterns):
        if found := _LITERAL_KEYS.fullmatch(pattern):
            values = _shared(patterns.pop(pattern), root)
            for key in (found[1] or found[2]).split("|"):
                named[key] = {"allOf": [named[key], values]} if key in named else values
            node["properties"] = named
    if not patterns:
        del node["patternProperties"]


def _rewrite_tagged_union(node: Schema, root: Schema) -> None:
    """pydantic does not require a tag that has a default, but cannot read the union without it."""
    match node:
        case {"oneOf": [*options], "discriminator": {"propertyName": str(tag)}} if (
            "anyOf" not in node
        ):
            objects, values = [_resolved(each, root) for each in options], list[Any]()
        case _:
            return
    for each in objects:
        if not (isinstance(each, dict) and isinstance(each.get("required", []), list)):
            return
        match each.get("type"), _resolved(_member(each.get("properties"), tag), root):
            case "object", {"const": value}:
                values.append(value)
            case "object", {"enum": list(listed)} if len(listed) <= _MAX_TAGS:
                values += listed
            case _:
                return
    if len(set(map(repr, values))) == len(values):
        for each in objects:
            if tag not in each.setdefault("required", []):
                each["required"].append(tag)
        node["anyOf"] = node.pop("oneOf")


def _member(mapping: Any, key: str) -> Any:
    return mapping.get(key) if isinstance(mapping, dict) else None
