"""Tool calls whose arguments are written as pairs of a key and an unquoted value."""

import json
from collections.abc import Collection, Iterable, Sequence

from router.chat.parts import Arguments, CallEnd, CallStart
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.pair_grammar import PairGrammar
from router.chat.tools.pair_syntax import PairSyntax
from router.chat.tools.unquoted import UnquotedValue, spell
from router.client_json import parse_object
from router.errors import ApiError
from router.structured.lark import Lark, literal


class PairCalls(ToolFormat):
    def __init__(self, syntax: PairSyntax) -> None:
        self._syntax = s = syntax
        head = (s.opening, *s.before_name, *s.after_name)
        pair = (s.key_opening, s.key_closing, *s.before_value, s.value_closing)
        self.markers = _visible((*head, *pair, *s.closing))

    def write(self, name: str, arguments: str) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        return self._syntax.line_end.join(self._write(*call) for call in calls)

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        return cursor.content_and_calls(self._syntax.opening, lambda: self._read(offered, cursor))

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        s = self._syntax
        pairs = PairGrammar(lark, s)
        named = lark.rule(
            " | ".join(
                f"{literal(tool.name)} {lark.markers(*s.after_name)} {pairs.of(tool)}"
                for tool in tools
            )
        )
        call = f"{lark.markers(*s.before_name)} {named} {lark.markers(*s.closing)}"
        more = f"({lark.markers(s.line_end, s.opening)} {call})*" if several else ""
        return lark.opened_by(s.opening, f"{call} {more}", after_text)

    def _write(self, name: str, arguments: str) -> str:
        s = self._syntax
        try:
            values = parse_object(arguments.encode())
        except ApiError:  # A model once wrote these arguments badly.
            values = {"arguments": arguments}
        pieces = [s.opening, *s.before_name, name, *s.after_name]
        for key, value in values.items():
            pieces += [s.key_opening, key, s.key_closing, *s.before_value, s.padding]
            pieces += [spell(value, s.is_python), s.padding, s.value_closing, s.line_end]
        return "".join([*pieces, *s.closing])

    def _read(self, offered: OfferedTools, cursor: Cursor) -> Step[bool]:
        s = self._syntax
        if not (name := (yield from cursor.attempt(self._read_head(offered.names, cursor)))):
            return False
        cursor.parts += [CallStart(name), Arguments("{")]
        closing, comma = _visible(s.closing), ""
        while (marker := (yield from cursor.until(s.key_opening, *closing))) == s.key_opening:
            if not (yield from self._read_pair(offered, name, comma, cursor)):
                return True
            comma = ", "
        if marker:
            cursor.parts += [Arguments("}"), CallEnd()]
            yield from cursor.expect(*closing[closing.index(marker) + 1 :])
        return True

    def _read_head(self, names: Collection[str], cursor: Cursor) -> Step[str]:
        s = self._syntax
        if not (yield from cursor.expect(*_visible(s.before_name))):
            return ""
        yield from cursor.skip_space()
        name = yield from cursor.name(names)
        if not (name and (yield from cursor.expect(*_visible(s.after_name)))):
            return ""
        yield from cursor.skip_space()
        return name if (yield from cursor.peek(s.key_opening, *_visible(s.closing))) else ""

    def _read_pair(
        self, offered: OfferedTools, name: str, comma: str, cursor: Cursor
    ) -> Step[bool]:
        """Returns whether the answer has the whole pair."""
        s = self._syntax
        pieces: list[str] = []
        if not (yield from cursor.until(s.key_closing, sink=pieces.append)):
            return False
        key = "".join(pieces).strip()
        value = UnquotedValue(offered.type_of(name, key), s.is_python)

        def send(text: str) -> None:
            if text:
                cursor.parts.append(Arguments(text))

        send(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        yield from cursor.expect(*_visible(s.before_value))
        yield from cursor.take(s.padding)
        endings = (s.padding + s.value_closing, s.value_closing)
        if not (yield from cursor.until(*endings, sink=lambda text: send(value.add(text)))):
            return False
        send(value.finish())
        return True


def _visible(pieces: Iterable[str]) -> tuple[str, ...]:
    return tuple(piece for piece in pieces if piece.strip())
