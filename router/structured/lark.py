"""Writes a grammar in llguidance's Lark syntax. A client's text goes in only through here."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from router.structured.schemas import closed

# Only one optional space is allowed, since a model that may write white space may never stop.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar(msgspec.Struct, frozen=True):
    text: str
    field: str  # An error names this field of the client's.

    def unforced(self) -> "Grammar":
        """Where only one text can follow, llguidance allows only the tokenizer's tokens for it.

        If that text spells a special token, the grammar then refuses it. This allows any spelling.
        """
        return Grammar(f'%llguidance {{"no_forcing": true}}\n{self.text}', self.field)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """A grammar's builder. Its methods return expressions, which are joined for `finish`."""

    any_text = r"/(.|\n)+/"

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are tokens of their own. No text matches those."""
        self._marker_ids = marker_ids
        self._rules: list[str] = []

    def rule(self, expression: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule_{len(self._rules)}')}{options}: {expression}")
        return name

    def one_of(self, texts: list[str]) -> str:
        """The texts become one lexeme, since the parser could not follow thousands."""
        return self.lexeme(" | ".join(map(literal, texts)))

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark  # At the top, it would slow the command line.

        return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'  # `//` begins a comment.

    def json(self, schema: dict[str, Any], is_lenient: bool = False) -> str:
        """A lenient schema passes over the keywords that llguidance cannot enforce."""
        options = _JSON_OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        return self.rule(f"%json {json.dumps(closed(schema) | {'x-guidance': options})}")

    def marker(self, text: str) -> str:
        return f"<[{self._marker_ids[text]}]>" if text in self._marker_ids else literal(text)

    def through(self, marker: str) -> str:
        """Matches any text up to the first occurrence of the marker, and the marker."""
        if marker in self._marker_ids:
            return self.rule(f"{self.any_text}? {self.marker(marker)}")
        return self.rule(rf"/(.|\n)*/ {literal(marker)}", "[lazy]")

    def opened_by(self, marker: str, rest: str, after_text: bool) -> str:
        """With `after_text`, any text may come before the marker, or stand without it."""
        if after_text:
            return self.rule(f"{self.through(marker)} {rest} | {self.any_text}")
        return self.rule(f"{self.marker(marker)} {rest}")

    def markers(self, *texts: str) -> str:
        return " ".join(self.marker(text) for text in texts if text)

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def lexeme(self, expression: str) -> str:
        """The expression has only literals and regexes, which `&` and `~` may combine."""
        self._rules.append(f"{(name := f'TEXT_{len(self._rules)}')}: {expression}")
        return name

    def finish(self, expression: str) -> str:
        return "\n".join([f"start: {expression}", *self._rules])
