"""Splits one choice's text into reasoning, content and tool calls, whether streamed or not."""

import functools

import msgspec

from router.chat.parts import CallEnd, CallStart, Content, Part, Reasoning
from router.chat.reasoning import ReasoningParser, Thinking
from router.chat.tools.base import OfferedTools, Tool, ToolFormat
from router.chat.tools.cursor import ToolParser


class ToolUse(msgspec.Struct, frozen=True, dict=True):
    format: ToolFormat
    tools: tuple[Tool, ...]  # The answer may call only these tools.
    is_required: bool
    several: bool

    @functools.cached_property
    def offered(self) -> OfferedTools:
        return OfferedTools(self.tools)


class ExpectedParts(msgspec.Struct, frozen=True):
    """What an answer may hold besides content."""

    thinking: Thinking | None = None
    tool_use: ToolUse | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.thinking or self.tool_use)


class Splitter:
    def __init__(self, expected: ExpectedParts) -> None:
        use = expected.tool_use
        self._reasoning = ReasoningParser(expected.thinking) if expected.thinking else None
        self._calls = (
            ToolParser(lambda cursor: use.format.parse(cursor, use.offered)) if use else None
        )
        self._several = bool(use and use.several)
        self.has_whole_calls = False  # There is at least one call, and none is unfinished.
        self.is_over = False  # The one call that was allowed has been made.
        self.was_reasoning = False  # The last text was reasoning, or one of its markers.

    def add(self, text: str, is_last: bool) -> list[Part]:
        parts: list[Part] = []
        if self._reasoning:
            was_within = self._reasoning.is_within
            reasoning, text = self._reasoning.add(text, is_last)
            self.was_reasoning = was_within or self._reasoning.is_within
            if reasoning:
                parts.append(Reasoning(reasoning))
        if not self._calls:
            return [*parts, Content(text)] if text else parts
        for part in self._calls.add(text, is_last):
            parts.append(part)
            if isinstance(part, CallStart | CallEnd):
                self.has_whole_calls = isinstance(part, CallEnd)
                if self.has_whole_calls and not self._several:
                    self.is_over = True
                    break
        return parts
