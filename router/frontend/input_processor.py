"""Prepares a request for the workers. A bad request fails here, before any worker hears of it."""

import itertools
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import Adapter, ResumeRecord
from router.chat.conversation import Conversation
from router.chat.grammar import grammars_for
from router.chat.splitter import ExpectedParts
from router.client_json import held_bytes
from router.config import ServedModel
from router.errors import ApiError, wrong_route
from router.executor import Checkpoint
from router.frontend.chat_format import ChatFormat
from router.frontend.chat_prompts import ChatPrompts
from router.frontend.detokenizer import Detokenizer, Vocabulary
from router.frontend.image_tokens import Prompt
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.prompt_limits import PromptLimits, require_few_tokens
from router.frontend.request import GenerateRequest, RawPrompts, prompt_field
from router.frontend.sampling_params import make_record, require_known, sampling_params
from router.frontend.tokenizer import Tokenizer
from router.frontend.tokenizer_source import tokenizer_source
from router.images.inspector import ImageInspector
from router.images.loader import LoadedImage, WantedImages
from router.structured.checker import GrammarChecker
from router.structured.lark import Grammar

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
    eos_token_ids: tuple[int, ...] = ()  # These end an answer, unless the request ignores them.
    grammars: tuple[Grammar, ...] = ()  # Each stands in if the one before cannot be enforced.
    hidden_stops: dict[int, str] = {}  # Stop strings name these special tokens.

    @property
    def image_bytes(self) -> int:
        return sum(record.file_bytes for record in self.records)

    @property
    def held_bytes(self) -> int:
        """Estimates the memory that this request keeps while it runs."""
        tokens = sum(len(record.prompt_ids) for record in self.records)
        echoed = sum(sys.getsizeof(echo.text) + 4 * len(echo.offsets) for echo in self.echoes)
        tools = self.expected.tool_use.tools if self.expected.tool_use else ()
        grammar = sum(sys.getsizeof(each.text) for each in self.grammars)
        return (
            _PROMPT_TOKEN_BYTES * tokens + echoed + held_bytes(tools) + grammar + self.image_bytes
        )


