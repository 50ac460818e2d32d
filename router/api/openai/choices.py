"""What the replies of completions and chats share: a list of choices, usage, and chunks."""

import time
from abc import abstractmethod
from typing import Any

import msgspec
from msgspec import UNSET

from engine.protocol.messages import AttemptId, Token
from router.api.dialect import ReplyEncoder
from router.api.openai.errors import error_body
from router.api.openai.fields import GenerationBody
from router.api.openai.schemas import (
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


class ChoicesEncoder(ReplyEncoder):
    """A stream has an event for every token, even one without text, so clients can time them."""

    def __init__(self, body: GenerationBody, generation: Generation) -> None:
        self._body, self._generation = body, generation
        self._request, self._prepared = generation.request, generation.prepared
        self._created = int(time.time())
        # A choice's middle chunks usually differ only in their text, so the bytes around the text
        # are encoded once for each choice.
        self._only_text_varies = self._request.logprobs is None and not (
            body.return_token_ids or body.stream_options.continuous_usage_stats
        )
        self._around_text: dict[int, tuple[bytes, bytes]] = {}

    @abstractmethod
    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> Completion | ChatCompletion:
        """Returns a reply that has a choice for each run of deltas."""

    def whole(self, deltas: list[OutputDelta]) -> Completion | ChatCompletion:
        runs: dict[int, list[OutputDelta]] = {}
        for delta in deltas:
            runs.setdefault(delta.index, []).append(delta)
        reply = self._reply([runs[0]], is_chunk=False)
        choices: list[Any] = reply.choices
        for index in range(1, len(runs)):
            # Encoding all choices in one call could hold the GIL for seconds.
            [choice] = self._reply([runs[index]], is_chunk=False).choices
            choices.append(msgspec.Raw(msgspec.json.encode(choice)))
        reply.usage = self._usage()
        return reply

    def stream_start(self) -> bytes:
        return b""

    def stream_delta(self, delta: OutputDelta) -> bytes:
        is_middle = delta.token.position and not delta.finish_reason
        if not (self._only_text_varies and is_middle and delta.parts is None):
            return self._chunk(delta)
        if not (around := self._around_text.get(delta.index)):
            sample = self._chunk(OutputDelta(delta.index, Token(AttemptId(""), 1, 0), _TEXT_MARK))
            before, _, after = sample.rpartition(msgspec.json.encode(_TEXT_MARK))
            around = self._around_text[delta.index] = before, after
        return msgspec.json.encode(delta.text).join(around)

    def stream_end(self, error: ApiError | None) -> bytes:
        if error:
            return _event(error_body(error)) + _DONE
        if not self._body.stream_options.include_usage:
            return _DONE
        chunk = self._reply([], is_chunk=True)
        chunk.usage = self._usage()
        return _event(chunk) + _DONE

    def _chunk(self, delta: OutputDelta) -> bytes:
        return self._chunk_event(self._reply([[delta]], is_chunk=True))

    def _chunk_event(self, chunk: Completion | ChatCompletion) -> bytes:
        if (options := self._body.stream_options).include_usage:
            chunk.usage = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _usage(self) -> TokenUsage:
        usage, may_reason = self._generation.usage, self._prepared.expected.thinking
        return TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens + usage.completion_tokens,
            PromptTokensDetails(usage.cached_tokens),
            CompletionTokensDetails(usage.reasoning_tokens) if may_reason else UNSET,
        )


def _event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
