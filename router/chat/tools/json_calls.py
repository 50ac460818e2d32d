"""Tool calls that are written as a JSON object with a name and arguments."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from router.chat.parts import Arguments, Call, CallEnd, Content, Part, split_before
from router.chat.tools.base import CallReader, Tool, ToolFormat
from router.structured.lark import Lark, literal

_ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix them up.
_OTHER_KEYS = ("name", "type")


@dataclass(frozen=True)
class JsonCalls(ToolFormat):
    """With a `closing`, each call stands between two markers.

    Without one, the calls are the whole answer, and the `opening` before them is optional.
    """

    arguments_key: str
    separator: str
    opening: str
    closing: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "markers", (self.opening, self.closing))

    def write(self, name: str, arguments: str) -> str:
        call = "".join([*self._head(name), arguments, "}"])
        return f"{self.opening}\n{call}\n{self.closing}" if self.closing else call

    def reader(self, tools: Sequence[Tool]) -> CallReader:
        return _Reader(self, {tool.name for tool in tools})

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        # JSON's own lexemes, one by one: the lexer cannot go back to try an answer in JSON instead.
        call = lark.rule(
            " | ".join(
                " ".join(map(literal, self._head(tool.name)))
                + f' {lark.json(tool.parameters, not tool.is_strict)} "}}"'
                for tool in tools
            )
        )
        opening, separator = lark.marker(self.opening), literal(self.separator)
        if not self.closing:
            calls = f"{opening}? {call}" + (f" ({separator} {call})*" if several else "")
            return lark.rule(rf"{calls} | /\s*[^{{\s](.|\n)*/" if after_text else calls)
        rest = rf'"\n" {call} "\n" {lark.marker(self.closing)}'
        more = f" ({separator} {opening} {rest})*" if several else ""
        return lark.opened_by(self.opening, rest + more, after_text)

    def _head(self, name: str) -> tuple[str, ...]:
        quoted = json.dumps(name, ensure_ascii=False)
        return "{", '"name"', ": ", quoted, ", ", f'"{self.arguments_key}"', ": "


class _Reader:
    """What turns out not to be a call is content, to the last character."""

    def __init__(self, format: JsonCalls, names: Collection[str]) -> None:
        self._format, self._names = format, names
        self._state: Literal["start", "text", "call", "between"]
        self._state = "text" if format.closing else "start"
        self._held = ""
        self._scanner = _Scanner(None)
        self._unsure: list[str] | None = None  # The text of what may be a call, until it is one.

    def add(self, text: str, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        rest: str | None = self._held + text
        self._held = ""
        while rest is not None:
            rest = getattr(self, f"_in_{self._state}")(rest, is_last, parts)
        return parts

    # Each of these returns the text that is left for the next state, or None when it has it all.

    def _in_start(self, text: str, is_last: bool, parts: list[Part]) -> str | None:
        if not text.strip() and not is_last:
            self._held = text
            return None
        if text.lstrip().startswith("{"):
            self._begin("", is_marked=False)
        else:
            self._state = "text"
        return text

    def _in_text(self, text: str, is_last: bool, parts: list[Part]) -> str | None:
        before, rest, is_found = split_before(text, self._format.opening, is_last)
        if before:
            parts.append(Content(before))
        if not is_found:
            self._held = rest
            return None
        space, marker, rest = rest.partition(self._format.opening)
        self._begin(space + marker, is_marked=True)
        return rest

    def _in_call(self, text: str, is_last: bool, parts: list[Part]) -> str | None:
        scanner = self._scanner
        taken = scanner.read(text)
        if self._unsure is not None:
            self._unsure.append(text[:taken])
            if scanner.name and scanner.has_arguments:
                self._unsure = None
                parts.append(Call(scanner.name))
        if self._unsure is None and scanner.arguments:
            parts.append(Arguments("".join(scanner.arguments)))
            scanner.arguments.clear()
        if not (scanner.has_ended or is_last):
            return None
        if self._unsure is not None:
            self._state = "text"
            parts.append(Content("".join(self._unsure)))
        else:
            self._state = "between"
            if scanner.has_whole_arguments:
                parts.append(CallEnd())
        return text[taken:]

    def _in_between(self, text: str, is_last: bool, parts: list[Part]) -> str | None:
        closing = self._format.closing
        text = text.lstrip(" \t\r\n};,")  # With the brace too many that models often write.
        if closing and text.startswith(closing):
            return text.removeprefix(closing)
        if closing.startswith(text):
            self._held = text
            return None
        if text.startswith("{"):
            self._begin("", is_marked=False)
        else:
            self._state = "text"
        return text

    def _begin(self, text: str, is_marked: bool) -> None:
        # A marked call of a tool that was not offered is passed on, for the client to correct.
        self._scanner = _Scanner(None if is_marked else self._names)
        self._state, self._unsure = "call", [text]


class _Scanner:
    """Reads one object, a character at a time, and collects its arguments as they come."""

    def __init__(self, names: Collection[str] | None) -> None:
        """With `names`, it gives up at the first sign that this is not a call of one of them."""
        self._names = names
        self.name = ""
        self.arguments: list[str] = []
        self.has_arguments = self.has_whole_arguments = self.has_ended = False
        self._depth = 0
        self._in_string = self._is_escaped = False
        self._key: Any = None
        self._member: list[str] = []  # The key or the value that is being read.

    def read(self, text: str) -> int:
        """Returns how many of the characters belong to the object."""
        for index, char in enumerate(text):
            if self.has_ended:
                return index
            if not self._in_string and (
                char == "<" or (self._depth == 0 and char != "{" and not char.isspace())
            ):
                self.has_ended = True  # No JSON has this here. It may begin a marker.
                return index
            self._take(char)
        return len(text)

    def _take(self, char: str) -> None:
        if self._in_string:
            self._in_string = self._is_escaped or char != '"'
            self._is_escaped = char == "\\" and not self._is_escaped
        elif self._depth == 0:
            self._depth = int(char == "{")
            return
        elif self._depth == 1 and char == ":" and self._key is None:
            self._key = self._value()
            is_known = self._key in _ARGUMENT_KEYS + _OTHER_KEYS
            self.has_ended = self._names is not None and not is_known and not self.has_arguments
            return
        elif self._depth == 1 and char in ",}]":
            return self._end_member(char)
        elif char == '"':
            self._in_string = True
        elif char in "{[":
            if self._depth == 1 and char == "{" and self._key in _ARGUMENT_KEYS:
                self.has_arguments = True
            self._depth += 1
        elif char in "}]":
            self._depth -= 1
        if self.has_arguments and not self.has_whole_arguments:
            self.arguments.append(char)
            self.has_whole_arguments = self._depth == 1
        else:
            self._member.append(char)

    def _end_member(self, char: str) -> None:
        key, value = self._key, self._value()
        self._key = None
        if key == "name" and not self.name and isinstance(value, str):
            if self._names is not None and value not in self._names:
                self.has_ended = True
                return
            self.name = value
        self.has_ended = char != ","
        if not self.has_arguments and (key in _ARGUMENT_KEYS or self.has_ended):
            # Some models write the arguments as a string, and some leave them out.
            is_text = key in _ARGUMENT_KEYS and isinstance(value, str) and value
            self.arguments.append(value if is_text else "{}")
            self.has_arguments = self.has_whole_arguments = True

    def _value(self) -> Any:
        text, self._member = "".join(self._member), []
        try:
            return msgspec.json.decode(text, type=str)
        except msgspec.DecodeError:
            return ...
