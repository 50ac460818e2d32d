"""Harmony, in which gpt-oss answers: a series of messages, each with a header and a body.

    <|channel|>analysis<|message|>Reasoning<|end|><|start|>assistant
    <|channel|>commentary to=functions.name <|constrain|>json<|message|>{"a": 1}<|call|>

A message with a recipient is a call. Of the others, those on the channel `analysis` are reasoning,
and those on `final` and `commentary` are content. The prompt has the first `<|start|>assistant`.
"""

import re
from collections.abc import Sequence

from router.chat.parts import Arguments, CallEnd, CallStart, Content, Reasoning
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import Cursor, Step, likely_name
from router.chat.tools.json_scanner import Sink, read_arguments
from router.structured.lark import Lark, literal

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
NEXT_MESSAGE = f"{START}assistant"
_NAMESPACE = "functions."
_RECIPIENT = "to="
_HEADER_MARKERS = (START, CHANNEL, CONSTRAIN)
_ENDINGS = (END, CALL, RETURN)
_MAX_HEADER_FIELDS = 8
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*([a-z]*)")
_RECIPIENT_NAME = re.compile(rf"(?:^|[\s>]){_RECIPIENT}([^<]*)")


class HarmonyCalls(ToolFormat):
    markers = (CHANNEL, START, CONSTRAIN, MESSAGE, *_ENDINGS)
    stop_markers = (CALL, RETURN)
    inner_markers = (END,)
    call_ids = "call_{number}"
    sign = re.compile(re.escape(f"{CHANNEL}final{MESSAGE}"))

    def write(self, name: str, arguments: str) -> str:
        return f" {_RECIPIENT}{_NAMESPACE}{name}{CHANNEL}commentary json{MESSAGE}{arguments}{CALL}"

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        return NEXT_MESSAGE.join(self.write(name, arguments) for name, arguments in calls)

    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        return MessageReader(offered).read(cursor)

    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        """There is never a second call, since the marker that ends the first is a stop token."""
        call = lark.rule(
            " | ".join(
                _call(lark, literal(tool.name), lark.json(tool.parameters, not tool.is_strict))
                for tool in tools
            )
        )
        if not after_text:
            return call
        return lark.rule(f"{message(lark, 'commentary')}? ({call} | {final(lark)})")


def message(lark: Lark, channel: str, max_tokens: int | None = None) -> str:
    """Returns an expression for a message of free text, and the start of the next one."""
    return lark.rule(
        f"{lark.markers(CHANNEL, channel, MESSAGE)} {rest_of_message(lark, max_tokens)}"
    )


def rest_of_message(lark: Lark, max_tokens: int | None = None) -> str:
    return f"{lark.through(END, max_tokens)} {lark.marker(NEXT_MESSAGE)}"


def final(lark: Lark, body: str = f"{Lark.any_text}?") -> str:
    """Returns an expression for the last message, whose end is a stop token."""
    return lark.rule(f"{lark.markers(CHANNEL, 'final')} {_body_opening(lark)} ({body})")


def any_call(lark: Lark) -> str:
    """Returns an expression for a call of any name, with any text as its arguments."""
    return _call(lark, r"/[^\s<>]+/", lark.any_text)


def _call(lark: Lark, name: str, arguments: str) -> str:
    """The recipient may stand before the channel or after it."""
    to = f"{literal(f' {_RECIPIENT}{_NAMESPACE}')} {name}"
    channel = lark.markers(CHANNEL, "commentary")
    return f"({to} {channel} | {channel} {to}) {_body_opening(lark)} {arguments}"


def _body_opening(lark: Lark) -> str:
    """The model may announce JSON in the header, and has two ways to."""
    announced = f'(" "? {lark.marker(CONSTRAIN)} "json" | " " "json")?'
    return lark.rule(f"{announced} {lark.marker(MESSAGE)}")


class MessageReader:
    """Reads one answer. Text that has no header, as after a client's prefill, is content."""

    def __init__(
        self, offered: OfferedTools | None, is_begun: bool = False, splits_reasoning: bool = True
    ) -> None:
        """With `is_begun`, the prompt ends within the body of the final message."""
        self._offered, self._is_begun = offered, is_begun
        self._private: type[Content | Reasoning] = Reasoning if splits_reasoning else Content
        self._seen: set[type[Content | Reasoning]] = set()
        self.is_reasoning = False

    def read(self, cursor: Cursor) -> Step[None]:
        is_open = not self._is_begun or (yield from self._read_text(cursor, Content))
        while is_open:
            header = yield from _read_header(cursor)
            recipient, channel = _RECIPIENT_NAME.search(header), _CHANNEL_NAME.search(header)
            addressed = recipient[1].strip() if recipient else ""
            is_addressed = addressed not in ("", "assistant", "user")
            if is_addressed and (yield from self._read_call(cursor, addressed)):
                is_open = yield from _read_body(cursor, lambda text: None)
            else:
                # What goes to a tool that nobody will run is not meant for the user either.
                is_private = is_addressed or (channel and channel[1] == "analysis")
                is_open = yield from self._read_text(
                    cursor, self._private if is_private else Content
                )

    def _read_call(self, cursor: Cursor, recipient: str) -> Step[bool]:
        """Returns whether the message is a call that the client can take."""
        if self._offered is None:
            return False
        name = recipient.removeprefix(_NAMESPACE).removesuffix(" json")
        if name not in self._offered.names:
            name = likely_name(name.partition(" ")[0], ())
        yield from cursor.skip_space()
        if not (name and (start := (yield from cursor.peek("{", *_ENDINGS)))):
            return False
        cursor.parts.append(CallStart(name))
        if start == "{":
            yield from read_arguments(cursor)
        else:
            cursor.parts += [Arguments("{}"), CallEnd()]
        return True

    def _read_text(self, cursor: Cursor, kind: type[Content | Reasoning]) -> Step[bool]:
        gap = "\n" if kind in self._seen else ""  # It keeps two messages of a kind apart.

        def send(text: str) -> None:
            nonlocal gap
            cursor.parts.append(kind(gap + text))
            self._seen.add(kind)
            gap = ""

        self.is_reasoning = kind is Reasoning
        is_open = yield from _read_body(cursor, send)
        self.is_reasoning &= not is_open
        return is_open


def _read_header(cursor: Cursor) -> Step[str]:
    """Reads through the marker that begins the body. Returns nothing if no header comes next."""
    space = yield from cursor.skip_space()
    if not (yield from cursor.peek(_RECIPIENT, MESSAGE, *_HEADER_MARKERS)):
        cursor.put_back(space)
        return ""
    header = yield from cursor.word()
    for _ in range(_MAX_HEADER_FIELDS):
        yield from cursor.skip_space()
        if not (marker := (yield from cursor.peek(*_HEADER_MARKERS))):
            break
        yield from cursor.take(marker)
        header += marker + (yield from cursor.word())
    yield from cursor.take(MESSAGE)
    return header


def _read_body(cursor: Cursor, sink: Sink) -> Step[bool]:
    """Returns whether another message may follow. A new header also ends the body."""
    marker = yield from cursor.until(*_ENDINGS, START, CHANNEL, sink=sink)
    if marker in _HEADER_MARKERS:
        cursor.put_back(marker)
    return bool(marker)
