"""Tool calls whose arguments are written as pairs of a key and an unquoted value."""

import json
from collections.abc import Collection, Iterable, Sequence

from router.chat.parts import Arguments, CallEnd
from router.chat.tools.base import OfferedTools, Tool
from router.chat.tools.cursor import Cursor, Step, likely_name
from router.chat.tools.formats.framed_calls import FramedCalls, as_object, visible
from router.chat.tools.formats.pairs.grammar import PairGrammar
from router.chat.tools.formats.pairs.syntax import PairSyntax
from router.chat.tools.unquoted import UnquotedValue, ValueType, spell
from router.structured.lark import Lark, literal


class PairCalls(FramedCalls):
    def __init__(self, syntax: PairSyntax) -> None:
        self._syntax = s = syntax
        self.frame = s.frame
        head = (*s.frame.markers, *s.before_name, *s.after_name)
        pair = (s.key_opening, s.key_closing, *s.before_value, s.value_closing)
        self.markers = visible((*head, *pair, *s.closing, *s.tokens))

    def _write_call(self, name: str, arguments: str, number: int) -> str:
        s = self._syntax
        pieces = [*s.before_name, s.quoted(name), *s.after_name]
        for key, value in as_object(arguments).items():
            pieces += [s.key_opening, s.quoted(key), *s.after_key(isinstance(value, str))]
            pieces += [spell(value, s.is_python), s.padding, s.value_closing, s.line_end]
        return "".join([*pieces, *s.closing])

    def _call_grammars(self, lark: Lark, tools: Sequence[Tool]) -> Iterable[str]:
        s = self._syntax
        pairs = PairGrammar(lark, s)
        named = lark.rule(
            " | ".join(
                f"{literal(s.quoted(tool.name))} {lark.markers(*s.after_name)} {pairs.of(tool)}"
                for tool in tools
            )
        )
        return [f"{lark.markers(*s.before_name)} {named} {lark.markers(*s.closing)}"]

    def _read_name(self, cursor: Cursor, names: Collection[str]) -> Step[str]:
        s = self._syntax
        if not (yield from cursor.expect(*visible(s.before_name))):
            return ""
        yield from cursor.skip_space()
        name = likely_name(s.unquoted((yield from cursor.word())), names)
        if not (name and (yield from cursor.expect(*visible(s.after_name)))):
            return ""
        yield from cursor.skip_space()
        return name if (yield from cursor.peek(s.key_opening, *visible(s.closing))) else ""

    def _read_arguments(self, cursor: Cursor, offered: OfferedTools, name: str) -> Step[bool]:
        s = self._syntax
        cursor.parts.append(Arguments("{"))
        closing, comma = visible(s.closing), ""
        endings = (s.key_opening, *closing, *visible(s.frame.closing))
        while (marker := (yield from cursor.until(*endings))) == s.key_opening:
            if not (yield from self._read_pair(offered, name, comma, cursor)):
                return False
            comma = ", "
        if marker:
            cursor.parts += [Arguments("}"), CallEnd()]
        if marker in closing:
            yield from cursor.expect(*closing[closing.index(marker) + 1 :])
        return marker in closing

    def _read_pair(
        self, offered: OfferedTools, name: str, comma: str, cursor: Cursor
    ) -> Step[bool]:
        """Returns whether the answer has the whole pair."""
        s = self._syntax
        pieces: list[str] = []
        if not (yield from cursor.until(s.key_closing, sink=pieces.append)):
            return False
        key, value_type = self._typed_key(offered, name, "".join(pieces))
        value = UnquotedValue(value_type, s.is_python)

        def send(text: str) -> None:
            if text:
                cursor.parts.append(Arguments(text))

        send(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
        yield from cursor.expect(*visible(s.before_value))
        yield from cursor.take(s.padding)
        endings = (s.padding + s.value_closing, s.value_closing)
        if not (yield from cursor.until(*endings, sink=lambda text: send(value.add(text)))):
            return False
        send(value.finish())
        return True

    def _typed_key(self, offered: OfferedTools, name: str, text: str) -> tuple[str, ValueType]:
        """`text` is what stands between the key's markers."""
        s = self._syntax
        if s.string_attribute and s.string_attribute in text:
            key, flag = map(s.unquoted, text.rsplit(s.string_attribute, 1))
            return key, offered.type_of(name, key).declared(is_string=flag == "true")
        key = s.unquoted(text)
        return key, offered.type_of(name, key)
