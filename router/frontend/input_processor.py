"""Prepares a request for the workers. A bad request fails here, before any worker hears of it."""

import itertools
import logging
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import Adapter, ResumeRecord
from router.chat.conversation import Conversation
from router.chat.grammar import grammars_for
from router.chat.renderer import ChatRenderer
from router.chat.splitter import ExpectedParts
from router.client_json import held_bytes
from router.config import ServedModel
from router.errors import ApiError, wrong_route
from router.executor import Checkpoint
from router.frontend.detokenizer import Detokenizer, Vocabulary
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.prompt_limits import PromptLimits, require_few_tokens
from router.frontend.request import GenerateRequest, RawPrompts, prompt_field
from router.frontend.sampling_params import make_record, require_known, sampling_params
from router.frontend.tokenizer import Tokenizer
from router.frontend.tokenizer_source import tokenizer_source
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar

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
    grammars: tuple[Grammar, ...] = ()  # Each stands in if the one before cannot be enforced.
    hidden_stops: dict[int, str] = {}  # Stop strings name these special tokens.

    @property
    def held_bytes(self) -> int:
        """Estimates the memory that this request keeps while it runs."""
        tokens = sum(len(record.prompt_ids) for record in self.records)
        echoed = sum(sys.getsizeof(echo.text) + 4 * len(echo.offsets) for echo in self.echoes)
        tools = self.expected.tool_use.tools if self.expected.tool_use else ()
        grammar = sum(sys.getsizeof(each.text) for each in self.grammars)
        return _PROMPT_TOKEN_BYTES * tokens + echoed + held_bytes(tools) + grammar


