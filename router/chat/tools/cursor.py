"""The one mechanism of every tool parser: it reads an answer as if all of it were there.

A format's syntax is a generator over a Cursor. Each step yields until enough text has come to
decide it, so what is read cannot depend on where the text was cut. No step waits on more than
a bounded amount of text, so a token's cost does not grow with the answer.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from router.chat.parts import MAX_SPACE_CHARS, Arguments, Content, Part, find_marker

_T = TypeVar("_T")
Step = Generator[None, None, _T]

_SPACE = re.compile(rf"\s{{0,{MAX_SPACE_CHARS}}}")
_MAX_WORD_CHARS = 1024
_LIKELY_NAME = re.compile(r"[\w.:/-]+")


class Cursor:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._text, self._at = "", 0
        self._held_from: int | None = None
        self._held: list[str] = []  # This is the held text that came before `_text`.
        self._is_last = False

    def extend(self, text: str, is_last: bool) -> None:
        if self._held_from is not None:
            self._held.append(self._text[self._held_from : self._at])
            self._held_from = 0
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_last = is_last

    def hold(self) -> None:
        """Keeps what is read from here on, until `release` returns it."""
        self._held_from = self._at

    def release(self) -> str:
        text = "".join([*self._held, self._text[self._held_from : self._at]])
        self._held, self._held_from = [], None
        return text

    def attempt(self, step: Step[str]) -> Step[str]:
        """If the step finds nothing, what it has read is put back."""
        self.hold()
        found = yield from step
        text = self.release()
        if not found:
            self.put_back(text)
        return found

    def content_and_calls(self, opening: str, read_calls: Callable[[], Step[bool]]) -> Step[None]:
        """Reads a whole answer in which calls begin with a marker, and all else is content.

        `read_calls` goes on after the marker. If no call is there, it must consume nothing.
        """
        while marker := (yield from self.content(opening)):
            if (yield from read_calls()):
                yield from self.skip_space()
            else:
                self.parts.append(Content(marker))

    def content(self, *markers: str) -> Step[str]:
        """Passes on the text before the first of the markers. Returns that marker and the white
        space before it, or nothing at the answer's end.
        """
        while True:
            cut, end = find_marker(self._text, self._at, markers, self._is_last)
            if cut > self._at:
                self.parts.append(Content(self._advance(cut - self._at)))
            if end is not None:
                return self._advance(end - cut)
            if self._is_last:
                return ""
            yield

    def until(self, *markers: str, sink: Callable[[str], object] | None = None) -> Step[str]:
        """Reads through the first of the markers and returns it, or nothing at the answer's end.

        `sink` gets the text before it, as it comes.
        """
        pattern = _any_of(markers)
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
        """Returns the marker that comes next, if any does."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._at):
                    return marker
            if self._is_last or self._first_doubt(markers) > self._at:
                return ""
            yield

    def take(self, marker: str) -> Step[bool]:
        """Reads the marker if it comes next. An empty marker always does."""
        return self._advance(len((yield from self.peek(marker)))) == marker

    def expect(self, *markers: str) -> Step[bool]:
        """Reads the markers one after another, with any white space before each."""
        for marker in markers:
            yield from self.skip_space()
            if not (yield from self.take(marker)):
                return False
        return True

    def put_back(self, text: str) -> None:
        """The text must be what the last step returned."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def skip_unfinished(self, marker: str) -> None:
        """Drops the beginning of the marker, if the answer was cut off within it."""
        if self._is_last and marker.startswith(self._text[self._at :]):
            self._at = len(self._text)

    def skip_space(self) -> Step[str]:
        return self.match(_SPACE)

    def word(self, ends: str = "") -> Step[str]:
        """Reads up to an angle bracket, a line break or one of `ends`, and strips what it read."""
        return (yield from self.match(_word_before(ends))).strip()

    def match(self, pattern: re.Pattern[str]) -> Step[str]:
        """Reads a run of the characters that the pattern allows. The run may be empty.

        The pattern must limit the run's length, since the run is read again for each token.
        """
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            if match.end() < len(self._text) or self._is_last:
                return self._advance(len(match[0]))
            yield

    def _first_doubt(self, markers: tuple[str, ...]) -> int:
        """Returns the place from which the text's end may be the beginning of a marker."""
        start = max(len(self._text) - max(map(len, markers)), self._at)
        found = None if self._is_last else _ending_within(markers).search(self._text, start)
        return found.start() if found else len(self._text)

    def _advance(self, count: int) -> str:
        self._at += count
        return self._text[self._at - count : self._at]


class ToolParser:
    """Feeds one answer's text to a format's generator, and returns the parts that it finds."""

    def __init__(self, parse: Callable[[Cursor], Step[None]]) -> None:
        self._cursor = Cursor()
        self._steps = parse(self._cursor)

    def add(self, text: str, is_last: bool) -> list[Part]:
        self._cursor.extend(text, is_last)
        next(self._steps, None)
        found, self._cursor.parts = self._cursor.parts, []
        # Each part may become an event, so neighbouring pieces of the arguments are joined.
        parts: list[Part] = []
        pieces: list[str] = []
        for part in found:
            if isinstance(part, Arguments):
                pieces.append(part.text)
                continue
            if pieces:
                parts.append(Arguments("".join(pieces)))
                pieces.clear()
            parts.append(part)
        return [*parts, Arguments("".join(pieces))] if pieces else parts


def likely_name(name: str, offered: Collection[str]) -> str:
    """An unknown name is passed on for the client to correct, unless it is prose."""
    return name if name in offered or _LIKELY_NAME.fullmatch(name) else ""


# The formats fix the markers, so these caches stay small.
@functools.cache
def _word_before(ends: str) -> re.Pattern[str]:
    return re.compile(rf"[^<>\n{re.escape(ends)}]{{0,{_MAX_WORD_CHARS}}}")


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


@functools.cache
def _ending_within(markers: tuple[str, ...]) -> re.Pattern[str]:
    beginnings = tuple(marker[:end] for marker in markers for end in range(1, len(marker) + 1))
    return re.compile(rf"(?:{_any_of(beginnings).pattern})\Z")
