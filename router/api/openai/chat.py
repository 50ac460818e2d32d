"""The dialect of /v1/chat/completions, and its reply."""

import secrets
from collections import Counter
from typing import Any

from msgspec import UNSET, UnsetType

from engine.protocol.messages import Token
from router.api.dialect import Dialect
from router.api.json_pieces import JsonArray
from router.api.openai.chat_body import ChatBody
from router.api.openai.choices import ChoicesEncoder
from router.api.openai.custom_tools import custom_input
from router.api.openai.fields import REFUSED
from router.api.openai.schemas import (
    Alternative,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    CustomCall,
    FunctionCall,
    Message,
    MessageToolCall,
    TokenLogprob,
)
from router.chat.parts import Arguments, CallEnd, CallStart, Content, Part, Reasoning
from router.frontend.detokenizer import Vocabulary
from router.frontend.generation import Generation
from router.frontend.output_processor import FinishReason, OutputDelta


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def token_logprob(token: Token, vocabulary: Vocabulary, names_by_id: bool = False) -> TokenLogprob:
    def alternative(token_id: int, value: float) -> Alternative:
        data = vocabulary.bytes_of(token_id)
        name = f"token_id:{token_id}" if names_by_id else data.decode(errors="replace")
        return Alternative(name, value, list(data))

    score = token.logprob
    assert score is not None
    own, top = (
        alternative(token.token_id, score.value),
        map(alternative, score.top_ids, score.top_values),
    )
    return TokenLogprob(own.token, own.logprob, own.bytes, list(top))


class ChatAnswer:
    def __init__(self, encoder: "ChatEncoder", index: int, is_start: bool, is_chunk: bool) -> None:
        self._encoder, self._is_chunk = encoder, is_chunk
        self.index, self.is_start = index, is_start
        self._content, self._reasoning = bytearray(), bytearray()
        self._calls: list[tuple[MessageToolCall, bytearray]] = []
        self._finish_reason: FinishReason | None = None
        # These stand in for the lists that the reply's schema declares.
        self._logprobs: Any = None if encoder.request.logprobs is None else JsonArray()
        self._token_ids: Any = JsonArray() if encoder.shows_ids else UNSET

    def add(self, delta: OutputDelta) -> int:
        self._finish_reason, size_bytes = delta.finish_reason, len(delta.text)
        for part in delta.as_parts():
            self._add_part(part)
        if self._logprobs:
            encoder = self._encoder
            score = token_logprob(delta.token, encoder.prepared.vocabulary, encoder.names_by_id)
            size_bytes += self._logprobs.extend([score])
        if self._token_ids:
            size_bytes += self._token_ids.extend([delta.token.token_id])
        return size_bytes

    def choice(self) -> ChatChoice:
        choice = ChatChoice(
            index=self.index, finish_reason=self._finish_reason, token_ids=self._token_ids
        )
        if self._encoder.uses_functions and self._finish_reason == "tool_calls":
            choice.finish_reason = "function_call"
        if self._logprobs:
            choice.logprobs = ChatLogprobs(self._logprobs)
        if self._is_chunk:
            choice.delta = self.message(self.is_start and self._encoder.request.n == 1)
        else:
            choice.message = self.message(has_role=True)
        return choice

    def message(self, has_role: bool) -> Message:
        message = Message("assistant" if has_role else UNSET, self._content.decode())
        if self._reasoning:
            message.reasoning = message.reasoning_content = self._reasoning.decode()
        for call, arguments in self._calls:
            if call.function:
                call.function.arguments = arguments.decode()
        if self._calls and self._encoder.uses_functions:
            message.function_call = self._calls[0][0].function
        elif self._calls:
            message.tool_calls = [call for call, _ in self._calls]
        # Without tools, the content is always text: clients print it unchecked.
        may_call = self._encoder.prepared.expected.tool_use
        if not message.content and (may_call if self._is_chunk else self._calls):
            message.content = UNSET if self._is_chunk else None
        return message

    def _add_part(self, part: Part) -> None:
        call_counts, custom_calls = self._encoder.call_counts, self._encoder.custom_calls
        match part:
            # A custom tool's input is known only from whole arguments, so its call comes at once.
            case CallStart(name) if name in self._encoder.custom_names:
                custom_calls[self.index] = name, []
            case Arguments(text) if self.index in custom_calls:
                custom_calls[self.index][1].append(text)
            case CallEnd() if self.index in custom_calls:
                name, texts = custom_calls.pop(self.index)
                custom = CustomCall(name, custom_input("".join(texts)))
                call = MessageToolCall(UNSET, self._next_index(), new_call_id(), "custom", custom)
                self._calls.append((call, bytearray()))
            case Content(text):
                self._content += text.encode()
            case Reasoning(text):
                self._reasoning += text.encode()
            case CallStart(name):
                custom_calls.pop(self.index, None)
                function = FunctionCall("", name)
                call = MessageToolCall(function, self._next_index(), new_call_id(), "function")
                self._calls.append((call, bytearray()))
            case Arguments(text):
                if not self._calls:  # The call began in an earlier chunk.
                    call = MessageToolCall(FunctionCall(""), call_counts[self.index] - 1)
                    self._calls.append((call, bytearray()))
                self._calls[-1][1].extend(text.encode())

    def _next_index(self) -> int | UnsetType:
        self._encoder.call_counts[self.index] += 1
        return self._encoder.call_counts[self.index] - 1 if self._is_chunk else UNSET


class ChatEncoder(ChoicesEncoder[ChatAnswer]):
    logprob_bytes = 80

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self.call_counts: Counter[int] = Counter()  # This counts each choice's calls so far.
        self.uses_functions = body.uses_functions
        self.custom_names = {t.custom.name for t in body.tools if t.type == "custom" and t.custom}
        self.custom_calls: dict[int, tuple[str, list[str]]] = {}  # A choice has one open at most.

    def stream_start(self) -> bytes:
        """OpenAI's stream helpers need to meet several choices in order, and without logprobs."""
        if self.request.n == 1:
            return b""
        pieces = []
        for index in range(self.request.n):
            message = ChatAnswer(self, index, is_start=True, is_chunk=True).message(has_role=True)
            chunk = self._reply([], is_chunk=True)
            token_ids: list[int] | UnsetType = [] if self.shows_ids else UNSET
            chunk.choices = [ChatChoice(index=index, delta=message, token_ids=token_ids)]
            pieces += self._chunk_event(chunk)
        return b"".join(pieces)

    def _answer(self, first: OutputDelta, is_chunk: bool) -> ChatAnswer:
        return ChatAnswer(self, first.index, first.token.position == 0, is_chunk)

    def _reply(self, answers: list[ChatAnswer], is_chunk: bool) -> ChatCompletion:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        choices = [answer.choice() for answer in answers]
        name = f"chatcmpl-{self._generation.request_id}"
        reply = ChatCompletion(name, kind, self._created, self.prepared.model, choices)
        is_first = answers and answers[0].index == 0 and answers[0].is_start
        if is_first and self.shows_ids:  # vLLM puts them here too.
            reply.prompt_token_ids = self.prepared.records[0].prompt_ids
        return reply


CHAT = Dialect(
    body_type=ChatBody,
    refused=REFUSED,
    to_request=ChatBody.to_request,
    encoder=ChatEncoder,
    operation_id="chat",
    summary="Answer a chat.",
    reply_type=ChatCompletion,
    example={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
)