class InputProcessor:
    def __init__(self, served: ServedModel, max_queued: int = 0) -> None:
        self.served = served
        self._tokenizer = Tokenizer(served.tokenizer, served.chat_template)
        self._renderer = ChatRenderer(
            self._tokenizer.chat_template,
            served.tool_call_parser,
            served.reasoning_parser,
            served.default_chat_template_kwargs,
        )
        log.info("%s", self._renderer.summary)
        self.max_model_len = served.max_model_len
        self._limits = PromptLimits(self._tokenizer, served.max_model_len)
        self._ids = list(range(served.vocab_size))
        self._marker_ids = self._tokenizer.added_ids(self._renderer.markers)
        self._chat_ends = self._ends_of_a_chat()
        max_waiting = max(_MAX_WAITING_GRAMMARS, max_queued)
        self._checker = GrammarChecker(lambda: tokenizer_source(served), max_waiting)
        self.pooling = served.pooling and PoolingProcessor(served, served.pooling, self._tokenizer)

    def prepare(
        self,
        request: GenerateRequest,
        pools: PoolTokens,
        checkpoint: Checkpoint,
        adapter: Adapter | None = None,
    ) -> PreparedRequest:
        """Does all the work that grows with the request, so it must run off the event loop."""
        served = self.served
        if served.pooling:
            route = "/v1/embeddings" if served.pooling.task == "embed" else "/v1/rerank"
            raise wrong_route(served.names[0], f"generate text. Use {route} or /v1/score")
        is_chat = isinstance(request.prompt, Conversation)
        if isinstance(request.prompt, Conversation):
            ids, expected = self._tokenize_chat(request.prompt, request, pools, checkpoint)
            prompts = [self._shared(ids)]
            echoes: list[Echo] = []
        else:
            expected = ExpectedParts()
            prompts, echoes = self._tokenize_raw(request.prompt, request, checkpoint)
        params = sampling_params(request, served, self._ends(is_chat))
        records = [make_record(request, ids, params, served, *pools) for ids in prompts]
        if adapter:
            records = [replace(record, adapter=adapter) for record in records]
        expected = expected.within(records[0].params.max_tokens)
        grammars = self._grammars(request, expected)
        checkpoint()
        skips_special = request.sampling.skip_special_tokens
        shown = () if expected.is_plain else tuple(self._marker_ids.values())
        hidden_stops = self._tokenizer.special_tokens_in(request.stop if skips_special else ())
        return PreparedRequest(
            adapter.name if adapter else served.names[0],
            records,
            echoes,
            expected,
            self._tokenizer.vocabulary(skips_special, shown),
            is_chat,
            grammars,
            {token_id: text for token_id, text in hidden_stops.items() if token_id not in shown},
        )

    async def check_grammars(self, prepared: PreparedRequest) -> None:
        """Gives the records the first of their grammars that can be enforced."""
        for grammar in prepared.grammars:
            try:
                is_slow = await self._checker.require_valid(grammar)
            except ApiError as error:
                if error.status != 400 or grammar is prepared.grammars[-1]:
                    raise
                continue
            ends = self._ends(prepared.is_chat)
            prepared.records[:] = (
                _with_grammar(r, grammar, is_slow, ends) for r in prepared.records
            )
            break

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
        require_known(token_ids, self.served.vocab_size, "tokens")
        for texts in self._texts(token_ids, False, checkpoint):
            yield "".join(texts)

    def close(self) -> None:
        self._checker.close()

    def _ends(self, is_chat: bool) -> tuple[int, ...]:
        """Returns the tokens that end an answer."""
        return self._chat_ends if is_chat else self.served.defaults.eos_token_ids

    def _ends_of_a_chat(self) -> tuple[int, ...]:
        """Some checkpoints do not list the token with which the model waits for a tool's result."""
        format, ids_of = self._renderer.tool_format, self._tokenizer.added_ids
        ends = (*self.served.defaults.eos_token_ids, *ids_of(format.stop_markers).values())
        inner = ids_of(format.inner_markers).values()
        return tuple(token_id for token_id in dict.fromkeys(ends) if token_id not in inner)

    def _tokenize_chat(
        self, chat: Conversation, request: GenerateRequest, pools: PoolTokens, check: Checkpoint
    ) -> tuple[list[int], ExpectedParts]:
        limit = min(filter(None, (self.max_model_len, *pools)))
        while True:
            shorter = chat.without_oldest_turns() if chat.may_drop_turns else None
            try:
                text, expected = self._render(chat, check)
                ids = self._encode(text, request, "messages", check)
            except ApiError as error:
                if not (shorter and error.code == "context_length_exceeded"):
                    raise
            else:
                if not (shorter and len(ids) >= limit):
                    return ids, expected
            chat = shorter

    def _encode(
        self, prompt: str | list[int], request: GenerateRequest, field: str, check: Checkpoint
    ) -> list[int]:
        kept = request.truncate_prompt_tokens
        if isinstance(prompt, str):
            encode = self._limits.encode if kept is None else self._limits.encode_any
            prompt = encode(prompt, request.add_special_tokens, field, check)
        if kept is None:
            return prompt
        if kept < 0:
            kept = self.max_model_len - (request.max_tokens or request.default_max_tokens or 1)
        cut = max(len(prompt) - max(kept, 1), 0)
        return prompt[cut:] if request.truncation_side == "left" else prompt[: len(prompt) - cut]

    def _tokenize_raw(
        self, raw: RawPrompts, request: GenerateRequest, checkpoint: Checkpoint
    ) -> tuple[list[tuple[int, ...]], list[Echo]]:
        prompts, echoes, tokens = [], [], 0
        for given in raw:
            ids = self._encode(given, request, "prompt", checkpoint)
            if len(ids) >= self.max_model_len:
                return [tuple(ids)], []  # This prompt is about to be refused.
            require_few_tokens(tokens := tokens + len(ids), "prompt")
            prompts.append(self._shared(ids, "prompt"))
            if request.echo:
                require_few_tokens(tokens * request.n * (1 + (request.logprobs or 0)), "echo")
                is_whole = request.truncate_prompt_tokens is None
                echoes.append(self._echo(given if is_whole else ids, request, checkpoint))
            checkpoint()
        return prompts, echoes

    def _shared(self, token_ids: list[int], field: str = "messages") -> tuple[int, ...]:
        """Prompts that share one object for each id take 8 bytes a token, instead of 40."""
        require_known(token_ids, self.served.vocab_size, field)
        return tuple(map(self._ids.__getitem__, token_ids))

    def _grammars(self, request: GenerateRequest, expected: ExpectedParts) -> tuple[Grammar, ...]:
        grammars = grammars_for(request.output_format, expected, self._marker_ids)
        # A pattern's escapes could hide a token's text. Our own markers are there by id.
        spells = self._tokenizer.spells_added_token
        return tuple(g.unforced() if spells(g.text.replace("\\", "")) else g for g in grammars)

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


def _with_grammar(
    record: ResumeRecord, grammar: Grammar, is_slow: bool, eos_token_ids: tuple[int, ...]
) -> ResumeRecord:
    """Even with `ignore_eos`, the answer ends with its grammar, which offers nothing further."""
    stop_ids = tuple(dict.fromkeys(record.params.stop_token_ids + eos_token_ids))
    params = replace(
        record.params, grammar=grammar.text, is_grammar_slow=is_slow, stop_token_ids=stop_ids
    )
    return replace(record, params=params)
