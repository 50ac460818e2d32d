"""Prepares a request for the workers. A bad request fails here, before any worker hears of it."""

import itertools
import logging

import msgspec

from engine.protocol.messages import ResumeRecord
from router.chat.conversation import Conversation
from router.chat.grammar import grammar_for
from router.chat.renderer import ChatRenderer
from router.chat.splitter import ExpectedParts
from router.config import RouterSettings
from router.errors import ApiError, too_long
from router.executor import BoundedExecutor
from router.frontend.detokenizer import Detokenizer, Vocabulary
from router.frontend.request import GenerateRequest, RawPrompts, prompt_field
from router.frontend.sampling_params import make_record, require_known, sampling_params
from router.frontend.tokenizer import Tokenizer
from router.frontend.tokenizer_source import tokenizer_source
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar
from router.workers.client import EngineClient

log = logging.getLogger(__name__)

_MAX_WAITING = 1024  # Each thread's queue holds this many, or max_queued_requests if more.
_MAX_PROMPT_SCORES = 1 << 22
_MAX_COUNTED_CHARACTERS = 1 << 20  # /tokenize also counts what is too long for the model.


class Echo(msgspec.Struct, frozen=True):
    text: str
    offsets: list[int]  # Each token begins at its offset in the text.


class PreparedRequest(msgspec.Struct, frozen=True):
    model: str  # The reply carries this name.
    records: list[ResumeRecord]  # Each prompt has one record.
    echoes: list[Echo]  # Each prompt has one echo, if the request asks for them.
    expected: ExpectedParts
    vocabulary: Vocabulary


class _Tokenized(msgspec.Struct, frozen=True):
    prompts: list[list[int]]
    echoes: list[Echo] = []
    expected: ExpectedParts = ExpectedParts()
    grammar: Grammar | None = None


