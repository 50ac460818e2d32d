"""Turns one choice's tokens into deltas, the output events that every API dialect reads."""

import functools
from collections.abc import Mapping
from typing import Literal

import msgspec

from engine.protocol.messages import Token
from router.chat.parts import Content, Part, Reasoning
from router.chat.splitter import Splitter
from router.frontend.detokenizer import Detokenizer, StopMatcher
from router.frontend.input_processor import PreparedRequest
from router.frontend.request import GenerateRequest

FinishReason = Literal["stop", "length", "tool_calls"]


class OutputDelta(msgspec.Struct, frozen=True, gc=False):
    """One token of one choice, with the text that it has released."""

    index: int  # Choices are numbered across all of a request's prompts.
    token: Token
    text: str
    finish_reason: FinishReason | None = None
    offset: int = 0  # The token begins here in the choice's text.
    parts: list[Part] | None = None  # The text is split only if it may hold reasoning or calls.
    stop_string: str = ""  # It has ended the answer.

    def as_parts(self) -> list[Part]:
        return [Content(self.text)] if self.parts is None else self.parts


class OutputProcessor:
    __slots__ = (
        "_detokenizer",
        "_hidden_stops",
        "_is_plain",
        "_length",
        "_shows_reasoning",
        "_shows_stop",
        "_stops",
        "index",
        "splitter",
    )

    def __init__(self, index: int, request: GenerateRequest, prepared: PreparedRequest) -> None:
        self.index = index
        # A completion continues its prompt's text. A chat's answer starts afresh.
        prompt_ids = prepared.records[index // request.n].prompt_ids
        context = () if prepared.is_chat else prompt_ids
        self._detokenizer = Detokenizer(prepared.vocabulary, context)
        self._shows_stop = request.sampling.include_stop_str_in_output
        self._shows_reasoning, self._hidden_stops = request.include_reasoning, prepared.hidden_stops
        self._stops = StopMatcher(request.stop, self._shows_stop, request.sampling.min_tokens)
        self.splitter = None
        if not prepared.expected.is_plain:
            # A method of this object would form a cycle, which keeps the request for longer.
            answer_filter = functools.partial(_until_stop, self._stops, self._hidden_stops)
            self.splitter = Splitter(prepared.expected, answer_filter)
        self._is_plain = not (self.splitter or request.stop)  # Nothing is sought in the text.
        self._length = 0

    def add(self, token: Token) -> OutputDelta:
        reason: FinishReason | None = token.finish_reason
        if self._is_plain and not reason:
            text, offset = self._detokenizer.add(token.token_id), self._length
            self._length += len(text)
            return OutputDelta(self.index, token, text, None, offset)
        is_shown = reason != "stop" or self._shows_stop
        text = self._detokenizer.add(token.token_id) if is_shown else ""
        hidden = self._hidden_stops.get(token.token_id, "") if is_shown else ""
        if reason or hidden:
            text += self._detokenizer.flush()
        offset, parts = self._length, None
        self._length += len(text)
        if splitter := self.splitter:
            parts = splitter.add(text + hidden, reason is not None)
            if not self._shows_reasoning:
                parts = [part for part in parts if not isinstance(part, Reasoning)]
        else:
            text, _ = _until_stop(self._stops, self._hidden_stops, text + hidden, bool(reason))
        if stop_string := self._stops.matched:
            reason = "stop"
        if splitter and (splitter.is_over or (reason == "stop" and splitter.has_whole_calls)):
            reason = "tool_calls"
        return OutputDelta(self.index, token, text, reason, offset, parts, stop_string)


def _until_stop(
    stops: StopMatcher, hidden_stops: Mapping[int, str], text: str, is_last: bool
) -> tuple[str, bool]:
    """Special tokens that a stop string names are matched, but are still left out of the text."""
    text = stops.add(text, is_last)
    for hidden in hidden_stops.values():
        text = text.replace(hidden, "")
    return text, is_last or bool(stops.matched)
