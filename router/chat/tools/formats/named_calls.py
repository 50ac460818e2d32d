"""Tool calls that are written as a bare name, and then the arguments as JSON."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from router.chat.parts import Arguments, CallEnd
from router.chat.tools.base import OfferedTools, Tool
from router.chat.tools.cursor import Cursor, Step, likely_name
from router.chat.tools.formats.framed_calls import Frame, FramedCalls, visible
from router.chat.tools.json_scanner import read_arguments
from router.structured.lark import Lark, literal

_NUMBER = re.compile(r":[0-9]+$")


@dataclass(frozen=True, kw_only=True)
class NamedCalls(FramedCalls):
    """Each tuple lists the markers and texts that stand at its place in a call."""

    frame: Frame
    before_name: tuple[str, ...] = ()
    before_arguments: tuple[str, ...]
    after_arguments: tuple[str, ...] = ()
    call_closing: str = ""
    call_ids: str = ""
    # With a namespace, the call's id stands in place of the name, as in `functions.name:0`.
    namespace: str = ""
    id_marker: str = ""  # It may follow the name, and then the call's id does.
    writes_id: bool = False  # The template writes that marker.

    def __post_init__(self) -> None:
        inner = (self.call_closing, *self.before_name, *self.before_arguments, self.id_marker)
        tags = (piece for piece in inner if piece.startswith(("<", "[")))
        object.__setattr__(self, "markers", (*self.frame.markers, *tags))

    def is_in_source(self, template: str) -> bool:
        # V3's first template writes calls only where content is None, which transformers drops.
        return all(piece in template for piece in visible((*self.markers, *self.before_arguments)))

    def _write_call(self, name: str, arguments: str, number: int) -> str:
        call_id = self.call_id(name, number)
        head = call_id if self.namespace else name
        head += self.id_marker + call_id if self.writes_id else ""
        tail = (*self.after_arguments, self.call_closing)
        return "".join([*self.before_name, head, *self.before_arguments, arguments, *tail])

    def _call_grammars(self, lark: Lark, tools: Sequence[Tool]) -> Iterable[str]:
        for tool in tools:
            head = literal(tool.name)
            if self.namespace:
                head = f"{literal(f'{self.namespace}{tool.name}:')} /[0-9]{{1,6}}/"
            if self.writes_id:
                head += f" ({lark.marker(self.id_marker)} /[a-zA-Z0-9]{{9}}/)?"
            yield (
                f"{lark.markers(*self.before_name)} {head} {lark.markers(*self.before_arguments)}"
                f" {lark.json(tool.parameters, not tool.is_strict)}"
                f" {lark.markers(*self.after_arguments, self.call_closing)}"
            )

    def _read_name(self, cursor: Cursor, names: Collection[str]) -> Step[str]:
        if not (yield from cursor.expect(*self.before_name)):
            return ""
        name = yield from cursor.word(self.id_marker[:1])
        if self.namespace:
            name = _NUMBER.sub("", name).removeprefix(self.namespace)
        if self.id_marker and (yield from cursor.take(self.id_marker)):
            yield from cursor.word(self.id_marker[:1])  # The client gets an id of the router's.
        name = likely_name(name, names)
        if not (name and (yield from cursor.expect(*visible(self.before_arguments)))):
            return ""
        yield from cursor.skip_space()
        starts = visible(("{", *self.after_arguments, self.call_closing))
        return name if (yield from cursor.peek(*starts)) else ""

    def _read_arguments(self, cursor: Cursor, offered: OfferedTools, name: str) -> Step[bool]:
        if (yield from cursor.peek("{")):
            yield from read_arguments(cursor)
        else:
            cursor.parts += [Arguments("{}"), CallEnd()]
        if not self.call_closing:
            return True
        ending = yield from cursor.until(self.call_closing, *self.frame.closing)
        return ending == self.call_closing