class InputProcessor:
    def __init__(self, served: ServedModel, max_queued: int = 0) -> None:
        self.served = served
        self._tokenizer = Tokenizer(served.tokenizer, served.chat_template)
        self.max_model_len = served.max_model_len
        self._limits = PromptLimits(self._tokenizer, served.max_model_len)
        self._ids = list(range(served.vocab_size))
        self._chats = ChatPrompts(served, self._tokenizer, self._limits)
        self._inspector = served.vision and ImageInspector(served.vision)
        max_waiting = max(_MAX_WAITING_GRAMMARS, max_queued)
        self._checker = GrammarChecker(lambda: tokenizer_source(served), max_waiting)
        self.pooling = served.pooling and PoolingProcessor(served, served.pooling, self._tokenizer)

    def wanted_images(
        self,
        prompt: Conversation | RawPrompts | str,
        must_fit: bool = False,
        adapter: Adapter | None = None,
    ) -> WantedImages | None:
        """Returns the images that must be loaded before the prompt is prepared or tokenized."""
        if not isinstance(prompt, Conversation):
            return None
        images = self._chats.within_image_limit(prompt).images
        if not (images and self._inspector):
            return None
        if adapter and adapter.changes_tower:
            message = (
                f"The adapter `{adapter.name}` takes no images, because it changes the vision"
                " tower, to which adapters are not applied. Merge the adapter into the model."
            )
            raise ApiError(400, message, "model", "unsupported_parameter")
        max_tokens = self.max_model_len if must_fit and not prompt.may_drop_turns else None
        return WantedImages(images, self._inspector, max_tokens)

    def prepare(
        self,
        request: GenerateRequest,
        pools: PoolTokens,
        checkpoint: Checkpoint,
        adapter: Adapter | None = None,
        images: Sequence[LoadedImage] = (),
    ) -> PreparedRequest:
        """Does all the work that grows with the request, so it must run off the event loop."""
        served = self.served
        if served.pooling:
            route = "/v1/embeddings" if served.pooling.task == "embed" else "/v1/rerank"
            raise wrong_route(served.names[0], f"generate text. Use {route} or /v1/score")
        if isinstance(request.prompt, Conversation):
            prompt, expected, format = self._tokenize_chat(
                request.prompt, images, request, pools, checkpoint
            )
            prompts, placed = [self._shared(prompt.ids)], prompt.images
            ends = format.eos_token_ids
            echoes: list[Echo] = []
        else:
            expected, format, placed = ExpectedParts(), self._chats.text_format, ()
            ends = served.defaults.eos_token_ids
            prompts, echoes = self._tokenize_raw(request.prompt, request, checkpoint)
        params = sampling_params(request, served, ends)
        records = [make_record(request, ids, params, served, *pools) for ids in prompts]
        if adapter or placed:
            records = [replace(record, adapter=adapter, images=placed) for record in records]
        expected = expected.within(records[0].params.max_tokens)
        grammars = self._grammars(request, expected, format)
        checkpoint()
        skips_special = request.sampling.skip_special_tokens
        shown = () if expected.is_plain else tuple(format.marker_ids.values())
        hidden_stops = self._tokenizer.special_tokens_in(request.stop if skips_special else ())
        return PreparedRequest(
            adapter.name if adapter else served.names[0],
            records,
            echoes,
            expected,
            self._tokenizer.vocabulary(skips_special, shown),
            isinstance(request.prompt, Conversation),
            ends,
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
            ends = prepared.eos_token_ids
            prepared.records[:] = (
                _with_grammar(r, grammar, is_slow, ends) for r in prepared.records
            )
            break

    def tokenize(
        self,
        prompt: str | Conversation,
        add_special_tokens: bool | None,
        checkpoint: Checkpoint,
        images: Sequence[LoadedImage] = (),
    ) -> list[int]:
        """By default, special tokens are added only to raw text, since a template has its own."""
        adds = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens

        def encode(text: str) -> list[int]:
            return self._limits.encode_any(text, adds, prompt_field(prompt), checkpoint)

        if isinstance(prompt, str):
            return encode(prompt)
        loaded = dict(zip(prompt.images, images, strict=True))
        return self._chats.encode(prompt, loaded, encode, checkpoint)[0].ids

    def token_names(self, token_ids: list[int]) -> list[str]:
        return self._tokenizer.names(token_ids)

    def detokenize(self, token_ids: list[int], checkpoint: Checkpoint) -> Iterator[str]:
        """Yields the text in pieces. Special tokens are kept."""
        require_known(token_ids, self.served.vocab_size, "tokens")
        for texts in self._texts(token_ids, False, checkpoint):
            yield "".join(texts)

    def close(self) -> None:
        self._checker.close()
        if self._inspector:
            self._inspector.close()

    def _tokenize_chat(
        self,
        chat: Conversation,
        images: Sequence[LoadedImage],
        request: GenerateRequest,
        pools: PoolTokens,
        check: Checkpoint,
    ) -> tuple[Prompt, ExpectedParts, ChatFormat]:
        limit = min(filter(None, (self.max_model_len, *pools)))
        chat = self._chats.within_image_limit(chat)
        loaded = dict(zip(chat.images, images, strict=True))
        encode = self._encoder(request, "messages", check)
        while True:
            shorter = chat.without_oldest_turns() if chat.may_drop_turns else None
            try:
                prompt, expected = self._chats.encode(chat, loaded, encode, check)
            except ApiError as error:
                if not (shorter and error.code == "context_length_exceeded"):
                    raise
            else:
                prompt = self._truncated(prompt, request)
                if not (shorter and len(prompt.ids) >= limit):
                    return prompt, expected, self._chats.format_of(chat)
            chat = shorter

    def _encoder(
        self, request: GenerateRequest, field: str, checkpoint: Checkpoint
    ) -> Callable[[str], list[int]]:
        is_whole = request.truncate_prompt_tokens is None
        encode = self._limits.encode if is_whole else self._limits.encode_any
        return lambda text: encode(text, request.add_special_tokens, field, checkpoint)

    def _truncated(self, prompt: Prompt, request: GenerateRequest) -> Prompt:
        if (kept := request.truncate_prompt_tokens) is None:
            return prompt
        if kept < 0:
            kept = self.max_model_len - (request.max_tokens or request.default_max_tokens or 1)
        size = len(prompt.ids)
        cut = max(size - max(kept, 1), 0)
        return (
            prompt.cut(cut, size)
            if request.truncation_side == "left"
            else prompt.cut(0, size - cut)
        )

    def _tokenize_raw(
        self, raw: RawPrompts, request: GenerateRequest, checkpoint: Checkpoint
    ) -> tuple[list[tuple[int, ...]], list[Echo]]:
        prompts, echoes, tokens = [], [], 0
        encode = self._encoder(request, "prompt", checkpoint)
        for given in raw:
            whole = Prompt(encode(given) if isinstance(given, str) else given)
            ids = self._truncated(whole, request).ids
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

    def _grammars(
        self, request: GenerateRequest, expected: ExpectedParts, format: ChatFormat
    ) -> tuple[Grammar, ...]:
        grammars = grammars_for(request.output_format, expected, format.marker_ids)
        # A pattern's escapes could hide a token's text. Our own markers are there by id.
        spells = self._tokenizer.spells_added_token
        return tuple(g.unforced() if spells(g.text.replace("\\", "")) else g for g in grammars)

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
