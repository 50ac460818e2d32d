"""Splits one choice's text into reasoning, content and tool calls, whether streamed or not."""

import functools
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from router.chat.parts import CallEnd, CallStart, Content, Part, Reasoning, find_marker
from router.chat.reasoning import ReasoningParser, Thinking
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import ToolParser
from router.chat.tools.formats.harmony_calls import MessageReader

# It takes the next text of the answer, and whether that is the last. It returns both, since a stop
# string may hold text back or end the answer.
AnswerFilter = Callable[[str, bool], tuple[str, bool]]

_MAX_HELD_CHARS = 1 << 18


class ToolUse(msgspec.Struct, frozen=True, dict=True):
    format: ToolFormat
    tools: tuple[Tool, ...]  # The answer may call only these tools.
    is_required: bool
    several: bool
    is_restricted: bool = False  # The model is shown further tools, which it must not call.

    @functools.cached_property
    def offered(self) -> OfferedTools:
        return OfferedTools(self.tools)

    def parser(self) -> ToolParser:
        return ToolParser(lambda cursor: self.format.parse(cursor, self.offered))


class Channels(msgspec.Struct, frozen=True):
    """An answer in Harmony, which has headers to take off even without reasoning or tools."""

    is_begun: bool = False  # The prompt ends within the final message.
    splits_reasoning: bool = True


class ExpectedParts(msgspec.Struct, frozen=True):
    """What an answer may hold besides content."""

    thinking: Thinking | None = None
    tool_use: ToolUse | None = None
    channels: Channels | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.thinking or self.tool_use or self.channels)

    def within(self, max_tokens: int) -> "ExpectedParts":
        """Drops a thinking budget that the answer cannot exceed, which saves its grammar."""
        if self.thinking and (self.thinking.budget_tokens or 0) + 1 >= max_tokens:
            return replace(self, thinking=replace(self.thinking, budget_tokens=None))
        return self


class Splitter:
    def __init__(
        self, expected: ExpectedParts, answer_filter: AnswerFilter = lambda *given: given
    ) -> None:
        use, channels = expected.tool_use, expected.channels
        self._answer: _HarmonyAnswer | _MarkedAnswer
        if channels:
            self._answer = _HarmonyAnswer(channels, use, answer_filter)
        else:
            self._answer = _MarkedAnswer(expected.thinking, use, answer_filter)
        self._several = bool(use and use.several)
        self.has_whole_calls = False  # There is at least one call, and none is unfinished.
        self.is_over = False  # The one call that was allowed has been made.
        self.was_reasoning = False  # The last text was reasoning, or one of its markers.

    def add(self, text: str, is_last: bool) -> list[Part]:
        was_within = self._answer.is_reasoning
        parts = self._answer.add(text, is_last)
        self.was_reasoning = was_within or self._answer.is_reasoning
        for count, part in enumerate(parts, 1):
            if isinstance(part, CallStart | CallEnd):
                self.has_whole_calls = isinstance(part, CallEnd)
                if self.has_whole_calls and not self._several:
                    self.is_over = True
                    return parts[:count]
        return parts


class _MarkedAnswer:
    """An answer that begins with its reasoning, and then has content with calls in it."""

    def __init__(
        self, thinking: Thinking | None, use: ToolUse | None, answer_filter: AnswerFilter
    ) -> None:
        self._filter = answer_filter
        self._reasoning = ReasoningParser(thinking) if thinking else None
        self._calls = use.parser() if use else None
        self._early_calls = _CallsInReasoning(use) if use and thinking else None

    @property
    def is_reasoning(self) -> bool:
        return bool(self._reasoning and self._reasoning.is_within)

    def add(self, text: str, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        if self._reasoning:
            was_within = self._reasoning.is_within
            reasoning, text = self._reasoning.add(text, is_last)
            is_within = self._reasoning.is_within
            if self._early_calls and (was_within or is_within or reasoning):
                reasoning = self._early_calls.add(reasoning, is_last or not is_within)
            if reasoning:
                parts.append(Reasoning(reasoning))
        text, is_last = self._filter(text, is_last)
        if not self._calls:
            return [*parts, Content(text)] if text else parts
        answer = self._calls.add(text, is_last)
        if early := self._early_calls:
            if any(isinstance(part, CallStart) for part in answer):
                early.calls = []  # Those were a draft.
            answer = answer + early.calls if is_last else answer
        return parts + answer


class _HarmonyAnswer:
    """An answer whose messages come in any order. Only their content goes through the filter."""

    def __init__(
        self, channels: Channels, use: ToolUse | None, answer_filter: AnswerFilter
    ) -> None:
        self._filter = answer_filter
        offered = use.offered if use else None
        self._reader = MessageReader(offered, channels.is_begun, channels.splits_reasoning)
        self._parser = ToolParser(self._reader.read)

    @property
    def is_reasoning(self) -> bool:
        return self._reader.is_reasoning

    def add(self, text: str, is_last: bool) -> list[Part]:
        """The filter counts the tokens, so it is called once for each, even one without content."""
        parts: list[Part] = []
        content, is_counted = "", False
        for part in self._parser.add(text, is_last):
            if isinstance(part, Content):
                content += part.text
                continue
            if content or not is_counted:
                # What the filter holds back must come out before any other part does.
                parts += self._filtered(content, is_last=True)
                content, is_counted = "", True
            parts.append(part)
        return parts + self._filtered(content, is_last) if content or not is_counted else parts

    def _filtered(self, content: str, is_last: bool) -> list[Part]:
        content, _ = self._filter(content, is_last)
        return [Content(content)] if content else []


class _CallsInReasoning:
    """Some models end their reasoning with their calls, and close it only later or never.

    So the reasoning is held back from a call's marker on, until it is known how it ends.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use, self._undecided = use, ""
        self._held: list[str] = []
        self._held_chars = 0
        self.calls: list[Part] = []

    def add(self, text: str, is_last: bool) -> str:
        """Returns the text that is now known to be reasoning."""
        shown = ""
        if not self._held:
            text, self._undecided = self._undecided + text, ""
            cut, end = find_marker(text, 0, self._use.format.markers[:1], is_last)
            shown, text = text[:cut], text[cut:]
            if end is None:
                self._undecided = text
                return shown
        self._held.append(text)
        self._held_chars += len(text)
        if not is_last:
            return shown
        text, self._held = "".join(self._held), []
        if self._held_chars <= _MAX_HELD_CHARS:
            parts = self._use.parser().add(text, True)
            calls = [p for p in parts if not isinstance(p, Content) or p.text.strip()]
            if calls and isinstance(calls[-1], CallEnd):
                self.calls = [part for part in calls if not isinstance(part, Content)]
                text = "".join(part.text for part in calls if isinstance(part, Content))
        return shown + text
