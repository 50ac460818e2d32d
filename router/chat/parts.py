"""The parts that an answer's text is split into, and what parsers of that text share."""

from collections.abc import Sequence

import msgspec

# A parser waits on no longer a run of white space, or each token would cost more than the last.
MAX_SPACE_CHARS = 1024


class Reasoning(msgspec.Struct, frozen=True, gc=False):
    text: str


class Content(msgspec.Struct, frozen=True, gc=False):
    text: str


class CallStart(msgspec.Struct, frozen=True, gc=False):
    """A tool call begins. Its Arguments follow, and a CallEnd if the answer gets that far."""

    name: str


class Arguments(msgspec.Struct, frozen=True, gc=False):
    text: str  # This is the next piece of a JSON object.


class CallEnd(msgspec.Struct, frozen=True, gc=False):
    pass


Part = Reasoning | Content | CallStart | Arguments | CallEnd


def find_marker(
    text: str, start: int, markers: Sequence[str], is_last: bool
) -> tuple[int, int | None]:
    """Returns where the first marker, with the white space before it, begins or may yet begin.

    If that marker is there in full, the second number is its end.
    """
    at, end = len(text), None
    for marker in markers:
        if (found := text.find(marker, start, at + len(marker) - 1)) >= 0:
            at, end = found, found + len(marker)
        elif not is_last:
            for place in range(max(len(text) - len(marker) + 1, start), at):
                if marker.startswith(text[place:]):
                    at, end = place, None
                    break
    if is_last and end is None:
        return at, None
    earliest = max(at - MAX_SPACE_CHARS, start)
    return earliest + len(text[earliest:at].rstrip()), end
