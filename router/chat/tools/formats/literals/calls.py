"""Tool calls that are written like a function call in a programming language."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from router.chat.parts import Arguments, CallEnd
from router.chat.tools.base import OfferedTools, Tool
from router.chat.tools.cursor import Cursor, Step, likely_name
from router.chat.tools.formats.framed_calls import Frame, FramedCalls, as_object, visible
from router.chat.tools.formats.literals.grammar import LiteralGrammar
from router.chat.tools.formats.literals.notation import LiteralReader, Notation
from router.structured.lark import Lark, literal


@dataclass(frozen=True, kw_only=True)
class LiteralCalls(FramedCalls):
    frame: Frame
    notation: Notation
    before_name: str = ""
    call_closing: str = ""
    stop_markers: tuple[str, ...] = ()
    sign: re.Pattern[str] | None = None

    def __post_init__(self) -> None:
        inner = visible((self.call_closing, self.notation.raw_quote))
        object.__setattr__(self, "markers", self.frame.markers + inner)

    def _write_call(self, name: str, arguments: str, number: int) -> str:
        n = self.notation
        members = n.members(as_object(arguments))
        return f"{self.before_name}{name}{n.opening}{members}{n.closing}{self.call_closing}"

    def _call_grammars(self, lark: Lark, tools: Sequence[Tool]) -> Iterable[str]:
        n = self.notation
        arguments, tail = LiteralGrammar(lark, n), lark.markers(n.closing, self.call_closing)
        for tool in tools:
            head = literal(self.before_name + tool.name + n.opening)
            yield f"{head} {arguments.of(tool)} {tail}"

    def _read_name(self, cursor: Cursor, names: Collection[str]) -> Step[str]:
        opening = self.notation.opening
        if not (yield from cursor.expect(self.before_name)):
            return ""
        name = likely_name((yield from cursor.word(opening)), names)
        return name if name and (yield from cursor.take(opening)) else ""

    def _read_arguments(self, cursor: Cursor, offered: OfferedTools, name: str) -> Step[bool]:
        def send(text: str) -> None:
            if text:
                cursor.parts.append(Arguments(text))

        if not (yield from LiteralReader(cursor, self.notation, send).read()):
            yield from cursor.until(self.call_closing or self.frame.closing[-1])
            return False
        cursor.parts.append(CallEnd())
        yield from cursor.expect(self.call_closing)
        return True
