"""The dialect of /v1/completions."""

import contextlib

import msgspec

from engine.protocol.messages import Logprob
from router.api.dialect import Dialect
from router.api.openai.choices import ChoicesEncoder
from router.api.openai.errors import error_body
from router.api.openai.fields import REFUSED, GenerationBody, TopLogprobs
from router.api.openai.schemas import Completion, CompletionChoice, CompletionLogprobs
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta
from router.frontend.request import GenerateRequest, RawPrompts

_MAX_CHOICES = 1024  # This limits a request's prompts times its `n`.
_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopLogprobs | bool = False

    def to_request(self) -> GenerateRequest:
        return msgspec.structs.replace(
            self.base_request(self._prompts()),
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            logprobs=None if self.logprobs is False else int(self.logprobs),
            echo=self.echo,
            add_special_tokens=self.add_special_tokens,
        )

    def _prompts(self) -> RawPrompts:
        if isinstance(self.prompt, str):
            return [self.prompt]
        with contextlib.suppress(msgspec.ValidationError):
            return [msgspec.convert(self.prompt, list[int])]
        if len(self.prompt) * self.n > _MAX_CHOICES:
            message = f"The prompts times `n` come to more than {_MAX_CHOICES} choices."
            raise ApiError(400, message, "prompt")
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.prompt, list[str])
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.prompt, list[list[int]])
        message = "A list of prompts must hold only texts, or only lists of token ids."
        raise ApiError(400, message, "prompt")


class CompletionEncoder(ChoicesEncoder):
    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        super().__init__(body, generation)
        # A prompt's scores come only with the first token of its first choice, which arrives first.
        self._prompt_logprobs: dict[int, list[Logprob]] = {}

    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> Completion:
        name, choices = f"cmpl-{self._generation.request_id}", [self._choice(run) for run in runs]
        return Completion(name, "text_completion", self._created, self._prepared.model, choices)

    def _choice(self, run: list[OutputDelta]) -> CompletionChoice:
        request, prepared, first = self._request, self._prepared, run[0]
        prompt, is_first = first.index // request.n, first.token.position == 0
        prompt_ids = prepared.records[prompt].prompt_ids
        echo = prepared.echoes[prompt] if request.echo else None
        choice = CompletionChoice(first.index, "", None, run[-1].finish_reason)
        if request.max_tokens == 0:
            run, choice.finish_reason = [], "length"
        choice.text = (echo.text if echo and is_first else "") + "".join(d.text for d in run)
        if request.logprobs is not None:
            choice.logprobs = logprobs = CompletionLogprobs()
            if echo and is_first:
                scores = self._prompt_logprobs.setdefault(prompt, first.token.prompt_logprobs or [])
                for entry in zip(prompt_ids, [None, *scores], echo.offsets, strict=True):
                    self._add(logprobs, *entry)
            for delta in run:
                offset = delta.offset + (len(echo.text) if echo else 0)
                self._add(logprobs, delta.token.token_id, delta.token.logprob, offset)
        if self._body.return_token_ids:
            choice.token_ids = [delta.token.token_id for delta in run]
            if is_first:
                choice.prompt_token_ids = prompt_ids
        return choice

    def _add(
        self, logprobs: CompletionLogprobs, token_id: int, score: Logprob | None, offset: int
    ) -> None:
        logprobs.tokens.append(name := self._name(token_id))
        logprobs.text_offset.append(offset)
        logprobs.token_logprobs.append(score.value if score else None)
        top: dict[str, float] | None = None
        if score:  # The token itself is always among its alternatives.
            top = {}
            for other, value in zip(score.top_ids, score.top_values, strict=True):
                top.setdefault(self._name(other), value)
            top.setdefault(name, score.value)
        logprobs.top_logprobs.append(top)

    def _name(self, token_id: int) -> str:
        """Names are an object's keys, so tokens that are part of a character must differ too."""
        data = self._prepared.vocabulary.bytes_of(token_id)
        if self._body.return_tokens_as_token_ids or not data:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


COMPLETIONS = Dialect(
    body_type=CompletionBody,
    refused=REFUSED,
    to_request=CompletionBody.to_request,
    encoder=CompletionEncoder,
    error_body=error_body,
    operation_id="complete",
    summary="Continue prompts.",
    reply_type=Completion,
    example={"prompt": "A relay race is", "max_tokens": 16},
)
