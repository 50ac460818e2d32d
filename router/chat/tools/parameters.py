"""What a tool's schema says of each parameter, for formats that write the values one by one.

A client wrote the schema, so any part of it may be malformed, circular or huge.
"""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
# A branch that still has one of these says more than its other keywords do.
UNRESOLVED = ("$ref", "anyOf", "oneOf", "allOf", "not", "if")
_MAX_STEPS = 128  # This limits the work for one value.
_MAX_ITEMS = 100_000  # This limits the items that are looked at for one tool.


def type_of(value: Any) -> str:
    classes = (str, type(None), bool, int, float, list, dict)
    return TYPES[classes.index(type(value))]


def listed_values(branch: Schema) -> list[Any] | None:
    """Returns all of the branch's values, if it lists them."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    types = ("integer", "number") if branch["type"] == "number" else (branch["type"],)
    return [value for value in values if type_of(value) in types]


class Parameters:
    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._items_left = _MAX_ITEMS
        objects = [branch for branch in self.branches(schema) if branch["type"] == "object"]
        # There are several objects if the arguments as a whole have alternatives.
        self.objects = objects or [{"type": "object"}]

    def schema_of(self, key: str) -> Any:
        named = [listed[key] for each in self.objects if key in (listed := properties(each))]
        found = named or [each.get("additionalProperties") or {} for each in self.objects]
        return found[0] if len(found) == 1 else {"anyOf": found}

    def branches(self, schema: Any) -> list[Schema]:
        """Returns the schema's alternatives, each of one `type`, with references followed."""
        waiting = [schema]
        found: list[Schema] = []
        for _ in range(_MAX_STEPS):
            if not waiting:
                return found
            if (node := waiting.pop()) is False:
                continue
            node = node if isinstance(node, dict) else {}
            self._items_left -= _size(node)
            if self._items_left < 0:
                break
            if (options := self._options(node)) is not None:
                waiting += reversed(options)
                continue
            given = node.get("type", TYPES)
            given = given if isinstance(given, list | tuple) else [given]
            typed = (node | {"type": name} for name in TYPES if name in given)
            found += [branch for branch in typed if listed_values(branch) != []]
        return [{"type": name, "anyOf": [schema]} for name in TYPES]

    def standalone(self, schema: Any) -> Schema:
        """Returns a part of the schema, with all that it refers to."""
        numbers: dict[str, int] = {}
        targets: list[Any] = [schema]

        def moved(node: Any) -> Any:
            if isinstance(node, list):
                return [moved(item) for item in node]
            if not isinstance(node, dict):
                return node
            copy = {key: moved(value) for key, value in node.items()}
            if (target := self._target(node)) is not None:
                if (number := numbers.setdefault(node["$ref"], len(targets))) == len(targets):
                    targets.append(target)
                copy["$ref"] = f"#/$defs/{number}"
            return copy

        top, *others = (moved(target) for target in targets)  # The list grows meanwhile.
        top = top if isinstance(top, dict) else {"allOf": [top]}
        return top | {"$defs": {str(n): each for n, each in enumerate(others, 1)}}

    def _options(self, node: Schema) -> list[Any] | None:
        """Returns the schemas that the node stands for, each with its other keywords."""
        for key in ("$ref", "anyOf", "oneOf", "allOf"):
            options = [self._target(node)] if key == "$ref" else node.get(key)
            if not isinstance(options, list) or not 0 < len(options) < _MAX_STEPS:
                continue
            if None in options or (key == "allOf" and len(options) > 1):
                continue
            rest = {other: value for other, value in node.items() if other != key}
            self._items_left -= sum(_size(rest) + _size(option) for option in options)
            return None if self._items_left < 0 else [_both(rest, option) for option in options]
        return None

    def _target(self, node: Schema) -> Any:
        """Follows a local `$ref`. `referencing` would also step into a string, or by -1."""
        reference = node.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and key.isdecimal() and len(key) < 10:
                target = target[int(key)] if int(key) < len(target) else None
            else:
                target = target.get(key) if isinstance(target, dict) else None
        return target


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def _size(node: Any) -> int:
    values = node.values() if isinstance(node, dict) else ()
    return sum(1 + len(value) if isinstance(value, list | dict) else 1 for value in values)


def _both(outer: Schema, inner: Any) -> Any:
    if not isinstance(inner, dict):
        return inner is not False and outer
    both = outer | inner
    if "properties" in outer and "properties" in inner:
        both["properties"] = properties(outer) | properties(inner)
    if isinstance(outer.get("required"), list) and isinstance(inner.get("required"), list):
        both["required"] = outer["required"] + inner["required"]
    return both
