"""Arguments that are written as the literals of some language, and their translation into JSON.

The reader also takes JSON in place of any value. Models slip into it, and a grammar asks for it
where only JSON can be held to the schema.
"""

import json
import re
import sys
from typing import Any

import msgspec

from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.json_scanner import Sink, is_json
from router.client_json import Json

# A key that does not match this is written as a string.
BARE_KEY = r"""[^\s:=<>"',(){}\[\]]([^:=<>\n]*[^\s:=<>])?"""

_CLOSINGS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_AFTER_STRING = tuple(",:=)]}")
# Every beginning of an escape matches too, so that the cursor waits for the rest.
_ESCAPE = re.compile(r"x[0-9a-fA-F]{0,2}|u[0-9a-fA-F]{0,4}|U[0-9a-fA-F]{0,8}|.?", re.S)
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPED = dict(zip("\\'\"nrtbf\n", [*"\\'\"\n\r\t\b\f", ""], strict=True))


class Notation(msgspec.Struct, frozen=True, kw_only=True):
    opening: str  # This bracket follows the tool's name.
    assignment: str  # This stands between an argument's key and its value.
    comma: str
    # With this around them, strings have no escapes, and nested values have the notation of the
    # arguments. Without it, values are Python's, and nested ones are JSON.
    raw_quote: str = ""
    sorts_keys: bool = False  # The model has only ever seen keys in alphabetical order.

    @property
    def closing(self) -> str:
        return _CLOSINGS[self.opening]

    def members(self, values: Json) -> str:
        return self.comma.join(self.key(key) + self.value(value) for key, value in values.items())

    def key(self, key: str) -> str:
        """Returns the key with the assignment after it."""
        return (key if re.fullmatch(BARE_KEY, key) else self.value(key)) + self.assignment

    def value(self, value: Any) -> str:
        if not self.raw_quote:
            is_nested = isinstance(value, list | dict)
            return json.dumps(value, ensure_ascii=False) if is_nested else repr(value)
        if isinstance(value, dict):
            return f"{{{self.members(value)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        if isinstance(value, str):
            return f"{self.raw_quote}{value}{self.raw_quote}"
        return json.dumps(value)


class LiteralReader:
    """Reads one call's arguments after their opening bracket, and sends them on as JSON."""

    def __init__(self, cursor: Cursor, notation: Notation, send: Sink) -> None:
        self._cursor, self._notation, self._send = cursor, notation, send
        self._quotes = tuple(filter(None, (notation.raw_quote, '"', "'")))

    def read(self) -> Step[bool]:
        """Returns whether the arguments were whole. If so, what was sent is valid."""
        cursor, send = self._cursor, self._send
        # With recursion instead of this stack, a token would cost more the deeper it is nested.
        closings, comma = [self._notation.closing], ""
        send("{")
        while closings:
            has_keys = len(closings) == 1 or closings[-1] == "}"
            while (yield from cursor.expect(",")):
                pass
            if (yield from cursor.take(closings[-1])):
                closings.pop()
                send("}" if has_keys else "]")
                comma = ", "
                continue
            send(comma)
            assignment = self._notation.assignment if len(closings) == 1 else ":"
            if has_keys and not (yield from self._read_key(assignment)):
                return False
            yield from cursor.skip_space()
            if bracket := (yield from cursor.peek(*_CLOSINGS)):
                yield from cursor.take(bracket)
                closings.append(_CLOSINGS[bracket])
                send("{" if bracket == "{" else "[")
            elif not (yield from self._read_scalar()):
                return False
            comma = "" if bracket else ", "
        return True

    def _read_key(self, assignment: str) -> Step[bool]:
        cursor = self._cursor
        if quote := (yield from cursor.peek(*self._quotes)):
            yield from self._read_string(quote)
        elif key := (yield from cursor.word(assignment)):
            self._send(json.dumps(key, ensure_ascii=False))
        else:
            return False
        if is_assigned := (yield from cursor.expect(assignment)):
            self._send(": ")
        return is_assigned

    def _read_scalar(self) -> Step[bool]:
        """A bare word that means nothing else is a string."""
        if quote := (yield from self._cursor.peek(*self._quotes)):
            return (yield from self._read_string(quote))
        if word := (yield from self._cursor.word(",)]}")):
            word = _WORDS.get(word, word)
            self._send(word if is_json(word) else json.dumps(word, ensure_ascii=False))
        return bool(word)

    def _read_string(self, quote: str) -> Step[bool]:
        cursor, is_raw = self._cursor, quote == self._notation.raw_quote
        marks = (quote,) if is_raw else (quote, "\\")
        yield from cursor.take(quote)
        self._send('"')
        while mark := (yield from cursor.until(*marks, sink=self._send_text)):
            if mark == "\\":
                self._send(_as_json_escape((yield from cursor.match(_ESCAPE))))
                continue
            space = yield from cursor.skip_space()
            if is_raw or (yield from cursor.peek(*_AFTER_STRING)):
                self._send('"')
                return True
            self._send_text(quote + space)  # Models leave the quote of "it's" unescaped.
        return False

    def _send_text(self, text: str) -> None:
        self._send(_within_json_string(text))


def _within_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json_escape(escape: str) -> str:
    """`escape` followed a backslash. As in Python, an unknown one keeps that backslash."""
    if len(escape) - 1 == _HEX_DIGITS.get(escape[:1]):
        code = int(escape[1:], 16)
        if 0xD800 <= code < 0xE000:  # Half of a surrogate pair has no UTF-8.
            return f"\\u{code:04x}"
        if code <= sys.maxunicode:
            return _within_json_string(chr(code))
    return _within_json_string(_ESCAPED.get(escape, f"\\{escape}"))
