"""Reading an answer from left to right, as if all of it were there.

A format's syntax is a generator over a Cursor. Each step yields until enough text has come to
decide it, so what is read cannot depend on where the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from router.chat.parts import Content, Part, split_before

_T = TypeVar("_T")
Step = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[^<>\n]{0,1024}")
_LIKELY_NAME = re.compile(r"[\w.:/-]+")


class Cursor:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._text, self._at = "", 0
        self._unsure_from: int | None = None
        self._is_last = False

    def extend(self, text: str, is_last: bool) -> None:
        if self._unsure_from is None:
            self._text, self._at = self._text[self._at :], 0
        self._text += text
        self._is_last = is_last

    def attempt(self, step: Step[str]) -> Step[str]:
        """If the step finds nothing, what it has read is put back."""
        self._unsure_from = self._at
        if not (found := (yield from step)):
            self._at = self._unsure_from
        self._unsure_from = None
        return found

    def content(self, marker: str) -> Step[str]:
        """Passes on the text before the marker. Returns the marker and the white space before it,
        or nothing at the answer's end.
        """
        while True:
            before, rest, is_found = split_before(self._text[self._at :], marker, self._is_last)
            if before:
                self.parts.append(Content(self._advance(len(before))))
            if is_found:
                return self._advance(rest.index(marker) + len(marker))
            if self._is_last:
                return ""
            yield

    def until(self, *markers: str, sink: Callable[[str], object] | None = None) -> Step[str]:
        """Reads through the first of the markers and returns it, or nothing at the answer's end.

        `sink` gets the text before it, as it comes.
        """
        pattern = re.compile("|".join(map(re.escape, markers)))
        while True:
            found = pattern.search(self._text, self._at)
            end = found.start() if found else self._first_doubt(markers)
            if (text := self._advance(end - self._at)) and sink:
                sink(text)
            if found:
                return self._advance(len(found[0]))
            if self._is_last:
                return ""
            yield

    def peek(self, *markers: str) -> Step[str]:
        """The one of the markers that comes next, if any."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._at):
                    return marker
            if self._is_last or self._first_doubt(markers) > self._at:
                return ""
            yield

    def take(self, marker: str) -> Step[bool]:
        """Whether it comes next. An empty one always does."""
        return self._advance(len((yield from self.peek(marker)))) == marker

    def expect(self, *markers: str) -> Step[bool]:
        """Whether these come next, one after another, with any white space before each."""
        for marker in markers:
            yield from self.skip_space()
            if not (yield from self.take(marker)):
                return False
        return True

    def put_back(self, marker: str) -> None:
        """The one that `until` has just returned."""
        self._at -= len(marker)

    def skip_space(self) -> Step[None]:
        yield from self._run(_SPACE)

    def name(self, offered: Collection[str]) -> Step[str]:
        """One that was not offered is passed on, for the client to correct, unless it is prose."""
        name = (yield from self._run(_NAME)).strip()
        return name if name in offered or _LIKELY_NAME.fullmatch(name) else ""

    def _run(self, pattern: re.Pattern[str]) -> Step[str]:
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            if match.end() < len(self._text) or self._is_last:
                return self._advance(len(match[0]))
            yield

    def _first_doubt(self, markers: Collection[str]) -> int:
        """Where the text's end may be the beginning of a marker."""
        text, size = self._text, len(self._text)
        starts = () if self._is_last else range(max(size - max(map(len, markers)), self._at), size)
        return next((at for at in starts if any(m.startswith(text[at:]) for m in markers)), size)

    def _advance(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]


class CursorReader:
    """The CallReader for a syntax in which calls begin with a marker, and all else is content."""

    def __init__(self, opening: str, read_calls: Callable[[Cursor], Step[bool]]) -> None:
        """`read_calls` goes on after the marker. If no call is there, it consumes nothing."""
        self._cursor = Cursor()
        self._steps = _read(self._cursor, opening, read_calls)

    def add(self, text: str, is_last: bool) -> list[Part]:
        self._cursor.extend(text, is_last)
        next(self._steps, None)
        parts, self._cursor.parts = self._cursor.parts, []
        return parts


def _read(cursor: Cursor, opening: str, read_calls: Callable[[Cursor], Step[bool]]) -> Step[None]:
    while marker := (yield from cursor.content(opening)):
        if (yield from read_calls(cursor)):
            yield from cursor.skip_space()
        else:
            cursor.parts.append(Content(marker))
