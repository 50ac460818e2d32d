"""How models mark their reasoning, and the parser that takes it off the front of an answer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import msgspec

from router.chat.parts import MAX_SPACE_CHARS, find_marker


class ReasoningFormat(msgspec.Struct, frozen=True):
    opening: str
    closing: str


_THINK = ReasoningFormat("<think>", "</think>")
# The keys are the values of `reasoning_parser`, which are vLLM's names.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = MappingProxyType(
    dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47"), _THINK)
)


class Thinking(msgspec.Struct, frozen=True):
    """An answer that may begin with reasoning."""

    format: ReasoningFormat
    is_open: bool  # The prompt has begun the reasoning.
    budget_tokens: int | None = None  # A grammar closes the reasoning after so many.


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
            if len(text) - len(start) > MAX_SPACE_CHARS:
                self._state = "after"
            elif start.startswith(opening):
                self._state, text = "opened", start.removeprefix(opening)
            elif opening.startswith(start) and not is_last:
                self._held, text = text, ""
            else:
                self._state = "after"
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "within"
        if self._state == "within":
            cut, end = find_marker(text, 0, self._format.closing, is_last)
            reasoning = text[:cut]
            if end is None:
                self._held, text = text[cut:], ""
            else:
                self._state, text = "closed", text[end:]
        if self._state == "closed" and (text := text.lstrip("\n")):
            self._state = "after"
        return reasoning, text
