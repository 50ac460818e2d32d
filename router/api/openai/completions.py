"""The dialect of /v1/completions."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, cast

import msgspec
from msgspec import UNSET, UnsetType

from engine.protocol.messages import Logprob
from router.api.dialect import Dialect
from router.api.json_pieces import PIECE_BYTES, JsonArray, JsonString
from router.api.openai.choices import ChoicesEncoder
from router.api.openai.fields import REFUSED, GenerationBody, TopLogprobs
from router.api.openai.schemas import Completion, CompletionChoice, CompletionLogprobs
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.input_processor import Echo
from router.frontend.output_processor import FinishReason, OutputDelta
from router.frontend.request import GenerateRequest, RawPrompts

_MAX_CHOICES = 1024  # This limits a request's prompts times its `n`.
_DEFAULT_MAX_TOKENS = 16
_SCORES_PER_STEP = 64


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


class CompletionAnswer:
    """Its growing JSON stands in for the texts and lists that the reply's schema declares."""

    def __init__(self, encoder: "CompletionEncoder", index: int) -> None:
        self._encoder, self._index = encoder, index
        self._text = JsonString()
        self._token_ids = JsonArray()
        self._prompt_token_ids: JsonArray | UnsetType = UNSET
        # These are the four lists of CompletionLogprobs.
        self._logprobs = [JsonArray() for _ in range(0 if encoder.request.logprobs is None else 4)]
        self._finish_reason: FinishReason | None = None

    def add_prompt(self, scores: list[Logprob]) -> Iterator[int]:
        """Works in short steps, and yields the bytes that each has taken."""
        encoder = self._encoder
        prompt_ids, echo = encoder.prompt_of(self._index)
        if encoder.shows_ids:
            self._prompt_token_ids = JsonArray()
            for start in range(0, len(prompt_ids), PIECE_BYTES):
                yield self._prompt_token_ids.extend(prompt_ids[start : start + PIECE_BYTES])
        if echo:
            yield self._text.extend(echo.text)
        if echo and self._logprobs:
            entries = zip(prompt_ids, [None, *scores], echo.offsets, strict=True)
            while step := list(itertools.islice(entries, _SCORES_PER_STEP)):
                yield sum(itertools.starmap(self._add_score, step))

    def copy_for(self, index: int) -> "CompletionAnswer":
        """Returns an answer for another choice, which shares the JSON of this one's prompt."""
        other = CompletionAnswer(self._encoder, index)
        other._text, other._prompt_token_ids = self._text.copy(), self._prompt_token_ids
        other._logprobs = [each.copy() for each in self._logprobs]
        return other

    def add(self, delta: OutputDelta) -> int:
        encoder, token = self._encoder, delta.token
        if encoder.request.max_tokens == 0:
            self._finish_reason = "length"
            return 0
        self._finish_reason = delta.finish_reason
        size_bytes = self._text.extend(delta.text)
        if self._logprobs:
            _, echo = encoder.prompt_of(self._index)
            offset = delta.offset + (len(echo.text) if echo else 0)
            size_bytes += self._add_score(token.token_id, token.logprob, offset)
        if encoder.shows_ids:
            size_bytes += self._token_ids.extend([token.token_id])
        return size_bytes

    def choice(self) -> CompletionChoice:
        logprobs: list[Any] = self._logprobs
        choice: Any = CompletionChoice(self._index, "", None, self._finish_reason)
        choice.text, choice.prompt_token_ids = self._text, self._prompt_token_ids
        choice.logprobs = CompletionLogprobs(*logprobs) if logprobs else None
        choice.token_ids = self._token_ids if self._encoder.shows_ids else UNSET
        return cast(CompletionChoice, choice)

    def _add_score(self, token_id: int, score: Logprob | None, offset: int) -> int:
        name_of = self._encoder.name_of
        name = name_of(token_id)
        top: dict[str, float] | None = None
        if score:  # The token itself is always among its alternatives.
            top = {}
            for other, value in zip(score.top_ids, score.top_values, strict=True):
                top.setdefault(name_of(other), value)
            top.setdefault(name, score.value)
        entry = (name, score.value if score else None, top, offset)
        return sum(each.extend([value]) for each, value in zip(self._logprobs, entry, strict=True))


class CompletionEncoder(ChoicesEncoder[CompletionAnswer]):
    logprob_bytes = 32

    def __init__(self, body: CompletionBody, generation: Generation) -> None:
        super().__init__(body, generation)
        # Each prompt has the start of its answers here, which is all that they repeat of it.
        self._starts: dict[int, CompletionAnswer] = {}

    def add_prompt(self, first: OutputDelta) -> Iterator[int]:
        # A prompt's scores come only with the first token of its first choice, which arrives first.
        if (prompt := first.index // self.request.n) not in self._starts:
            self._starts[prompt] = CompletionAnswer(self, first.index)
            yield from self._starts[prompt].add_prompt(first.token.prompt_logprobs or [])

    def prompt_of(self, index: int) -> tuple[tuple[int, ...], Echo | None]:
        prompt = index // self.request.n
        echo = self.prepared.echoes[prompt] if self.request.echo else None
        return self.prepared.records[prompt].prompt_ids, echo

    def _answer(self, first: OutputDelta, is_chunk: bool) -> CompletionAnswer:
        if first.token.position == 0:
            return self._starts[first.index // self.request.n].copy_for(first.index)
        return CompletionAnswer(self, first.index)

    def _reply(self, answers: list[CompletionAnswer], is_chunk: bool) -> Completion:
        name, choices = f"cmpl-{self._generation.request_id}", [each.choice() for each in answers]
        return Completion(name, "text_completion", self._created, self.prepared.model, choices)

    def name_of(self, token_id: int) -> str:
        """Names are an object's keys, so tokens that are part of a character must differ too."""
        data = self.prepared.vocabulary.bytes_of(token_id)
        if self.names_by_id or not data:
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
    operation_id="complete",
    summary="Continue prompts.",
    reply_type=Completion,
    example={"prompt": "A relay race is", "max_tokens": 16},
)
