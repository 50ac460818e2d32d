"""The reply to /v1/chat/completions."""

import secrets
from collections import Counter

from msgspec import UNSET

from engine.protocol.messages import Token
from router.api.replies import ChoicesReply
from router.api.schemas import (
    Alternative,
    ChatChoice,
    ChatCompletion,
    ChatLogprobs,
    FunctionCall,
    Message,
    MessageToolCall,
    TokenLogprob,
)
from router.chat.parts import Arguments, Call, Content, Reasoning
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ChatReply(ChoicesReply):
    def __init__(self, answer: Generation, model: str) -> None:
        super().__init__(answer, model)
        self._calls: Counter[int] = Counter()  # By choice, so far.

    def opening(self) -> bytes:
        """OpenAI's stream helpers need to meet several choices in order, and without logprobs."""
        super().opening()
        chunks = []
        for index in range(n if (n := self.answer.body.n) > 1 else 0):
            chunks.append(chunk := self._reply([], is_chunk=True))
            chunk.choices = [ChatChoice(index=index, delta=self._message([], True, True))]
            if self.answer.body.return_token_ids:
                chunk.choices[0].token_ids = []
        return b"".join(map(self._event, chunks))

    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> ChatCompletion:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        choices = [self._choice(run, is_chunk) for run in runs]
        name = f"chatcmpl-{self.answer.request_id}"
        reply = ChatCompletion(name, kind, self._created, self._model, choices)
        is_first = runs and runs[0][0].index == 0 and runs[0][0].token.position == 0
        if is_first and self.answer.body.return_token_ids:  # Where vLLM puts them.
            reply.prompt_token_ids = self.answer.job.records[0].prompt_ids
        return reply

    def _choice(self, run: list[OutputDelta], is_chunk: bool) -> ChatChoice:
        body = self.answer.body
        choice = ChatChoice(index=run[0].index, finish_reason=run[-1].finish_reason)
        if is_chunk:
            choice.delta = self._message(run, body.n == 1 and run[0].token.position == 0, True)
        else:
            choice.message = self._message(run, True, False)
        if body.alternatives is not None:
            choice.logprobs = ChatLogprobs([self._logprob(piece.token) for piece in run])
        if body.return_token_ids:
            choice.token_ids = [piece.token.token_id for piece in run]
        return choice

    def _message(self, run: list[OutputDelta], has_role: bool, is_chunk: bool) -> Message:
        content, reasoning = [], []
        calls: list[tuple[MessageToolCall, list[str]]] = []
        for piece in run:
            for part in piece.as_parts():
                match part:
                    case Content(text):
                        content.append(text)
                    case Reasoning(text):
                        reasoning.append(text)
                    case Call(name):
                        index = self._calls[piece.index] if is_chunk else UNSET
                        self._calls[piece.index] += 1
                        function = FunctionCall("", name)
                        calls.append(
                            (MessageToolCall(function, index, new_call_id(), "function"), [])
                        )
                    case Arguments(text):
                        if not calls:  # The call began in an earlier chunk.
                            index = self._calls[piece.index] - 1
                            calls.append((MessageToolCall(FunctionCall(""), index), []))
                        calls[-1][1].append(text)
        message = Message("assistant" if has_role else UNSET, "".join(content))
        if reasoning:
            message.reasoning = message.reasoning_content = "".join(reasoning)
        for call, arguments in calls:
            call.function.arguments = "".join(arguments)
        if calls:
            message.tool_calls = [call for call, _ in calls]
        # Without tools, it is always text: clients print it unchecked.
        if not message.content and (self.answer.job.expected.tool_use if is_chunk else calls):
            message.content = UNSET if is_chunk else None
        return message

    def _logprob(self, token: Token) -> TokenLogprob:
        score = token.logprob
        assert score is not None
        top = [*map(self._alternative, score.top_ids, score.top_values)]
        own = self._alternative(token.token_id, score.value)
        return TokenLogprob(own.token, own.logprob, own.bytes, top)

    def _alternative(self, token_id: int, value: float) -> Alternative:
        data = self.answer.job.vocabulary.bytes_of(token_id)
        as_id = self.answer.body.return_tokens_as_token_ids
        name = f"token_id:{token_id}" if as_id else data.decode(errors="replace")
        return Alternative(name, value, list(data))
