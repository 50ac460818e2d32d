"""The dialect of /v1/chat/completions, and its reply."""

import secrets
from collections import Counter

from msgspec import UNSET

from engine.protocol.messages import Token
from router.api.dialect import Dialect
from router.api.openai.chat_body import ChatBody
from router.api.openai.choices import ChoicesEncoder
from router.api.openai.errors import error_body
from router.api.openai.fields import REFUSED
from router.api.openai.schemas import (
    Alternative,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    FunctionCall,
    Message,
    MessageToolCall,
    TokenLogprob,
)
from router.chat.parts import Arguments, CallStart, Content, Reasoning
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ChatEncoder(ChoicesEncoder):
    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._calls: Counter[int] = Counter()  # This counts each choice's calls so far.

    def stream_start(self) -> bytes:
        """OpenAI's stream helpers need to meet several choices in order, and without logprobs."""
        if self._request.n == 1:
            return b""
        chunks = []
        for index in range(self._request.n):
            chunks.append(chunk := self._reply([], is_chunk=True))
            message = self._message([], has_role=True, is_chunk=True)
            chunk.choices = [ChatChoice(index=index, delta=message)]
            if self._body.return_token_ids:
                chunk.choices[0].token_ids = []
        return b"".join(map(self._chunk_event, chunks))

    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> ChatCompletion:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        choices = [self._choice(run, is_chunk) for run in runs]
        name = f"chatcmpl-{self._generation.request_id}"
        reply = ChatCompletion(name, kind, self._created, self._prepared.model, choices)
        is_first = runs and runs[0][0].index == 0 and runs[0][0].token.position == 0
        if is_first and self._body.return_token_ids:  # vLLM puts them here too.
            reply.prompt_token_ids = self._prepared.records[0].prompt_ids
        return reply

    def _choice(self, run: list[OutputDelta], is_chunk: bool) -> ChatChoice:
        choice = ChatChoice(index=run[0].index, finish_reason=run[-1].finish_reason)
        if is_chunk:
            has_role = self._request.n == 1 and run[0].token.position == 0
            choice.delta = self._message(run, has_role, is_chunk=True)
        else:
            choice.message = self._message(run, has_role=True, is_chunk=False)
        if self._request.logprobs is not None:
            choice.logprobs = ChatLogprobs([self._logprob(delta.token) for delta in run])
        if self._body.return_token_ids:
            choice.token_ids = [delta.token.token_id for delta in run]
        return choice

    def _message(self, run: list[OutputDelta], has_role: bool, is_chunk: bool) -> Message:
        content, reasoning = [], []
        calls: list[tuple[MessageToolCall, list[str]]] = []
        for delta in run:
            for part in delta.as_parts():
                match part:
                    case Content(text):
                        content.append(text)
                    case Reasoning(text):
                        reasoning.append(text)
                    case CallStart(name):
                        index = self._calls[delta.index] if is_chunk else UNSET
                        self._calls[delta.index] += 1
                        function = FunctionCall("", name)
                        calls.append(
                            (MessageToolCall(function, index, new_call_id(), "function"), [])
                        )
                    case Arguments(text):
                        if not calls:  # The call began in an earlier chunk.
                            index = self._calls[delta.index] - 1
                            calls.append((MessageToolCall(FunctionCall(""), index), []))
                        calls[-1][1].append(text)
        message = Message("assistant" if has_role else UNSET, "".join(content))
        if reasoning:
            message.reasoning = message.reasoning_content = "".join(reasoning)
        for call, arguments in calls:
            call.function.arguments = "".join(arguments)
        if calls:
            message.tool_calls = [call for call, _ in calls]
        # Without tools, the content is always text: clients print it unchecked.
        if not message.content and (self._prepared.expected.tool_use if is_chunk else calls):
            message.content = UNSET if is_chunk else None
        return message

    def _logprob(self, token: Token) -> TokenLogprob:
        score = token.logprob
        assert score is not None
        top = [*map(self._alternative, score.top_ids, score.top_values)]
        own = self._alternative(token.token_id, score.value)
        return TokenLogprob(own.token, own.logprob, own.bytes, top)

    def _alternative(self, token_id: int, value: float) -> Alternative:
        data = self._prepared.vocabulary.bytes_of(token_id)
        as_id = self._body.return_tokens_as_token_ids
        name = f"token_id:{token_id}" if as_id else data.decode(errors="replace")
        return Alternative(name, value, list(data))


CHAT = Dialect(
    body_type=ChatBody,
    refused=REFUSED,
    to_request=ChatBody.to_request,
    encoder=ChatEncoder,
    error_body=error_body,
    operation_id="chat",
    summary="Answer a chat.",
    reply_type=ChatCompletion,
    example={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
)
