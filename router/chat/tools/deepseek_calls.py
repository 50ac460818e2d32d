"""DeepSeek's tool calls: one marked section, and in it each call's name and its JSON."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from router.chat.parts import Arguments, CallEnd, CallStart
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.json_scanner import is_json, read_nested
from router.structured.lark import Lark, literal


def _marker(words: str) -> str:
    words = words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    return f"<\N{FULLWIDTH VERTICAL LINE}{words}\N{FULLWIDTH VERTICAL LINE}>"


_OPENING, _CLOSING = _marker("tool calls begin"), _marker("tool calls end")
_CALL_OPENING, _CALL_CLOSING = _marker("tool call begin"), _marker("tool call end")
SEP = _marker("tool sep")
_CONTROL = re.compile(r"[\x00-\x1f]")


@dataclass(frozen=True)
class DeepSeekCalls(ToolFormat):
    """Each tuple lists the markers and texts that stand at its place in a call."""

    before_name: tuple[str, ...]
    before_arguments: tuple[str, ...]
    after_arguments: tuple[str, ...] = ()
    separator: str = ""

    markers = (_OPENING, _CLOSING, _CALL_OPENING, _CALL_CLOSING, SEP)

    def write(self, name: str, arguments: str) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        written = (
            "".join([*self._head(name), arguments, *self.after_arguments, _CALL_CLOSING])
            for name, arguments in calls
        )
        return _OPENING + self.separator.join(written) + _CLOSING

    def is_in_source(self, template: str) -> bool:
        # V3's first template writes calls only where content is None, which transformers drops.
        return all(piece.strip() in template for piece in (*self.markers, *self.before_arguments))

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        return cursor.content_and_calls(_OPENING, lambda: self._read(offered.names, cursor))

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        call = lark.rule(
            " | ".join(
                f"{lark.marker(_CALL_OPENING)} {lark.markers(*self.before_name)}"
                f" {literal(tool.name)} {lark.markers(*self.before_arguments)}"
                f" {lark.json(tool.parameters, not tool.is_strict)}"
                f" {lark.markers(*self.after_arguments, _CALL_CLOSING)}"
                for tool in tools
            )
        )
        more = f"({lark.markers(self.separator)} {call})*" if several else ""
        return lark.opened_by(_OPENING, f"{call} {more} {lark.marker(_CLOSING)}", after_text)

    def _head(self, name: str) -> tuple[str, ...]:
        return _CALL_OPENING, *self.before_name, name, *self.before_arguments

    def _read(self, names: Collection[str], cursor: Cursor) -> Step[bool]:
        has_calls = False
        while name := (yield from cursor.attempt(self._read_head(names, cursor))):
            has_calls = True
            cursor.parts.append(CallStart(name))
            if (yield from _read_arguments(cursor)):
                cursor.parts.append(CallEnd())
            if (yield from cursor.until(_CALL_CLOSING, _CLOSING)) != _CALL_CLOSING:
                return True
        if has_calls:
            yield from cursor.expect(_CLOSING)
        return has_calls

    def _read_head(self, names: Collection[str], cursor: Cursor) -> Step[str]:
        if not (yield from cursor.expect(_CALL_OPENING, *self.before_name)):
            return ""
        name = yield from cursor.name(names)
        if not (name and (yield from cursor.expect(*map(str.strip, self.before_arguments)))):
            return ""
        yield from cursor.skip_space()
        return name if (yield from cursor.peek("{", "```", _CALL_CLOSING)) else ""


def _read_arguments(cursor: Cursor) -> Step[bool]:
    """Passes on one object as it comes. Returns whether it was whole, and valid."""
    pieces: list[str] = []

    def send(text: str) -> None:
        pieces.append(text)
        cursor.parts.append(Arguments(text))

    def send_escaped(text: str) -> None:  # Models leave the line breaks of long strings bare.
        send(_CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], text))

    if not (yield from cursor.peek("{")):
        send("{}")
        return True
    # A backtick begins the fence that closes the arguments.
    if not (yield from read_nested(cursor, send, send_escaped, "{", "}", breaks="<`")):
        return False
    return is_json("".join(pieces))
