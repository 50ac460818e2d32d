"""Finds where a piece of JSON ends as it streams, without requiring it to be valid."""

import json
import re
from collections.abc import Callable, Iterable

import msgspec

from router.chat.parts import Arguments, CallEnd
from router.chat.tools.cursor import Cursor, Step

Sink = Callable[[str], object]

_CONTROL = re.compile(r"[\x00-\x1f]")


def is_json(text: str) -> bool:
    """No value is built, so even a long text takes little time."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def until_unquoted(
    cursor: Cursor, marks: Iterable[str], sink: Sink, string_sink: Sink | None = None
) -> Step[str]:
    """Reads as `Cursor.until` does, but passes over the marks that are inside strings.

    `string_sink` gets the plain text inside strings, if that needs other treatment than the rest.
    """
    while (mark := (yield from cursor.until('"', *marks, sink=sink))) == '"':
        sink(mark)
        while mark := (yield from cursor.until("\\\\", '\\"', '"', sink=string_sink or sink)):
            sink(mark)
            if mark == '"':
                break
    return mark


def read_nested(
    cursor: Cursor,
    sink: Sink,
    string_sink: Sink | None = None,
    openings: str = "{[",
    closings: str = "}]",
    breaks: str = "<",
) -> Step[bool]:
    """Reads the object or array that comes next, and returns whether it was closed.

    It stops before any of the `breaks`, which no JSON has outside its strings and which may begin
    a marker.
    """
    depth = 0
    while mark := (
        yield from until_unquoted(cursor, openings + closings + breaks, sink, string_sink)
    ):
        if mark in breaks:
            cursor.put_back(mark)
            break
        sink(mark)
        depth += 1 if mark in openings else -1
        if depth == 0:
            return True
    return False


def read_arguments(cursor: Cursor) -> Step[None]:
    """Passes on the next object as a call's arguments, and ends the call if it is valid."""
    pieces: list[str] = []

    def send(text: str) -> None:
        pieces.append(text)
        cursor.parts.append(Arguments(text))

    def send_escaped(text: str) -> None:  # Models leave the line breaks of long strings bare.
        send(_CONTROL.sub(lambda match: json.dumps(match[0])[1:-1], text))

    # A backtick begins the fence that closes DeepSeek's arguments.
    is_closed = yield from read_nested(cursor, send, send_escaped, "{", "}", breaks="<`")
    if is_closed and is_json("".join(pieces)):
        cursor.parts.append(CallEnd())
