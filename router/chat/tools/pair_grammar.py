"""From a tool's schema to the grammar of its keys and unquoted values."""

import re
from typing import Any

from router.chat.tools.base import Tool
from router.chat.tools.pair_syntax import PairSyntax
from router.chat.tools.parameters import (
    TYPES,
    UNRESOLVED,
    Budget,
    Parameters,
    Schema,
    listed_values,
    properties,
)
from router.chat.tools.unquoted import is_quoted, spell
from router.errors import ApiError
from router.structured.lark import Lark, literal

_OBJECT_RULES = (
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "enum", "const"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
)
_WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_BRACKETS = {"array": r"\[", "object": r"\{"}
_ANY = r"/(?s:.*)/"
# Each parameter carries its own copy of what it refers to, so a small schema can ask for gigabytes.
_MAX_CHARS = 2 << 20
_LEAST_CHARS_PER_PAIR = 256
_MAX_LOOKUP_ITEMS = 4_000_000


class PairGrammar:
    """An instance serves one request, and limits the size of its grammar."""

    def __init__(self, lark: Lark, syntax: PairSyntax) -> None:
        self._lark, self._syntax = lark, syntax
        self._chars, self._lookups = Budget(_MAX_CHARS), Budget(_MAX_LOOKUP_ITEMS)

    def of(self, tool: Tool) -> str:
        """Returns an expression for the tool's pairs, in the schema's order."""
        parameters = Parameters(tool.parameters, self._lookups)
        objects = (self._object(tool, parameters, each) for each in parameters.objects)
        return self._lark.rule(" | ".join(objects))

    def _object(self, tool: Tool, parameters: Parameters, schema: Schema) -> str:
        _refuse(tool, schema, UNRESOLVED + _OBJECT_RULES)
        given = schema.get("required")
        given = given if isinstance(given, list) else []
        required = dict.fromkeys(key for key in given if isinstance(key, str))
        others = schema.get("additionalProperties", "properties" not in schema)
        listed = properties(schema)
        listed = listed | {key: others or {} for key in required if key not in listed}
        self._spend(sum(map(len, listed)))
        pairs = [
            self._pair(literal(key), self._value(tool, parameters, value))
            + ("" if key in required else "?")
            for key, value in listed.items()
            if value is not False
        ]
        if others is not False:
            taken = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
            key = self._lark.lexeme(rf"/[^<>\s]([^<>\n]*[^<>\s])?/{taken}")
            pairs.append(self._pair(key, self._value(tool, parameters, others)) + "*")
        return " ".join(pairs) or '""'

    def _pair(self, key: str, value: str) -> str:
        s, markers = self._syntax, self._lark.markers
        self._spend(_LEAST_CHARS_PER_PAIR)
        between = markers(s.key_closing, *s.before_value, s.padding)
        return f"({markers(s.key_opening)} {key} {between} ({value}) {markers(s.line_end)})"

    def _value(self, tool: Tool, parameters: Parameters, schema: Any) -> str:
        """Returns an expression for a value and the marker that closes it."""
        branches = parameters.branches(schema)
        if not any(each["type"] in ("string", *_WORDS) for each in branches):
            return self._json(tool, parameters.standalone(schema, self._spend))
        texts: list[str] = []
        options: list[str] = []
        # Any text is some value then, and JSON beside it would bind nothing.
        is_free = {each["type"] for each in branches} == set(TYPES) and not any(
            key in each for each in branches for key in ("properties", "required", "items")
        )
        for branch in branches:
            kind = branch["type"]
            _refuse(tool, branch, UNRESOLVED)
            if values := listed_values(branch) or _WORDS.get(kind):
                spellings = (spell(v, python) for v in values for python in self._spellings())
                texts += map(literal, dict.fromkeys(spellings))
            elif kind == "string" and not (tool.is_strict and is_quoted(branch)):
                texts.append(self._string(tool, branch, [] if is_free else branches))
            elif not is_free or kind == "string":
                options.append(self._json(tool, parameters.standalone(branch, self._spend)))
            self._spend(len(str(values)))
        return " | ".join([*options, self._unquoted(texts)] if texts else options)

    def _spellings(self) -> tuple[bool, ...]:
        return False, self._syntax.is_python

    def _json(self, tool: Tool, schema: Schema) -> str:
        s = self._syntax
        value = self._lark.json(schema, not tool.is_strict)
        return f"{value} {self._lark.markers(s.padding, s.value_closing)}"

    def _string(self, tool: Tool, branch: Schema, siblings: list[Schema]) -> str:
        least, most = (branch.get(key) for key in ("minLength", "maxLength"))
        least, most = least if _is_count(least) else 0, most if _is_count(most) else ""
        rules = [f"/(?s:.{{{least},{most}}})/"]
        if isinstance(pattern := branch.get("pattern"), str):
            self._spend(len(pattern))
            if searched := _searched(pattern):
                rules.append(self._lark.regex(searched))
            else:
                _refuse(tool, branch, ("pattern",))
        # The parser would take these for a sibling's value, which its schema has to bind.
        starts = {_BRACKETS[each["type"]] for each in siblings if each["type"] in _BRACKETS}
        rules += [rf"~/\s*{start}(?s:.*)/" for start in sorted(starts)]
        return f"({' & '.join(rules)})"

    def _unquoted(self, texts: list[str]) -> str:
        """A value and its ending are one lexeme, since the lexer cannot go back to the ending."""
        s, lark = self._syntax, self._lark
        text = f"(({' | '.join(texts)}) & ~({_ANY} {literal(s.value_closing)} {_ANY}))"
        if lark.is_token(s.value_closing):
            return f"{lark.lexeme(f'{text} {literal(s.padding)}')} {lark.marker(s.value_closing)}"
        return lark.lexeme(f"{text} {literal(s.padding + s.value_closing)}")

    def _spend(self, chars: int) -> None:
        if not self._chars.spend(chars):
            raise ApiError(400, "`tools` is too large to be enforced.", "tools")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _searched(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in the text. None means no lexeme can match it."""
    if re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern):
        return None
    # The pattern's escapes and classes are blanked, so that only its structure is left.
    skeleton = re.sub(r"\\.|\[(\\.|[^\]\\[])*\]", lambda m: "_" * len(m[0]), pattern, flags=re.S)
    alternatives, depth, start = [], 0, 0
    for at, char in enumerate(skeleton + "|"):
        depth += (char == "(") - (char == ")")
        if depth < 0 or char == "\\":
            return None
        if char == "|" and depth == 0:
            is_first = skeleton[start:at].startswith("^")
            is_last = skeleton[start:at].endswith("$")
            inner = slice(start + 1 if is_first else start, at - 1 if is_last else at)
            if "^" in skeleton[inner] or "$" in skeleton[inner]:
                return None
            before, after = ("" if is_tied else "(?s:.*)" for is_tied in (is_first, is_last))
            alternatives.append(f"{before}(?:{pattern[inner]}){after}")
            start = at + 1
    return None if depth else "|".join(alternatives)


def _refuse(tool: Tool, schema: Schema, keywords: tuple[str, ...]) -> None:
    """A tool that is not strict has these keywords passed over."""
    if tool.is_strict and (found := [keyword for keyword in keywords if keyword in schema]):
        message = (
            f"`tools` cannot be enforced: this model writes arguments as bare text, which the"
            f" `{found[0]}` in {tool.name[:100]!r} cannot bind. Leave it out, or `strict`."
        )
        raise ApiError(400, message, "tools", "invalid_grammar")
