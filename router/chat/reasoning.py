"""How models mark their reasoning, and the parser that takes it off the front of an answer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import msgspec

from router.chat.parts import split_before


class ReasoningFormat(msgspec.Struct, frozen=True):
    opening: str
    closing: str


_THINK = ReasoningFormat("<think>", "</think>")
# The keys are the values of `reasoning_parser`, which are vLLM's names.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = MappingProxyType(
    {"qwen3": _THINK, "deepseek_r1": _THINK}
)


class Thinking(msgspec.Struct, frozen=True):
    """An answer that may begin with reasoning."""

    format: ReasoningFormat
    is_open: bool  # The prompt has begun the reasoning.


class ReasoningParser:
    def __init__(self, thinking: Thinking) -> None:
        self._format = thinking.format
        self._state: Literal["before", "opened", "within", "closed", "after"]
        self._state = "opened" if thinking.is_open else "before"
        self._held = ""

    @property
    def is_within(self) -> bool:
        return self._state in ("opened", "within")

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what is known to follow it."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "before":
            opening, start = self._format.opening, text.lstrip()
            if start.startswith(opening):
                self._state, text = "opened", start.removeprefix(opening)
            elif opening.startswith(start) and not is_last:
                self._held, text = text, ""
            else:
                self._state = "after"
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "within"
        if self._state == "within":
            reasoning, rest, is_closed = split_before(text, self._format.closing, is_last)
            if is_closed:
                self._state, text = "closed", rest.partition(self._format.closing)[2]
            else:
                self._held, text = rest, ""
        if self._state == "closed" and (text := text.lstrip("\n")):
            self._state = "after"
        return reasoning, text
