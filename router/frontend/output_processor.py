"""One choice of an answer: its tokens go in, and come out with the text that each has released."""

from typing import Literal

import msgspec

from engine.protocol.messages import Token
from router.api.requests import ChatBody, CompletionBody
from router.chat.parts import Content, Part
from router.chat.splitter import Splitter
from router.frontend.detokenizer import Detokenizer, StopMatcher
from router.frontend.input_processor import Job

Finish = Literal["stop", "length", "tool_calls"]


class OutputDelta(msgspec.Struct, frozen=True, gc=False):
    index: int  # The choice's, in the reply.
    token: Token
    text: str
    finish_reason: Finish | None = None
    offset: int = 0  # Where the token begins in the choice's text.
    parts: list[Part] | None = None  # The text, if it is split.

    def as_parts(self) -> list[Part]:
        return [Content(self.text)] if self.parts is None else self.parts


class Choice:
    __slots__ = ("_body", "_detokenizer", "_length", "_stops", "index", "splitter")

    def __init__(self, index: int, body: ChatBody | CompletionBody, job: Job) -> None:
        self.index, self._body = index, body
        # A completion continues its prompt's text. A chat's answer starts afresh.
        prompt_ids = job.records[index // body.n].prompt_ids
        context = prompt_ids if isinstance(body, CompletionBody) else ()
        self._detokenizer = Detokenizer(job.vocabulary, context)
        self._stops = StopMatcher(body.stops, body.include_stop_str_in_output, body.min_tokens)
        is_split = job.expected.thinking or job.expected.tool_use
        self.splitter = Splitter(job.expected) if is_split else None
        self._length = 0

    def add(self, token: Token) -> OutputDelta:
        reason: Finish | None = token.finish_reason
        is_shown = reason != "stop" or self._body.include_stop_str_in_output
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
