"""What a tool's schema says of each parameter, for formats that write the values one by one.

A client wrote the schema, so any part of it may be malformed, circular or huge.
"""

import json
from collections.abc import Callable
from typing import Any

from router.structured.keywords import referred_to

Schema = dict[str, Any]

TYPES = ("string", "null", "boolean", "integer", "number", "array", "object")
# A branch that still has one of these says more than its other keywords do.
UNRESOLVED = ("$ref", "anyOf", "oneOf", "allOf", "not", "if")
_MAX_STEPS = 128  # This limits the work for one value.
_ITEMS_PER_STEP = 100  # A step takes as long as looking at this many keys or listed values.
_ITEMS_PER_OPTION = 20
_READ_IN_FULL = ("$ref", "type", "enum", "properties", "required")
_CLASSES = dict(zip(TYPES, (str, type(None), bool, int, float, list, dict), strict=True))


class Budget:
    """The keys and values that may still be looked at, in all of a request's schemas."""

    def __init__(self, items: int) -> None:
        self._items_left = items

    def spend(self, items: int) -> bool:
        """Returns whether there were enough."""
        self._items_left -= items
        return self._items_left >= 0


def listed_values(branch: Schema) -> list[Any] | None:
    """Returns all of the branch's values, if it lists them."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    classes = (int, float) if branch["type"] == "number" else (_CLASSES[branch["type"]],)
    return [value for value in values if type(value) in classes]


class Parameters:
    def __init__(self, schema: Schema, budget: Budget) -> None:
        self._root, self._budget = schema, budget
        objects = [branch for branch in self.branches(schema) if branch["type"] == "object"]
        # There are several objects if the arguments as a whole have alternatives.
        self.objects = objects or [{"type": "object"}]

    def lists(self, key: str) -> bool:
        return any(key in properties(each) for each in self.objects)

    def schema_of(self, key: str) -> Any:
        named = [listed[key] for each in self.objects if key in (listed := properties(each))]
        found = named or [each.get("additionalProperties") or {} for each in self.objects]
        return found[0] if len(found) == 1 else {"anyOf": found}

    def branches(self, schema: Any) -> list[Schema]:
        """Returns the schema's alternatives, each of one `type`, with references followed.

        A schema that takes too much work to follow may have any type.
        """
        waiting = [schema]
        found: list[Schema] = []
        for _ in range(_MAX_STEPS):
            if not waiting:
                return found
            if (node := waiting.pop()) is False:
                continue
            node = node if isinstance(node, dict) else {}
            if not self._budget.spend(_ITEMS_PER_STEP + _size(node)):
                break
            if (options := self._options(node)) is not None:
                waiting += reversed(options)
                continue
            given = node.get("type", TYPES)
            given = given if isinstance(given, list | tuple) else [given]
            names = [name for name in TYPES if name in given]
            if not self._budget.spend(len(names) * (_ITEMS_PER_OPTION + _size(node))):
                break
            typed = (node | {"type": name} for name in names)
            found += [branch for branch in typed if listed_values(branch) != []]
        return [{"type": name, "anyOf": [schema]} for name in TYPES]

    def standalone(self, schema: Any, spend_chars: Callable[[int], None]) -> Schema:
        """Returns a part of the schema, with all that it refers to.

        Targets may contain one another, so `spend_chars` hears of each before it is copied.
        """
        numbers: dict[int, int] = {}  # References that are spelt differently may share a target.
        targets: list[Any] = [schema]

        def moved(node: Any) -> Any:
            if isinstance(node, list):
                return [moved(item) for item in node]
            if not isinstance(node, dict):
                return node
            copy = {key: moved(value) for key, value in node.items()}
            if (target := referred_to(node, self._root)) is not None:
                if (number := numbers.setdefault(id(target), len(targets))) == len(targets):
                    targets.append(target)
                copy["$ref"] = f"#/$defs/{number}"
            return copy

        copies = []
        for target in targets:  # The list grows meanwhile.
            spend_chars(len(json.dumps(target)))
            copies.append(moved(target))
        top, *others = copies
        top = top if isinstance(top, dict) else {"allOf": [top]}
        return top | {"$defs": {str(n): each for n, each in enumerate(others, 1)}}

    def _options(self, node: Schema) -> list[Any] | None:
        """Returns the schemas that the node stands for, each with its other keywords."""
        if node.get("nullable") is True:
            return [node | {"nullable": False}, {"type": "null"}]
        for key in ("$ref", "anyOf", "oneOf", "allOf"):
            options = [referred_to(node, self._root)] if key == "$ref" else node.get(key)
            if not isinstance(options, list) or not 0 < len(options) < _MAX_STEPS:
                continue
            if None in options or (key == "allOf" and len(options) > 1):
                continue
            rest = {other: value for other, value in node.items() if other != key}
            items = len(options) * (_ITEMS_PER_OPTION + _size(rest)) + sum(map(_size, options))
            return (
                [_both(rest, option) for option in options] if self._budget.spend(items) else None
            )
        return None


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def _size(node: Any) -> int:
    """Returns the items that one step looks at. Counting them must not take as long."""
    if not isinstance(node, dict):
        return 0
    values = map(node.get, _READ_IN_FULL)
    return len(node) + sum(len(value) for value in values if isinstance(value, (str, list, dict)))


def _both(outer: Schema, inner: Any) -> Any:
    if not isinstance(inner, dict):
        return inner is not False and outer
    both = outer | inner
    if "properties" in outer and "properties" in inner:
        both["properties"] = properties(outer) | properties(inner)
    if isinstance(outer.get("required"), list) and isinstance(inner.get("required"), list):
        both["required"] = outer["required"] + inner["required"]
    return both
