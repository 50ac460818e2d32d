"""Splits one choice's text into reasoning, content and tool calls, whether streamed or not."""

import functools
from collections.abc import Callable

import msgspec

from router.chat.parts import CallEnd, CallStart, Content, Part, Reasoning, find_marker
from router.chat.reasoning import ReasoningParser, Thinking
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import ToolParser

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


class ExpectedParts(msgspec.Struct, frozen=True):
    """What an answer may hold besides content."""

    thinking: Thinking | None = None
    tool_use: ToolUse | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.thinking or self.tool_use)

    def within(self, max_tokens: int) -> "ExpectedParts":
        """Drops a thinking budget that the answer cannot exceed, which saves its grammar."""
        if self.thinking and (self.thinking.budget_tokens or 0) + 1 >= max_tokens:
            return ExpectedParts(
                Thinking(self.thinking.format, self.thinking.is_open), self.tool_use
            )
        return self


class Splitter:
    def __init__(
        self, expected: ExpectedParts, answer_filter: AnswerFilter = lambda *given: given
    ) -> None:
        use, self._filter = expected.tool_use, answer_filter
        self._reasoning = ReasoningParser(expected.thinking) if expected.thinking else None
        self._calls = use.parser() if use else None
        self._early_calls = _CallsInReasoning(use) if use and self._reasoning else None
        self._several = bool(use and use.several)
        self.has_whole_calls = False  # There is at least one call, and none is unfinished.
        self.is_over = False  # The one call that was allowed has been made.
        self.was_reasoning = False  # The last text was reasoning, or one of its markers.

    def add(self, text: str, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        if self._reasoning:
            was_within = self._reasoning.is_within
            reasoning, text = self._reasoning.add(text, is_last)
            is_within = self._reasoning.is_within
            self.was_reasoning = was_within or is_within
            if self._early_calls and (self.was_reasoning or reasoning):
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
        for part in answer:
            parts.append(part)
            if isinstance(part, CallStart | CallEnd):
                self.has_whole_calls = isinstance(part, CallEnd)
                if self.has_whole_calls and not self._several:
                    self.is_over = True
                    break
        return parts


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
            cut, end = find_marker(text, 0, self._use.format.markers[0], is_last)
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
