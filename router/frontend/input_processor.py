"""Prepares a request for the workers. A bad request fails here, before any worker hears of it."""

import itertools
import logging
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import ResumeRecord
from router.chat.conversation import Conversation
from router.chat.grammar import grammar_for
from router.chat.renderer import ChatRenderer
from router.chat.splitter import ExpectedParts
from router.client_json import held_bytes
from router.config import RouterSettings
from router.errors import ApiError
from router.executor import Checkpoint
from router.frontend.detokenizer import Detokenizer, Vocabulary
from router.frontend.prompt_limits import PromptLimits, require_few_tokens
from router.frontend.request import GenerateRequest, RawPrompts, prompt_field
from router.frontend.sampling_params import make_record, require_known, sampling_params
from router.frontend.tokenizer import Tokenizer
from router.frontend.tokenizer_source import tokenizer_source
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar
from router.workers.client import EngineClient

log = logging.getLogger(__name__)

_MAX_WAITING_GRAMMARS = 1024  # It is max_queued_requests if that is more.
_TOKENS_PER_CHECKPOINT = 1024
_PROMPT_TOKEN_BYTES = 12  # This includes the token's share of its block's hash.


class PoolTokens(NamedTuple):
    """The longest sequence that each role's block pool can hold, if that is known."""

    prefill: int | None
    decode: int | None


class Echo(msgspec.Struct, frozen=True):
    text: str
    offsets: Sequence[int]  # Each token begins at its offset in the text.


class PreparedRequest(msgspec.Struct, frozen=True):
    model: str  # The reply carries this name.
    records: list[ResumeRecord]  # Each prompt has one record.
    echoes: list[Echo]  # Each prompt has one echo, if the request asks for them.
    expected: ExpectedParts
    vocabulary: Vocabulary
    is_chat: bool = False
    grammar: Grammar | None = None

    @property
    def held_bytes(self) -> int:
        """Estimates the memory that this request keeps while it runs."""
        tokens = sum(len(record.prompt_ids) for record in self.records)
        echoed = sum(sys.getsizeof(echo.text) + 4 * len(echo.offsets) for echo in self.echoes)
        tools = self.expected.tool_use.tools if self.expected.tool_use else ()
        grammar = sys.getsizeof(self.grammar.text) if self.grammar else 0
        return _PROMPT_TOKEN_BYTES * tokens + echoed + held_bytes(tools) + grammar