class InputProcessor:
    def __init__(self, settings: RouterSettings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self._tokenizer = Tokenizer(settings.tokenizer, settings.chat_template)
        self._renderer = ChatRenderer(
            self._tokenizer.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        log.info("%s", self._renderer.summary)
        self._marker_ids = self._tokenizer.added_ids(self._renderer.markers)
        max_waiting = max(_MAX_WAITING, settings.config.max_queued_requests)
        self._thread = BoundedExecutor("prompts", max_waiting)
        self._checker = GrammarChecker(lambda: tokenizer_source(settings), max_waiting)

    def require_model(self, name: str) -> None:
        if name and name not in self._settings.model_names:
            served = ", ".join(self._settings.model_names)
            message = f"The model `{name[:200]}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")

    async def prepare(self, request: GenerateRequest) -> PreparedRequest:
        """The caller must submit the result before its next `await`, or the queue may fill."""
        settings, engine = self._settings, self._engine
        self.require_model(request.model)
        engine.require_capacity()  # An overloaded router should not spend time on tokenizing.
        tokenized = _already_tokenized(request) or await self._thread.run(self._tokenize, request)
        engine.require_open()
        grammar, expected = tokenized.grammar, tokenized.expected
        params = sampling_params(request, settings, grammar.text if grammar else "")
        limits = engine.block_pool_tokens("prefill"), engine.block_pool_tokens("decode")
        records = [
            make_record(request, ids, params, settings, *limits) for ids in tokenized.prompts
        ]
        if grammar:
            await self._checker.require_valid(grammar)
            engine.require_open()
        engine.require_capacity()
        shown = () if expected.is_plain else tuple(self._marker_ids.values())
        vocabulary = self._tokenizer.vocabulary(request.sampling.skip_special_tokens, shown)
        return PreparedRequest(
            settings.model_names[0], records, tokenized.echoes, expected, vocabulary
        )

    async def tokenize(
        self, prompt: str | Conversation, add_special_tokens: bool | None
    ) -> list[int]:
        """By default, special tokens are added only to raw text, since a template has its own."""
        adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens

        def encode() -> list[int]:
            text = prompt if isinstance(prompt, str) else self._render(prompt)[0]
            if len(text) > _MAX_COUNTED_CHARACTERS:
                self._require_short(text, prompt_field(prompt))
            return self._tokenizer.encode(text, adds)

        return await self._thread.run(encode)

    async def token_names(self, token_ids: list[int]) -> list[str]:
        return await self._thread.run(self._tokenizer.names, token_ids)

    async def detokenize(self, token_ids: list[int]) -> str:
        require_known(token_ids, self._settings.vocab_size, "tokens")
        return await self._thread.run(self._tokenizer.decode, token_ids)

    def close(self) -> None:
        self._checker.close()

    def _tokenize(self, request: GenerateRequest) -> _Tokenized:
        if not isinstance(request.prompt, Conversation):
            return self._tokenize_raw(request.prompt, request)
        text, expected = self._render(request.prompt)
        self._require_short(text, "messages")
        prompt = self._tokenizer.encode(text, request.add_special_tokens)
        return _Tokenized([prompt], [], expected, self._grammar(request, expected))

    def _tokenize_raw(self, raw: RawPrompts, request: GenerateRequest) -> _Tokenized:
        prompts, echoes, scores = [], [], 0
        for given in raw:
            if isinstance(given, str):
                self._require_short(given, "prompt")
                prompts.append(self._tokenizer.encode(given, request.add_special_tokens))
            else:
                prompts.append(given)
            if len(prompts[-1]) >= self._settings.max_model_len:
                break  # This prompt is about to be refused.
            if request.echo:
                scores += len(prompts[-1]) * request.n * (1 + (request.logprobs or 0))
                if scores > _MAX_PROMPT_SCORES:
                    message = f"The reply would echo more than {_MAX_PROMPT_SCORES} tokens."
                    raise ApiError(400, f"{message} Send fewer prompts at once.", "echo")
                echoes.append(self._echo(given, request))
        return _Tokenized(prompts, echoes, grammar=self._grammar(request, ExpectedParts()))

    def _grammar(self, request: GenerateRequest, expected: ExpectedParts) -> Grammar | None:
        grammar = grammar_for(request.output_format, expected, self._marker_ids)
        # A pattern's escapes could hide a token's text. Our own markers are there by id.
        if grammar and self._tokenizer.spells_added_token(grammar.text.replace("\\", "")):
            return grammar.unforced()
        return grammar

    def _render(self, chat: Conversation) -> tuple[str, ExpectedParts]:
        # Rendering so many messages would take seconds.
        if len(chat.messages) > (limit := self._settings.max_model_len):
            raise too_long(limit, f"your chat has {len(chat.messages)} messages", "messages")
        return self._renderer.render(chat)

    def _require_short(self, text: str, field: str) -> None:
        """This check spares the tokenizer megabytes of text that could never fit."""
        if len(text) > (limit := self._settings.max_model_len) * self._tokenizer.longest_token:
            raise too_long(limit, f"your prompt has {len(text)} characters", field)

    def _echo(self, prompt: str | list[int], request: GenerateRequest) -> Echo:
        if isinstance(prompt, str):
            return Echo(prompt, self._tokenizer.offsets(prompt, request.add_special_tokens))
        require_known(prompt, self._settings.vocab_size, "prompt")
        detokenizer = Detokenizer(self._tokenizer.vocabulary(request.sampling.skip_special_tokens))
        texts = [detokenizer.add(token_id) for token_id in prompt]
        offsets = list(itertools.accumulate(map(len, texts[:-1]), initial=0))
        return Echo("".join(texts) + detokenizer.flush(), offsets)


def _already_tokenized(request: GenerateRequest) -> _Tokenized | None:
    """One prompt of token ids is spared the trip to the tokenizer's thread."""
    prompts = request.prompt
    if isinstance(prompts, Conversation) or request.echo or request.output_format:
        return None
    return _Tokenized([prompts[0]]) if len(prompts) == 1 and isinstance(prompts[0], list) else None
