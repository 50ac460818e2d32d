"""How models mark their reasoning, and the parser that takes it off the front of an answer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import msgspec

from router.chat.parts import MAX_SPACE_CHARS, find_marker
from router.chat.tools.formats.harmony_calls import CHANNEL, END, MESSAGE, NEXT_MESSAGE

_State = Literal["before", "opened", "within", "closed", "answer", "after"]


class ReasoningFormat(msgspec.Struct, frozen=True):
    opening: str
    closing: str
    gap: str = "\n\n"  # In an empty block, this stands on both sides of the closing.
    space_after: str = "\n"  # These characters are dropped from the start of the answer.
    has_switch: bool = False  # Every template of this format can turn the reasoning off.
    # The answer after the reasoning stands between these two, which are no part of it.
    answer_opening: str = ""
    answer_closing: str = ""
    tokens: tuple[str, ...] = ()  # These parts of the markers are tokens of their own.
    sign: str = ""  # If the closing is not enough, this marks a template's source.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.answer_opening, self.answer_closing, *self.tokens


_THINK = ReasoningFormat("<think>", "</think>")
_THINK_NAMES = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "nemotron_v3"),
    *("minimax_m2", "minimax_m2_append_think", "granite_thinking_parser"),
    "nano_v3",  # NVIDIA's plugin for vLLM has this name.
)
# Harmony's reasoning is a message among others, which the reader of its tool format takes apart.
HARMONY = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}", END + NEXT_MESSAGE, sign=f"{CHANNEL}analysis{MESSAGE}"
)
# The keys are the values of `reasoning_parser`, which are vLLM's names where it has one.
REASONING_FORMATS: Mapping[str, ReasoningFormat] = MappingProxyType(
    {
        **dict.fromkeys(_THINK_NAMES, _THINK),
        "openai_gptoss": HARMONY,
        "mistral": ReasoningFormat("[THINK]", "[/THINK]", gap=""),
        "gemma4": ReasoningFormat(
            "<|channel>thought", "<channel|>", gap="\n", has_switch=True, tokens=("<|channel>",)
        ),
        "granite": ReasoningFormat(
            "Here is my thought process:",
            "Here is my response:",
            space_after=" \n",
            has_switch=True,
        ),
        "granite33": ReasoningFormat(
            "<think>",
            "</think>",
            has_switch=True,
            answer_opening="<response>",
            answer_closing="</response>",
            sign="<response></response>",
        ),
    }
)


class Thinking(msgspec.Struct, frozen=True):
    """An answer that may begin with reasoning."""

    format: ReasoningFormat
    is_open: bool  # The prompt has begun the reasoning.
    budget_tokens: int | None = None  # A grammar closes the reasoning after so many.


class ReasoningParser:
    def __init__(self, thinking: Thinking) -> None:
        self._format = thinking.format
        self._state: _State = "opened" if thinking.is_open else "before"
        self._held = ""

    @property
    def is_within(self) -> bool:
        return self._state in ("opened", "within")

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what is known to follow it."""
        text, self._held, reasoning = self._held + text, "", ""
        format = self._format
        if self._state == "before":
            text = self._enter(text, format.opening, "opened", is_last)
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "within"
        if self._state == "within":
            reasoning, text = self._leave(text, format.closing, "closed", is_last)
        if self._state == "closed" and (text := text.lstrip(format.space_after)):
            if format.answer_opening:
                text = self._enter(text, format.answer_opening, "answer", is_last)
            else:
                self._state = "after"
        if self._state == "answer":
            text = "".join(self._leave(text, format.answer_closing, "after", is_last))
        return reasoning, text

    def _enter(self, text: str, marker: str, state: _State, is_last: bool) -> str:
        """Goes to the state if the text begins with the marker. Returns the text that is left."""
        start = text.lstrip()
        if len(text) - len(start) <= MAX_SPACE_CHARS:
            if start.startswith(marker):
                self._state = state
                return start.removeprefix(marker)
            if marker.startswith(start) and not is_last:
                self._held = text
                return ""
        self._state = "after"
        return text

    def _leave(self, text: str, marker: str, state: _State, is_last: bool) -> tuple[str, str]:
        """Goes to the state if the text has the marker. Returns the text before it and after it."""
        cut, end = find_marker(text, 0, [marker], is_last)
        if end is None:
            self._held = text[cut:]
            return text[:cut], ""
        self._state = state
        return text[:cut], text[end:]
