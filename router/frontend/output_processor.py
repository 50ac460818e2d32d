"""Turns one choice's tokens into deltas, the output events that every API dialect reads."""

from typing import Literal

import msgspec

from engine.protocol.messages import Token
from router.chat.parts import Content, Part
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

    def as_parts(self) -> list[Part]:
        return [Content(self.text)] if self.parts is None else self.parts


class OutputProcessor:
    __slots__ = ("_detokenizer", "_length", "_shows_stop", "_stops", "index", "splitter")

    def __init__(self, index: int, request: GenerateRequest, prepared: PreparedRequest) -> None:
        self.index = index
        # A completion continues its prompt's text. A chat's answer starts afresh.
        prompt_ids = prepared.records[index // request.n].prompt_ids
        context = () if prepared.is_chat else prompt_ids
        self._detokenizer = Detokenizer(prepared.vocabulary, context)
        self._shows_stop = request.sampling.include_stop_str_in_output
        self._stops = StopMatcher(request.stop, self._shows_stop, request.sampling.min_tokens)
        self.splitter = None if prepared.expected.is_plain else Splitter(prepared.expected)
        self._length = 0

    def add(self, token: Token) -> OutputDelta:
        reason: FinishReason | None = token.finish_reason
        is_shown = reason != "stop" or self._shows_stop
        text = self._detokenizer.add(token.token_id) if is_shown else ""
        if reason:
            text += self._detokenizer.flush()
        offset = self._length
        self._length += len(text)
        text = self._stops.add(text, reason is not None)
        if self._stops.matched:
            reason = "stop"
        if not (splitter := self.splitter):
            return OutputDelta(self.index, token, text, reason, offset)
        parts = splitter.add(text, reason is not None)
        if splitter.is_over or (reason == "stop" and splitter.has_whole_calls):
            reason = "tool_calls"
        return OutputDelta(self.index, token, text, reason, offset, parts)
