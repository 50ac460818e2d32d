"""What every route's reply does with an answer's pieces, and what chats and completions share."""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import UNSET

from engine.protocol.messages import AttemptId, Token
from router.api.schemas import (
    ChatCompletion,
    Completion,
    CompletionTokensDetails,
    PromptTokensDetails,
    TokenUsage,
)
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta

_TEXT_MARK = "<text>"
_DONE = b"data: [DONE]\n\n"


def event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class Reply(ABC):
    """Its methods are called from the answer's first piece on, but for `explain`."""

    def __init__(self, answer: Generation, model: str) -> None:
        self.answer = answer
        self._model = model
        self._created = int(time.time())

    @abstractmethod
    def whole(self, pieces: list[OutputDelta]) -> Any: ...

    @abstractmethod
    def opening(self) -> bytes:
        """What a stream begins with."""

    @abstractmethod
    def events(self, piece: OutputDelta) -> bytes: ...

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes: ...

    def explain(self, error: ApiError) -> ApiError:
        """In this route's terms."""
        return error


class ChoicesReply(Reply):
    """A stream has an event for every token, even one without text, so clients can time them."""

    # By choice. Between its first and its last, chunks differ only in their text.
    _around_text: dict[int, tuple[bytes, bytes]] | None = None

    @abstractmethod
    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> Completion | ChatCompletion:
        """With a choice for each run of pieces."""

    def whole(self, pieces: list[OutputDelta]) -> Completion | ChatCompletion:
        runs: dict[int, list[OutputDelta]] = {}
        for piece in pieces:
            runs.setdefault(piece.index, []).append(piece)
        reply = self._reply([runs[0]], is_chunk=False)
        choices: list[Any] = reply.choices
        for index in range(1, len(runs)):
            # Each is encoded as it is made. All at once, they could hold the GIL for seconds.
            [choice] = self._reply([runs[index]], is_chunk=False).choices
            choices.append(msgspec.Raw(msgspec.json.encode(choice)))
        reply.usage = self._usage()
        return reply

    def opening(self) -> bytes:
        body = self.answer.body
        has_more = body.return_token_ids or body.stream_options.continuous_usage_stats
        self._around_text = None if has_more or body.alternatives is not None else {}
        return b""

    def events(self, piece: OutputDelta) -> bytes:
        arounds = self._around_text
        is_middle = piece.token.position and not piece.finish_reason
        if arounds is None or not is_middle or piece.parts is not None:
            return self._chunk(piece)
        if not (around := arounds.get(piece.index)):
            sample = self._chunk(OutputDelta(piece.index, Token(AttemptId(""), 1, 0), _TEXT_MARK))
            before, _, after = sample.rpartition(msgspec.json.encode(_TEXT_MARK))
            around = arounds[piece.index] = before, after
        return msgspec.json.encode(piece.text).join(around)

    def ending(self, error: ApiError | None) -> bytes:
        if error:
            return event(error.body()) + _DONE
        if not self.answer.body.stream_options.include_usage:
            return _DONE
        chunk = self._reply([], is_chunk=True)
        chunk.usage = self._usage()
        return event(chunk) + _DONE

    def _chunk(self, piece: OutputDelta) -> bytes:
        return self._event(self._reply([[piece]], is_chunk=True))

    def _event(self, chunk: Completion | ChatCompletion) -> bytes:
        if (options := self.answer.body.stream_options).include_usage:
            chunk.usage = self._usage() if options.continuous_usage_stats else None
        return event(chunk)

    def _usage(self) -> TokenUsage:
        usage, reasons = self.answer.usage, self.answer.job.expected.thinking
        return TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(usage.reasoning_tokens) if reasons else UNSET,
        )
