"""From a tool's schema to the grammar of its arguments in a notation of literals.

A value that the notation cannot hold to its schema is written as JSON, which the reader takes too.
"""

import json
from typing import Any, NamedTuple

from router.chat.tools.base import Tool
from router.chat.tools.formats.argument_grammar import (
    OBJECT_RULES,
    WORDS,
    ArgumentGrammar,
    Member,
    count_in,
    has_hard_pattern,
)
from router.chat.tools.formats.literals.notation import BARE_KEY, Notation
from router.chat.tools.parameters import UNRESOLVED, Parameters, Schema, listed_values, properties
from router.structured.lark import Lark, literal

# In a strict tool, a value that has one of its type's keywords is written as JSON.
_JSON_ONLY = {
    "object": OBJECT_RULES,
    "array": ("contains", "uniqueItems", "unevaluatedItems"),
    "string": ("format",),
}
_STRING_RULES = ("minLength", "maxLength", "pattern")
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_NO_ESCAPES = r"/[^'\\\n]*/"
# llguidance compiles rules by recursion, and a long chain of them overflows its stack. So a value
# that lies deeper than this is JSON, which also ends a schema that contains itself.
_MAX_DEPTH = 8
_LEAST_CHARS_PER_VALUE = 64


class _Place(NamedTuple):
    tool: Tool
    parameters: Parameters
    # This has the tool's rules so far, by the id of a schema and its depth. Each schema is kept
    # beside its rule, so that no other object can take over its id.
    rules: dict[tuple[int, int], tuple[Any, str]]
    depth: int = 0


class _Run(NamedTuple):
    """Some neighbouring members of an object, with a comma between any two that are written."""

    leading: str  # This matches them if no member came before, and at least one is written.
    following: str  # This matches them after another member.
    is_optional: bool


class LiteralGrammar(ArgumentGrammar):
    def __init__(self, lark: Lark, notation: Notation) -> None:
        super().__init__(lark)
        self._notation = notation

    def _arguments(
        self, tool: Tool, parameters: Parameters, members: list[Member], others: Any
    ) -> str:
        return self._object(_Place(tool, parameters, {}), members, others)

    def _value(self, outer: _Place, schema: Any) -> str:
        place = outer._replace(depth=outer.depth + 1)
        if (key := (id(schema), place.depth)) not in place.rules:
            place.rules[key] = schema, self._lark.rule(self._options(place, schema))
        return place.rules[key][1]

    def _options(self, place: _Place, schema: Any) -> str:
        branches = place.parameters.branches(schema) if place.depth <= _MAX_DEPTH else []
        is_unresolved = any(key in branch for branch in branches for key in UNRESOLVED)
        if not branches or (place.tool.is_strict and is_unresolved):
            return self._json(place.tool, place.parameters, schema)
        return " | ".join(self._branch(place, branch) for branch in branches)

    def _branch(self, place: _Place, branch: Schema) -> str:
        kind, values = branch["type"], listed_values(branch)
        self._spend(_LEAST_CHARS_PER_VALUE + len(str(values)))
        is_hard = has_hard_pattern(branch) or any(key in branch for key in _JSON_ONLY.get(kind, ()))
        own = "" if place.tool.is_strict and is_hard else self._in_notation(place, branch, values)
        # A Python string may as well have double quotes, and then it is JSON.
        if own and (kind != "string" or self._notation.raw_quote):
            return own
        return " | ".join(filter(None, [own, self._json(place.tool, place.parameters, branch)]))

    def _in_notation(self, place: _Place, branch: Schema, values: list[Any] | None) -> str:
        """Returns nothing for a value that the notation writes as JSON does."""
        kind, n, lark = branch["type"], self._notation, self._lark
        if kind in WORDS:
            words = (spell(v) for v in values or WORDS[kind] for spell in (n.value, json.dumps))
            return lark.one_of([*dict.fromkeys(words)])
        if kind == "string":
            return self._string(branch, values)
        if values or not n.raw_quote:
            return ""
        if kind == "object":
            others = branch.get("additionalProperties", not properties(branch))
            return f'"{{" {self._object(place, self._members(branch, others), others)} "}}"'
        return self._array(place, branch) if kind == "array" else ""

    def _string(self, branch: Schema, values: list[str] | None) -> str:
        n, lark = self._notation, self._lark
        if n.raw_quote:
            texts = " | ".join(map(literal, values or ())) or " & ".join(self._text_rules(branch))
            return f"{lark.marker(n.raw_quote)} {lark.closed_by(texts, n.raw_quote)}"
        if values:
            return lark.one_of([*map(n.value, values)])
        if not any(key in branch for key in _STRING_RULES):
            return _PYTHON_STRING
        # The rules are about the text without its escapes, so a text that needs some is JSON.
        unescaped = " & ".join([*self._text_rules(branch), _NO_ESCAPES])
        return lark.lexeme(f"/'/ ({unescaped}) /'/")

    def _array(self, place: _Place, branch: Schema) -> str:
        items = branch.get("items", True)
        least, most = count_in(branch, "minItems") or 0, count_in(branch, "maxItems")
        is_tuple = "prefixItems" in branch or isinstance(items, list)
        if is_tuple or items is False or (most is not None and most < max(least, 1)):
            return ""
        item = self._value(place, items)
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({literal(self._notation.comma)} {item}){counts}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, place: _Place, members: list[Member], others: Any) -> str:
        """Returns an expression for what stands between an object's brackets."""
        n, lark = self._notation, self._lark
        comma = literal(n.comma)
        if n.sorts_keys:
            members = sorted(members, key=lambda member: member.key.lower())
        runs = []
        for key, schema, is_required in members:
            if schema is not False:
                pair = lark.rule(f"{lark.marker(n.key(key))} {self._value(place, schema)}")
                following = f"{comma} {pair}" if is_required else f"({comma} {pair})?"
                runs.append(_Run(pair, following, not is_required))
        if others is not False:
            taken = " | ".join(literal(n.key(member.key)) for member in members)
            any_key = f"(/{BARE_KEY}/ {literal(n.assignment)})"
            other_key = lark.lexeme(f"{any_key} & ~({taken})" if taken else any_key)
            pair = f"{other_key} {self._value(place, others)}"
            runs.append(_Run(f"{pair} ({comma} {pair})*", f"({comma} {pair})*", True))
        if not runs:
            return '""'
        whole = self._joined(runs)
        return f"({whole.leading})?" if whole.is_optional else whole.leading

    def _joined(self, runs: list[_Run]) -> _Run:
        """The runs are joined by halves, so that no chain of rules grows long."""
        if len(runs) == 1:
            return runs[0]
        left, right = self._joined(runs[: len(runs) // 2]), self._joined(runs[len(runs) // 2 :])
        leading = f"{left.leading} {right.following}"
        return _Run(
            self._lark.rule(f"{leading} | {right.leading}" if left.is_optional else leading),
            self._lark.rule(f"{left.following} {right.following}"),
            left.is_optional and right.is_optional,
        )
