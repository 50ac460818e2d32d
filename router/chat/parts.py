"""The parts that an answer's text is split into, and what parsers of that text share."""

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


def find_marker(text: str, start: int, marker: str, is_last: bool) -> tuple[int, int | None]:
    """Returns where the marker, with the white space before it, begins or may yet begin.

    If the marker is there in full, the second number is its end.
    """
    end = None
    if (at := text.find(marker, start)) >= 0:
        end = at + len(marker)
    elif is_last:
        return len(text), None
    else:
        places = range(max(len(text) - len(marker) + 1, start), len(text))
        at = next((place for place in places if marker.startswith(text[place:])), len(text))
    earliest = max(at - MAX_SPACE_CHARS, start)
    return earliest + len(text[earliest:at].rstrip()), end
