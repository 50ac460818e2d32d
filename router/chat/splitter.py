"""One choice's text, split into reasoning, content and tool calls, streamed or not."""

import msgspec

from router.chat.parts import Call, CallEnd, Content, Part, Reasoning
from router.chat.reasoning import ReasoningReader, Thinking
from router.chat.tools.base import Tool, ToolFormat


class ToolUse(msgspec.Struct, frozen=True):
    format: ToolFormat
    tools: tuple[Tool, ...]  # Those that may be called.
    is_required: bool
    several: bool


class Expected(msgspec.Struct, frozen=True):
    """What an answer may hold besides content."""

    thinking: Thinking | None = None
    tool_use: ToolUse | None = None


class Splitter:
    def __init__(self, expected: Expected) -> None:
        use = expected.tool_use
        self._reasoning = ReasoningReader(expected.thinking) if expected.thinking else None
        self._calls = use.format.reader(use.tools) if use else None
        self._several = bool(use and use.several)
        self.has_whole_calls = False  # At least one, and none that is unfinished.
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
            if isinstance(part, Call | CallEnd):
                self.has_whole_calls = isinstance(part, CallEnd)
                if self.has_whole_calls and not self._several:
                    self.is_over = True
                    break
        return parts
