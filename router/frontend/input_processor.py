"""From a parsed body to all that its answer needs. What is wrong with it fails here, before any
worker has heard of it.
"""

import itertools
import logging

import msgspec

from engine.protocol.messages import ResumeRecord
from router.api.requests import ChatBody, CompletionBody
from router.chat.renderer import ChatRenderer
from router.chat.splitter import Expected
from router.config import RouterSettings
from router.errors import ApiError, too_long
from router.executor import BoundedExecutor
from router.frontend.detokenizer import Detokenizer, Vocabulary
from router.frontend.sampling_params import make_record, require_known, sampling_params
from router.frontend.tokenizer import Tokenizer
from router.structured.checker import GrammarChecker
from router.structured.grammar import Grammar, grammar_for
from router.structured.source import tokenizer_source
from router.workers.client import EngineClient

log = logging.getLogger(__name__)

_MOST_WAITING = 1024  # For each of the two threads. Or max_queued_requests, if that is more.
_MOST_PROMPT_SCORES = 1 << 22
_MOST_COUNTED_CHARACTERS = 1 << 20  # /tokenize also counts what is too long for the model.
_PLAIN = Expected()


class Echo(msgspec.Struct, frozen=True):
    text: str
    offsets: list[int]  # Where each token begins in it.


class Job(msgspec.Struct, frozen=True):
    records: list[ResumeRecord]  # One for each prompt.
    echoes: list[Echo]  # Likewise, or none.
    expected: Expected
    vocabulary: Vocabulary


class _Read(msgspec.Struct, frozen=True):
    prompts: list[list[int]]
    echoes: list[Echo] = []
    expected: Expected = _PLAIN
    grammar: Grammar | None = None


class InputProcessor:
    def __init__(self, settings: RouterSettings, fleet: EngineClient) -> None:
        self._settings, self._fleet = settings, fleet
        self._tokenizer = Tokenizer(settings.tokenizer_folder, settings.chat_template)
        self._style = ChatRenderer(
            self._tokenizer, settings.tool_call_parser, settings.reasoning_parser
        )
        log.info("%s", self._style.summary)
        self._marker_ids = self._tokenizer.added_ids(self._style.markers)
        most_waiting = max(_MOST_WAITING, settings.max_queued_requests)
        self._thread = BoundedExecutor("prompts", most_waiting)
        self._checker = GrammarChecker(lambda: tokenizer_source(settings), most_waiting)

    def require_model(self, name: str) -> None:
        if name and name not in self._settings.model_names:
            served = ", ".join(self._settings.model_names)
            message = f"The model `{name[:200]}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")

    async def admit(self, body: ChatBody | CompletionBody) -> Job:
        self.require_model(body.model)
        self._fleet.dispatcher.require_room()  # Before the work of reading it.
        read = _read_at_once(body) or await self._thread.run(self._read, body)
        self._fleet.require_open()
        params = sampling_params(body, self._settings, read.grammar.text if read.grammar else "")
        pools = (
            self._fleet.registry.pool_tokens("prefill"),
            self._fleet.registry.pool_tokens("decode"),
        )
        records = [make_record(body, ids, params, self._settings, *pools) for ids in read.prompts]
        if read.grammar:
            await self._checker.require_valid(read.grammar)
            self._fleet.require_open()
        shown = () if read.expected == _PLAIN else tuple(self._marker_ids.values())
        vocabulary = self._tokenizer.vocabulary(body.skip_special_tokens, shown)
        return Job(records, read.echoes, read.expected, vocabulary)

    async def tokenize(self, prompt: str | ChatBody, add_special_tokens: bool) -> list[int]:
        def count() -> list[int]:
            field = "prompt" if isinstance(prompt, str) else "messages"
            text = prompt if isinstance(prompt, str) else self._render(prompt)[0]
            if len(text) > _MOST_COUNTED_CHARACTERS:
                self._require_short(text, field)
            return self._tokenizer.encode(text, add_special_tokens)

        return await self._thread.run(count)

    async def names(self, token_ids: list[int]) -> list[str]:
        return await self._thread.run(self._tokenizer.names, token_ids)

    async def detokenize(self, token_ids: list[int]) -> str:
        require_known(token_ids, self._settings.vocab_size, "tokens")
        return await self._thread.run(self._tokenizer.decode, token_ids)

    def close(self) -> None:
        self._checker.close()

    def _read(self, body: ChatBody | CompletionBody) -> _Read:
        if isinstance(body, ChatBody):
            text, expected = self._render(body)
            self._require_short(text, "messages")
            prompt = self._tokenizer.encode(text, body.add_special_tokens)
            return _Read([prompt], [], expected, self._grammar(body, expected))
        prompts, echoes, scores = [], [], 0
        for given in body.prompts():
            if isinstance(given, str):
                self._require_short(given, "prompt")
                prompts.append(self._tokenizer.encode(given, body.add_special_tokens))
            else:
                prompts.append(given)
            if len(prompts[-1]) >= self._settings.max_model_len:
                break  # It is about to be refused.
            if body.echo:
                scores += len(prompts[-1]) * body.n * (1 + (body.alternatives or 0))
                if scores > _MOST_PROMPT_SCORES:
                    message = f"The reply would echo more than {_MOST_PROMPT_SCORES} tokens."
                    raise ApiError(400, f"{message} Send fewer prompts at once.", "echo")
                echoes.append(self._echo(given, body))
        return _Read(prompts, echoes, _PLAIN, self._grammar(body, _PLAIN))

    def _grammar(self, body: ChatBody | CompletionBody, expected: Expected) -> Grammar | None:
        grammar = grammar_for(body, expected, self._marker_ids)
        # Without a pattern's escapes. Our own markers are there by id.
        if grammar and self._tokenizer.spells_added_token(grammar.text.replace("\\", "")):
            return grammar.unforced()
        return grammar

    def _render(self, chat: ChatBody) -> tuple[str, Expected]:
        if len(chat.messages) > (limit := self._settings.max_model_len):  # It would take seconds.
            raise too_long(limit, f"your chat has {len(chat.messages)} messages", "messages")
        return self._style.render(chat)

    def _require_short(self, text: str, field: str) -> None:
        """Spares us tokenizing megabytes."""
        if len(text) > (limit := self._settings.max_model_len) * self._tokenizer.longest_token:
            raise too_long(limit, f"your prompt has {len(text)} characters", field)

    def _echo(self, prompt: str | list[int], body: CompletionBody) -> Echo:
        if isinstance(prompt, str):
            return Echo(prompt, self._tokenizer.offsets(prompt, body.add_special_tokens))
        require_known(prompt, self._settings.vocab_size, "prompt")
        detokenizer = Detokenizer(self._tokenizer.vocabulary(body.skip_special_tokens))
        texts = [detokenizer.add(token_id) for token_id in prompt]
        offsets = list(itertools.accumulate(map(len, texts[:-1]), initial=0))
        return Echo("".join(texts) + detokenizer.flush(), offsets)


def _read_at_once(body: ChatBody | CompletionBody) -> _Read | None:
    """One prompt of token ids is spared the trip to the other thread."""
    if isinstance(body, ChatBody) or body.echo or body.sets_format:
        return None
    prompts = body.prompts()
    return _Read([prompts[0]]) if len(prompts) == 1 and isinstance(prompts[0], list) else None
