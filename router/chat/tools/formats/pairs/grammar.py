"""From a tool's schema to the grammar of its keys and unquoted values."""

from typing import Any

from router.chat.tools.base import Tool
from router.chat.tools.formats.argument_grammar import (
    WORDS,
    ArgumentGrammar,
    Member,
    has_hard_pattern,
    refuse,
)
from router.chat.tools.formats.pairs.syntax import PairSyntax
from router.chat.tools.parameters import TYPES, UNRESOLVED, Parameters, Schema, listed_values
from router.chat.tools.unquoted import is_quoted, spell
from router.structured.lark import Lark, literal

_BRACKETS = {"array": r"\[", "object": r"\{"}


class PairGrammar(ArgumentGrammar):
    """The pairs come in the schema's order."""

    def __init__(self, lark: Lark, syntax: PairSyntax) -> None:
        super().__init__(lark)
        self._syntax = syntax

    def _arguments(
        self, tool: Tool, parameters: Parameters, members: list[Member], others: Any
    ) -> str:
        s = self._syntax
        keys = [literal(s.quoted(member.key)) for member in members]
        pairs = [
            self._pair(key, self._value(tool, parameters, member.schema))
            + ("" if member.is_required else "?")
            for key, member in zip(keys, members, strict=True)
            if member.schema is not False
        ]
        if others is not False:
            taken = f" & ~({' | '.join(keys)})" if keys else ""
            banned = "<>\"'" if s.quote else "<>"
            any_key = s.quoted(rf"[^{banned}\s]([^{banned}\n]*[^{banned}\s])?")
            key = self._lark.lexeme(f"/{any_key}/{taken}")
            pairs.append(self._pair(key, self._value(tool, parameters, others)) + "*")
        return " ".join(pairs) or '""'

    def _pair(self, key: str, value: str) -> str:
        s, markers = self._syntax, self._lark.markers
        return f"({markers(s.key_opening)} {key} {value} {markers(s.line_end)})"

    def _value(self, tool: Tool, parameters: Parameters, schema: Any) -> str:
        """Returns an expression for all from a key's end through the marker after its value."""
        s, markers = self._syntax, self._lark.markers
        branches = parameters.branches(schema)
        if not any(each["type"] in ("string", *WORDS) for each in branches):
            return f"{markers(*s.after_key(False))} {self._closed_json(tool, parameters, schema)}"
        strings, words, options = self._alternatives(tool, parameters, branches)
        if s.string_attribute:
            kinds = {True: self._unquoted(strings), False: options + self._unquoted(words)}
        else:
            kinds = {False: options + self._unquoted(strings + words)}
        written = (
            f"{markers(*s.after_key(is_string))} ({' | '.join(values)})"
            for is_string, values in kinds.items()
            if values
        )
        return f"({' | '.join(written)})"

    def _alternatives(
        self, tool: Tool, parameters: Parameters, branches: list[Schema]
    ) -> tuple[list[str], list[str], list[str]]:
        """Returns the lexemes of the strings, those of other bare texts, and the JSON values."""
        strings: list[str] = []
        words: list[str] = []
        options: list[str] = []
        is_declared = bool(self._syntax.string_attribute)
        # Any text is some value then, and JSON beside it would bind nothing.
        is_free = {each["type"] for each in branches} == set(TYPES) and not any(
            key in each for each in branches for key in ("properties", "required", "items")
        )
        siblings = [] if is_free or is_declared else branches
        for branch in branches:
            kind = branch["type"]
            refuse(tool, branch, UNRESOLVED)
            if values := listed_values(branch) or WORDS.get(kind):
                dialects = (False, self._syntax.is_python)
                spellings = dict.fromkeys(spell(v, python) for v in values for python in dialects)
                (strings if kind == "string" else words).extend(map(literal, spellings))
            elif kind == "string" and not (tool.is_strict and is_quoted(branch)):
                strings.append(self._string(tool, branch, siblings))
            elif is_declared or not is_free or kind == "string":
                options.append(self._closed_json(tool, parameters, branch))
            self._spend(len(str(values)))
        return strings, words, options

    def _closed_json(self, tool: Tool, parameters: Parameters, schema: Any) -> str:
        closing = self._lark.markers(self._syntax.padding, self._syntax.value_closing)
        return f"{self._json(tool, parameters, schema)} {closing}"

    def _string(self, tool: Tool, branch: Schema, siblings: list[Schema]) -> str:
        rules = self._text_rules(branch)
        if has_hard_pattern(branch):
            refuse(tool, branch, ("pattern",))
        # The parser would take these for a sibling's value, which its schema has to bind.
        starts = {_BRACKETS[each["type"]] for each in siblings if each["type"] in _BRACKETS}
        rules += [rf"~/\s*{start}(?s:.*)/" for start in sorted(starts)]
        return f"({' & '.join(rules)})"

    def _unquoted(self, texts: list[str]) -> list[str]:
        """Returns one expression for all of the texts, or none if there is no text."""
        s = self._syntax
        return (
            [self._lark.closed_by(" | ".join(texts), s.value_closing, s.padding)] if texts else []
        )
