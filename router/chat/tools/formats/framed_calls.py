"""What most formats share: markers frame the calls, and a call is a name and then its arguments.

A subclass says how the name and the arguments are written.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence

import msgspec

from router.chat.parts import CallStart
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step
from router.client_json import Json, parse_object
from router.errors import ApiError
from router.structured.lark import Lark


class Frame(msgspec.Struct, frozen=True, kw_only=True):
    """The markers and white space around an answer's calls.

    The white space is written, and a grammar demands it, but the parser takes any or none.
    """

    lead: str = ""  # The model writes this white space before the calls, even after no text.
    opening: tuple[str, ...] = ()  # This stands once, before all of the calls.
    call_opening: str = ""
    separator: str = ""
    closing: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return visible((*self.opening[:1], *self.closing[-1:], self.call_opening))


class FramedCalls(ToolFormat):
    frame: Frame

    def write(self, name: str, arguments: str) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        frame = self.frame
        written = (
            frame.call_opening + self._write_call(name, arguments, number)
            for number, (name, arguments) in enumerate(calls)
        )
        return "".join([*frame.opening, frame.separator.join(written), *frame.closing])

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        return cursor.content_and_calls(self.markers[0], lambda: self._read(cursor, offered))

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        frame, call = self.frame, lark.rule(" | ".join(self._call_grammars(lark, tools)))
        first, *others = (*frame.opening, frame.call_opening)
        more = f"({lark.markers(frame.separator, frame.call_opening)} {call})*" if several else ""
        rest = f"{lark.markers(*others)} {call} {more} {lark.markers(*frame.closing)}"
        calls = lark.opened_by(first, rest, after_text)
        return f"{lark.marker(frame.lead)}? {calls}" if frame.lead and not after_text else calls

    @abstractmethod
    def _write_call(self, name: str, arguments: str, number: int) -> str:
        """Returns what follows the call's opening. `number` counts the answer's calls from 0."""

    @abstractmethod
    def _read_name(self, cursor: Cursor, names: Collection[str]) -> Step[str]:
        """Reads from the call's opening to its arguments. Returns nothing if this is no call."""

    @abstractmethod
    def _read_arguments(self, cursor: Cursor, offered: OfferedTools, name: str) -> Step[bool]:
        """Reads the rest of the call. Returns whether the frame is still open after it."""

    @abstractmethod
    def _call_grammars(self, lark: Lark, tools: Sequence[Tool]) -> Iterable[str]:
        """Returns an expression for each tool, which matches what follows the call's opening."""

    def _read(self, cursor: Cursor, offered: OfferedTools) -> Step[bool]:
        """Goes on after the first marker, and returns whether there was a call."""
        frame, has_calls = self.frame, False
        before = visible((*frame.opening, frame.call_opening))[1:]
        while name := (yield from cursor.attempt(self._read_head(cursor, before, offered.names))):
            has_calls = True
            cursor.parts.append(CallStart(name))
            if not (yield from self._read_arguments(cursor, offered, name)) or not frame.opening:
                return True
            before = visible((frame.separator, frame.call_opening))
        if has_calls:
            yield from cursor.expect(*visible(frame.closing))
        return has_calls

    def _read_head(
        self, cursor: Cursor, before: tuple[str, ...], names: Collection[str]
    ) -> Step[str]:
        if not (yield from cursor.expect(*before)):
            return ""
        return (yield from self._read_name(cursor, names))


def visible(pieces: Iterable[str]) -> tuple[str, ...]:
    """Returns the pieces without their white space, which the parser does not insist on."""
    return tuple(filter(None, map(str.strip, pieces)))


def as_object(arguments: str) -> Json:
    """What a model once wrote badly becomes the value of one argument."""
    try:
        return parse_object(arguments.encode())
    except ApiError:
        return {"arguments": arguments}
