"""Tool calls that are written as a JSON object with a name and arguments."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from router.chat.parts import MAX_SPACE_CHARS, Arguments, CallEnd, CallStart, Content
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.json_scanner import read_nested, until_unquoted
from router.structured.lark import Lark, literal

_ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix them up.
_CALL_KEYS = ("name", "type", *_ARGUMENT_KEYS)
# Models often write one brace too many.
BETWEEN_CALLS = re.compile(rf"[ \t\r\n}};,]{{0,{MAX_SPACE_CHARS}}}")


@dataclass(frozen=True)
class JsonCalls(ToolFormat):
    """With a `closing`, each call stands between two markers.

    Without one, the calls are the whole answer, and the `opening` before them is optional.
    """

    arguments_key: str
    separator: str
    opening: str
    closing: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "markers", (self.opening, self.closing))

    def write(self, name: str, arguments: str) -> str:
        call = "".join([*call_head(name, self.arguments_key), arguments, "}"])
        return f"{self.opening}\n{call}\n{self.closing}" if self.closing else call

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        """What turns out not to be a call is content, to the last character."""
        names = offered.names
        if not self.closing:
            space = yield from cursor.skip_space()
            if (yield from cursor.peek("{")):
                yield from self._read_calls(cursor, names, space, is_marked=False)
            else:
                cursor.put_back(space)
        while marker := (yield from cursor.content(self.opening)):
            yield from self._read_calls(cursor, names, marker, is_marked=True)

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        call = call_grammar(lark, tools, self.arguments_key)
        opening, separator = lark.marker(self.opening), literal(self.separator)
        if not self.closing:
            calls = f"{opening}? {call}" + (f" ({separator} {call})*" if several else "")
            return lark.rule(rf"{calls} | /\s*[^{{\s](.|\n)*/" if after_text else calls)
        rest = rf'"\n" {call} "\n" {lark.marker(self.closing)}'
        more = f" ({separator} {opening} {rest})*" if several else ""
        return lark.opened_by(self.opening, rest + more, after_text)

    def _read_calls(
        self, cursor: Cursor, names: Collection[str], before: str, is_marked: bool
    ) -> Step[None]:
        """`before` has been read already, and is content if no call follows it."""
        # A marked call of a tool that was not offered is passed on, for the client to correct.
        call = CallObject(cursor, None if is_marked else names)
        while (yield from call.read(before)):
            yield from cursor.match(BETWEEN_CALLS)
            while self.closing and (yield from cursor.take(self.closing)):
                yield from cursor.match(BETWEEN_CALLS)
            cursor.skip_unfinished(self.closing)
            if not (yield from cursor.peek("{")):
                return
            call, before = CallObject(cursor, names), ""


def call_head(name: str, arguments_key: str) -> tuple[str, ...]:
    """Returns a call's object up to its arguments.

    It is split into JSON's own lexemes, since the lexer cannot go back to try an answer in JSON
    instead.
    """
    quoted = json.dumps(name, ensure_ascii=False)
    return "{", '"name"', ": ", quoted, ", ", f'"{arguments_key}"', ": "


def call_grammar(lark: Lark, tools: Sequence[Tool], arguments_key: str, tail: str = "") -> str:
    """Returns an expression for one call's object. `tail` matches what follows the arguments."""
    return lark.rule(
        " | ".join(
            " ".join(map(literal, call_head(tool.name, arguments_key)))
            + f' {lark.json(tool.parameters, not tool.is_strict)} {tail} "}}"'
            for tool in tools
        )
    )


class CallObject:
    """One JSON object, which is a call from the moment that it has both a name and arguments."""

    def __init__(self, cursor: Cursor, names: Collection[str] | None) -> None:
        """With `names`, it gives up at the first sign that this is not a call of one of them."""
        self._cursor, self._names = cursor, names
        self._name = ""
        self._unsent: list[str] = []  # Arguments wait here if they come before the name.
        self._has_arguments = self._has_whole_arguments = self._is_call = False

    def read(self, before: str) -> Step[bool]:
        """Returns whether the object was a call."""
        cursor = self._cursor
        cursor.hold()
        yield from cursor.skip_space()
        if (yield from cursor.take("{")):
            while (yield from self._read_member()):
                pass
        if not self._is_call:
            cursor.parts.append(Content(before + cursor.release()))
        elif self._has_whole_arguments:
            cursor.parts.append(CallEnd())
        return self._is_call

    def _read_member(self) -> Step[bool]:
        """Returns whether another member follows."""
        key, mark = yield from self._read_item(":,}]")
        if mark == ":":
            if self._names is not None and key not in _CALL_KEYS and not self._has_arguments:
                return False
            value, mark = yield from self._read_item(",}]", key in _ARGUMENT_KEYS)
        else:
            key = value = None
        if not mark:
            return False
        if key == "name" and not self._name and value is not None:
            if self._names is not None and value not in self._names:
                return False
            self._name = value
        # Some models write the arguments as a string, and some leave them out.
        if not self._has_arguments and (key in _ARGUMENT_KEYS or mark != ","):
            self._has_arguments = self._has_whole_arguments = True
            self._unsent.append(value if key in _ARGUMENT_KEYS and value else "{}")
        self._flush()
        return mark == ","

    def _read_item(self, ends: str, may_be_arguments: bool = False) -> Step[tuple[str | None, str]]:
        """Reads a key or a value. Returns it if it is a string, and the mark that ended it."""
        cursor = self._cursor
        pieces: list[str] = []
        while (mark := (yield from until_unquoted(cursor, ends + "{[<", pieces.append))) in (
            "{",
            "[",
        ):
            cursor.put_back(mark)
            if mark == "{" and may_be_arguments and not self._has_arguments:
                self._has_arguments = True
                self._has_whole_arguments = yield from read_nested(cursor, self._send)
            else:
                yield from read_nested(cursor, pieces.append)
        if mark == "<":  # No JSON has this character here, and it may begin a marker.
            cursor.put_back(mark)
            return None, ""
        try:
            return msgspec.json.decode("".join(pieces), type=str), mark
        except msgspec.DecodeError:
            return None, mark

    def _send(self, arguments: str) -> None:
        self._unsent.append(arguments)
        self._flush()

    def _flush(self) -> None:
        if not (self._name and self._has_arguments):
            return
        if not self._is_call:
            self._is_call = True
            self._cursor.release()
            self._cursor.parts.append(CallStart(self._name))
        if self._unsent:
            self._cursor.parts.append(Arguments("".join(self._unsent)))
            self._unsent.clear()
