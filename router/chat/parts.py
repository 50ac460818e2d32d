"""The parts that an answer's text is split into, and what parsers of that text share."""

import msgspec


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


def split_before(text: str, marker: str, is_last: bool) -> tuple[str, str, bool]:
    """Cuts text where the marker, with the white space before it, begins or may yet begin.

    Returns both sides, and whether the marker is there in full.
    """
    if (at := text.find(marker)) < 0:
        if is_last:
            return text, "", False
        starts = range(max(len(text) - len(marker) + 1, 0), len(text))
        at = next((start for start in starts if marker.startswith(text[start:])), len(text))
    before = text[:at].rstrip()
    return before, text[len(before) :], text.startswith(marker, at)
