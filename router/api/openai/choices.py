"""What the replies of completions and chats share: a list of choices, usage, and chunks."""

import time
from abc import abstractmethod
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import UNSET

from engine.protocol.messages import AttemptId, Token
from router.api.dialect import ReplyEncoder
from router.api.json_pieces import encode_pieces
from router.api.openai.errors import error_body
from router.api.openai.fields import GenerationBody
from router.api.openai.schemas import (
    ChatCompletion,
    Completion,
    CompletionTokensDetails,
    PromptTokensDetails,
    TokenUsage,
)
from router.chat.parts import Content, Part, Reasoning
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta

_TEXT_MARK = "<text>"
_DONE = b"data: [DONE]\n\n"


class Answer(Protocol):
    """What one choice has produced, either in all or for one chunk."""

    def add(self, delta: OutputDelta) -> int:
        """Returns the bytes that the delta takes here."""


AnswerT = TypeVar("AnswerT", bound=Answer)


class ChoicesEncoder(ReplyEncoder, Generic[AnswerT]):
    """A stream has an event for every token, even one without text, so clients can time them."""

    logprob_bytes: int  # A token's log-probability, or an alternative, takes about this much JSON.

    def __init__(self, body: GenerationBody, generation: Generation) -> None:
        self._generation, self._stream_options = generation, body.stream_options
        self.shows_ids, self.names_by_id = body.return_token_ids, body.return_tokens_as_token_ids
        self.request, self.prepared = generation.request, generation.prepared
        self._created = int(time.time())
        # A choice's middle chunks usually differ only in their text, so the bytes around the text
        # are encoded once for each choice, and once more for its reasoning.
        self._only_text_varies = self.request.logprobs is None and not (
            body.return_token_ids or body.stream_options.continuous_usage_stats
        )
        self._around_text: dict[int, tuple[bytes, ...]] = {}
        self._around_reasoning: dict[int, tuple[bytes, ...]] = {}
        self._answers: dict[int, AnswerT] = {}
        if self.request.logprobs is not None:
            self.token_bytes += self.logprob_bytes * (1 + self.request.logprobs)

    @abstractmethod
    def _answer(self, first: OutputDelta, is_chunk: bool) -> AnswerT:
        """Returns an empty answer, to which `first` will be added."""

    @abstractmethod
    def _reply(self, answers: list[AnswerT], is_chunk: bool) -> Completion | ChatCompletion:
        """Returns a reply that has a choice for each answer."""

    def add(self, delta: OutputDelta) -> int:
        if not (answer := self._answers.get(delta.index)):
            answer = self._answers[delta.index] = self._answer(delta, is_chunk=False)
        return answer.add(delta)

    def whole(self) -> list[bytes]:
        answers = [self._answers.pop(index) for index in range(len(self._answers))]
        reply = self._reply(answers, is_chunk=False)
        reply.usage = self._usage()
        return encode_pieces(reply)

    def stream_start(self) -> bytes:
        return b""

    def stream_delta(self, delta: OutputDelta) -> list[bytes]:
        if not (self._only_text_varies and delta.token.position) or delta.finish_reason:
            return self._chunk(delta)
        match delta.parts:
            case None:
                text, known = delta.text, self._around_text
            case [Content(text)] if text:
                known = self._around_text
            case [Reasoning(text)] if text:
                known = self._around_reasoning
            case _:
                return self._chunk(delta)
        if not (around := known.get(delta.index)):
            around = known[delta.index] = self._around(delta.index, known is self._around_reasoning)
        return [msgspec.json.encode(text).join(around)]

    def stream_end(self, error: ApiError | None) -> bytes:
        if error:
            return b"".join(_event(error_body(error))) + _DONE
        if not self._stream_options.include_usage:
            return _DONE
        chunk = self._reply([], is_chunk=True)
        chunk.usage = self._usage()
        return b"".join(_event(chunk)) + _DONE

    def _around(self, index: int, is_reasoning: bool) -> tuple[bytes, ...]:
        """Returns a middle chunk, cut where its text goes. A chunk has its reasoning twice."""
        part: Part = Reasoning(_TEXT_MARK) if is_reasoning else Content(_TEXT_MARK)
        sample = OutputDelta(index, Token(AttemptId(""), 1, 0), _TEXT_MARK, parts=[part])
        mark, places = msgspec.json.encode(_TEXT_MARK), 2 if is_reasoning else 1
        # The model's name could spell the mark too, but it comes first.
        return tuple(b"".join(self._chunk(sample)).rsplit(mark, places))

    def _chunk(self, delta: OutputDelta) -> list[bytes]:
        answer = self._answer(delta, is_chunk=True)
        answer.add(delta)
        return self._chunk_event(self._reply([answer], is_chunk=True))

    def _chunk_event(self, chunk: Completion | ChatCompletion) -> list[bytes]:
        if (options := self._stream_options).include_usage:
            chunk.usage = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _usage(self) -> TokenUsage:
        usage, may_reason = self._generation.usage, self.prepared.expected.thinking
        return TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(usage.reasoning_tokens) if may_reason else UNSET,
        )


def _event(content: Any) -> list[bytes]:
    return [b"data: ", *encode_pieces(content), b"\n\n"]