class InputProcessor:
    def __init__(self, settings: RouterSettings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self._tokenizer = Tokenizer(settings.tokenizer, settings.chat_template)
        self._renderer = ChatRenderer(
            self._tokenizer.chat_template, settings.tool_call_parser, settings.reasoning_parser
        )
        log.info("%s", self._renderer.summary)
        self.max_model_len = settings.max_model_len
        self._limits = PromptLimits(self._tokenizer, settings.max_model_len)
        self._ids = list(range(settings.vocab_size))
        self._marker_ids = self._tokenizer.added_ids(self._renderer.markers)
        max_waiting = max(_MAX_WAITING_GRAMMARS, settings.config.max_queued_requests)
        self._checker = GrammarChecker(lambda: tokenizer_source(settings), max_waiting)

    def require_model(self, name: str) -> None:
        if name and name not in self._settings.model_names:
            served = ", ".join(self._settings.model_names)
            message = f"The model `{name[:200]}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")

    def require_room(self) -> PoolTokens:
        """Refuses a request that the cluster cannot take now, before any work is spent on it."""
        engine = self._engine
        engine.require_open()
        engine.require_capacity()
        return PoolTokens(engine.block_pool_tokens("prefill"), engine.block_pool_tokens("decode"))

    def prepare(
        self, request: GenerateRequest, pools: PoolTokens, checkpoint: Checkpoint
    ) -> PreparedRequest:
        """Does all the work that grows with the request, so it must run off the event loop."""
        settings = self._settings
        self.require_model(request.model)
        if isinstance(request.prompt, Conversation):
            text, expected = self._render(request.prompt, checkpoint)
            adds = request.add_special_tokens
            prompts = [self._shared(self._limits.encode(text, adds, "messages", checkpoint))]
            echoes: list[Echo] = []
        else:
            expected = ExpectedParts()
            prompts, echoes = self._tokenize_raw(request.prompt, request, checkpoint)
        grammar = self._grammar(request, expected)
        checkpoint()
        params = sampling_params(request, settings, grammar.text if grammar else "")
        records = [make_record(request, ids, params, settings, *pools) for ids in prompts]
        shown = () if expected.is_plain else tuple(self._marker_ids.values())
        vocabulary = self._tokenizer.vocabulary(request.sampling.skip_special_tokens, shown)
        is_chat = isinstance(request.prompt, Conversation)
        return PreparedRequest(
            settings.model_names[0], records, echoes, expected, vocabulary, is_chat, grammar
        )

    async def admit(self, prepared: PreparedRequest) -> None:
        """The caller must submit the request before its next `await`, or the queue may fill."""
        if prepared.grammar and await self._checker.require_valid(prepared.grammar):
            prepared.records[:] = map(_with_slow_grammar, prepared.records)
        self._engine.require_open()
        self._engine.require_capacity()

    def tokenize(
        self, prompt: str | Conversation, add_special_tokens: bool | None, checkpoint: Checkpoint
    ) -> list[int]:
        """By default, special tokens are added only to raw text, since a template has its own."""
        adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        text = prompt if isinstance(prompt, str) else self._render(prompt, checkpoint)[0]
        return self._limits.encode_any(text, adds, prompt_field(prompt), checkpoint)

    def token_names(self, token_ids: list[int]) -> list[str]:
        return self._tokenizer.names(token_ids)

    def detokenize(self, token_ids: list[int], checkpoint: Checkpoint) -> Iterator[str]:
        """Yields the text in pieces. Special tokens are kept."""
        require_known(token_ids, self._settings.vocab_size, "tokens")
        for texts in self._texts(token_ids, False, checkpoint):
            yield "".join(texts)

    def close(self) -> None:
        self._checker.close()

    def _tokenize_raw(
        self, raw: RawPrompts, request: GenerateRequest, checkpoint: Checkpoint
    ) -> tuple[list[tuple[int, ...]], list[Echo]]:
        prompts, echoes, tokens = [], [], 0
        for given in raw:
            if isinstance(given, str):
                ids = self._limits.encode(given, request.add_special_tokens, "prompt", checkpoint)
            else:
                ids = given
            if len(ids) >= self.max_model_len:
                return [tuple(ids)], []  # This prompt is about to be refused.
            require_few_tokens(tokens := tokens + len(ids), "prompt")
            prompts.append(self._shared(ids, "prompt"))
            if request.echo:
                require_few_tokens(tokens * request.n * (1 + (request.logprobs or 0)), "echo")
                echoes.append(self._echo(given, request, checkpoint))
            checkpoint()
        return prompts, echoes

    def _shared(self, token_ids: list[int], field: str = "messages") -> tuple[int, ...]:
        """Prompts that share one object for each id take 8 bytes a token, instead of 40."""
        require_known(token_ids, self._settings.vocab_size, field)
        return tuple(map(self._ids.__getitem__, token_ids))

    def _grammar(self, request: GenerateRequest, expected: ExpectedParts) -> Grammar | None:
        grammar = grammar_for(request.output_format, expected, self._marker_ids)
        # A pattern's escapes could hide a token's text. Our own markers are there by id.
        if grammar and self._tokenizer.spells_added_token(grammar.text.replace("\\", "")):
            return grammar.unforced()
        return grammar

    def _render(self, chat: Conversation, checkpoint: Checkpoint) -> tuple[str, ExpectedParts]:
        self._limits.require_renderable(chat)
        return self._renderer.render(chat, checkpoint)

    def _echo(
        self, prompt: str | list[int], request: GenerateRequest, checkpoint: Checkpoint
    ) -> Echo:
        if isinstance(prompt, str):
            offsets = self._tokenizer.offsets(prompt, request.add_special_tokens)
            return Echo(prompt, array("i", offsets))
        pieces = self._texts(prompt, request.sampling.skip_special_tokens, checkpoint)
        texts = list(itertools.chain.from_iterable(pieces))
        starts = itertools.accumulate(map(len, texts[:-2]), initial=0)
        return Echo("".join(texts), array("i", starts))

    def _texts(
        self, token_ids: list[int], skip_special_tokens: bool, checkpoint: Checkpoint
    ) -> Iterator[list[str]]:
        """Yields each token's text in batches, and then the text of any bytes that are left."""
        detokenizer = Detokenizer(self._tokenizer.vocabulary(skip_special_tokens))
        for start in range(0, len(token_ids), _TOKENS_PER_CHECKPOINT):
            checkpoint()
            yield [*map(detokenizer.add, token_ids[start : start + _TOKENS_PER_CHECKPOINT])]
        yield [detokenizer.flush()]


def _with_slow_grammar(record: ResumeRecord) -> ResumeRecord:
    return replace(record, params=replace(record.params, is_grammar_slow=True))
