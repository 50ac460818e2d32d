"""Writes a grammar in llguidance's Lark syntax. A client's text goes in only through here."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from router.errors import ApiError
from router.structured.forcing import MAX_FORCED_CHARS, pattern_chars, schema_chars
from router.structured.schemas import for_llguidance

# Only one optional space is allowed, since a model that may write white space may never stop.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = r"/(?s:.*)/"
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class Grammar(msgspec.Struct, frozen=True):
    text: str
    field: str  # An error names this field of the client's.

    def unforced(self) -> "Grammar":
        """Allows any spelling of fixed text, which a text that spells a special token needs."""
        return Grammar(_NO_FORCING + self.text.removeprefix(_NO_FORCING), self.field)


def grammar_refused(field: str, fault: str) -> ApiError:
    return ApiError(400, f"`{field}` cannot be enforced: {fault}.", field, "invalid_grammar")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Lark:
    """A grammar's builder. Its methods return expressions, which are joined for `finish`."""

    any_text = r"/(.|\n)+/"

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are tokens of their own. No text matches those."""
        self._marker_ids = marker_ids
        self._names: dict[tuple[str, str], str] = {}  # Equal definitions share one name.
        self._fixed_chars = 0
        tokens = sorted(marker_ids, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def rule(self, expression: str, options: str = "") -> str:
        return self._define("rule", f"{options}: {expression}")

    def one_of(self, texts: list[str]) -> str:
        """The texts become one lexeme, since the parser could not follow thousands."""
        return self.lexeme(" | ".join(map(literal, texts)))

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark  # At the top, it would slow the command line.

        self._fixed_chars += pattern_chars(pattern)
        return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'  # `//` begins a comment.

    def json(self, schema: dict[str, Any], is_lenient: bool = False) -> str:
        """A lenient schema passes over the keywords that llguidance cannot enforce."""
        options = _JSON_OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        rewritten = for_llguidance(schema, is_lenient) | {"x-guidance": options}
        if self._fixed_chars <= MAX_FORCED_CHARS:
            self._fixed_chars += schema_chars(rewritten)
        return self.rule(f"%json {msgspec.json.encode(rewritten).decode()}")

    def marker(self, text: str) -> str:
        """Any part of the text that is a marker's token is matched as that token."""
        ids = self._marker_ids
        pieces = filter(None, self._token.split(text))
        found = [f"<[{ids[piece]}]>" if piece in ids else literal(piece) for piece in pieces]
        return found[0] if len(found) == 1 else f"({' '.join(found) or literal('')})"

    def any_answer(self, banned: str) -> str:
        """Matches any text and markers, but not the marker `banned` at the start."""
        text = self.lexeme(rf"{self.any_text} & ~(/\s*/ {literal(banned)} /(.|\n)*/)")
        markers = " | ".join(self.marker(each) for each in self._marker_ids if each not in banned)
        return f"{text}? (({markers}) {self.any_text}?)*" if markers else f"{text}?"

    def through(self, marker: str, max_tokens: int | None = None) -> str:
        """Matches any text up to the first occurrence of the marker, and the marker."""
        if max_tokens is not None:
            text = self.lexeme(rf"{self.any_text} & ~(/(.|\n)*/ {literal(marker)} /(.|\n)*/)")
            limited = f"{self.rule(text, f'[max_tokens={max_tokens}]')}?" if max_tokens else ""
            return self.rule(f"{limited} {self.marker(marker)}")
        lead, rest = self._split_at_token(marker)
        if not lead:
            return self.rule(f"{self.any_text}? {self.marker(marker)}")
        if rest:
            return self.rule(f"{self.lexeme(f'{_ANY} {literal(lead)}')} {self.marker(rest)}")
        return self.rule(rf"/(.|\n)*/ {literal(marker)}", "[lazy]")

    def closed_by(self, texts: str, marker: str, padding: str = "") -> str:
        """Matches one of the lexeme's `texts` that has no marker in it, and then the marker.

        The marker's text is part of the lexeme, since the lexer cannot go back to it.
        """
        lead, rest = self._split_at_token(marker)
        free = f"(({texts}) & ~({_ANY} {literal(marker)} {_ANY}))"
        return f"{self.lexeme(f'{free} {literal(padding + lead)}')} {self.markers(rest)}"

    def opened_by(self, marker: str, rest: str, after_text: bool) -> str:
        """With `after_text`, any text may come before the marker, or stand without it."""
        if after_text:
            return self.rule(f"{self.through(marker)} {rest} | {self.any_text}")
        return self.rule(f"{self.marker(marker)} {rest}")

    def markers(self, *texts: str) -> str:
        return " ".join(self.marker(text) for text in texts if text)

    def lexeme(self, expression: str) -> str:
        """The expression has only literals and regexes, which `&` and `~` may combine."""
        return self._define("TEXT", f": {expression}")

    def finish(self, expression: str) -> str:
        rules = (name + definition for (_, definition), name in self._names.items())
        text = "\n".join([f"start: {expression}", *rules])
        return text if self._fixed_chars + len(text) <= MAX_FORCED_CHARS else _NO_FORCING + text

    def _split_at_token(self, marker: str) -> tuple[str, str]:
        """Returns the marker's text before its first token, and the rest."""
        at = found.start() if (found := self._token.search(marker)) else len(marker)
        return marker[:at], marker[at:]

    def _define(self, kind: str, definition: str) -> str:
        return self._names.setdefault((kind, definition), f"{kind}_{len(self._names)}")
