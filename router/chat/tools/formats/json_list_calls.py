"""Tool calls that are written as one JSON list, of objects with a name and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.formats.json_calls import BETWEEN_CALLS, CallObject, call_grammar, call_head
from router.structured.lark import Lark


@dataclass(frozen=True)
class JsonListCalls(ToolFormat):
    """`wrappers` has each opening and closing that a model may put around the list.

    The first pair is the one that is written. An opening that is an ordinary word includes the
    list's bracket, so that the word stays free for other uses.
    """

    wrappers: tuple[tuple[str, str], ...]
    call_ids: str = ""  # With these, an object may end with the call's id.
    sign: re.Pattern[str] | None = None

    def __post_init__(self) -> None:
        markers = tuple(marker for pair in self.wrappers for marker in pair if marker)
        object.__setattr__(self, "markers", markers)

    def write(self, name: str, arguments: str) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        objects = []
        for number, (name, arguments) in enumerate(calls):
            tail = f', "id": "{self.call_id(name, number)}"}}' if self.call_ids else "}"
            objects.append("".join([*call_head(name, "arguments"), arguments, tail]))
        opening, closing = self.wrappers[0]
        return f"{opening}[{', '.join(objects)}]{closing}"

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        closings = dict(self.wrappers)
        while marker := (yield from cursor.content(*closings)):
            yield from _read_list(cursor, marker, closings[marker.lstrip()])

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        tail = r'/, "id": "[a-zA-Z0-9]{9}"/?' if self.call_ids else ""
        call = call_grammar(lark, tools, "arguments", tail)
        calls = lark.rule(f'{call} (", " {call})* "]"' if several else f'{call} "]"')
        options = []
        for opening, closing in self.wrappers:
            # A SentencePiece tokenizer puts a space after a marker.
            bracket = "" if opening.endswith("[") else r"/ ?\[/"
            rest = f"{bracket} {calls} {lark.markers(closing)}"
            options.append(lark.opened_by(opening, rest, after_text))
        return lark.rule(" | ".join(options))


def _read_list(cursor: Cursor, before: str, closing: str) -> Step[None]:
    """`before` has been read already, and is content if no call follows it."""
    before += yield from cursor.skip_space()
    if not before.rstrip().endswith("[") and (yield from cursor.take("[")):
        before += "["
    while (yield from CallObject(cursor, None).read(before)):
        before = ""
        yield from cursor.match(BETWEEN_CALLS)
        if not (yield from cursor.peek("{")):
            yield from cursor.take("]")
            yield from cursor.expect(closing)
            cursor.skip_unfinished(closing)
            yield from cursor.skip_space()
            return
