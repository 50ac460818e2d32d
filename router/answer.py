"""One request's life, from its parsed body to the pieces of its answer."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine.messages import FinishReason, ResumeRecord, Token
from router.api import intake
from router.api.schema import ChatBody, CompletionBody
from router.detokenizer import Detokenizer, StopMatcher
from router.dispatcher import Started
from router.errors import ApiError
from router.fleet import Fleet
from router.metrics import Metrics
from router.settings import RouterSettings
from router.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MOST_AWAITING_TOKENS = 1024  # Or max_queued_requests, if that is more.


class Piece(msgspec.Struct, frozen=True, gc=False):
    """One token of an answer, and the text that it released."""

    token_id: int
    text: str
    finish_reason: FinishReason | None
    prompt_ids: tuple[int, ...]
    completion_tokens: int  # So far.
    cached_tokens: int


class Answerer:
    def __init__(
        self, settings: RouterSettings, tokenizer: Tokenizer, fleet: Fleet, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._fleet = fleet
        self._metrics = metrics
        # Off the event loop, so that a long prompt does not hold up the running streams.
        self._tokenizing = ThreadPoolExecutor(1, "tokenize")
        self._awaiting_tokens = 0

    async def answer(
        self, request_id: str, body: ChatBody | CompletionBody
    ) -> AsyncGenerator[Piece, None]:
        """Closing the generator cancels the request on both workers."""
        timer = self._metrics.timer()
        intake.require_model(body.model, self._settings)
        record = await self._admit(body)
        # A completion continues its prompt's text. A chat's answer starts afresh.
        detokenizer = Detokenizer(
            self._tokenizer.vocabulary(body.skip_special_tokens),
            context=record.prompt_ids if isinstance(body, CompletionBody) else (),
        )
        stops = StopMatcher(body.stops, body.include_stop_str_in_output)
        prompt_ids, cached_tokens = record.prompt_ids, 0
        outcome: str | None = None
        log.info("request %s arrived, with %d prompt tokens", request_id, len(prompt_ids))
        with self._fleet.generate(request_id, record) as events:
            try:
                while outcome is None:
                    event = await events.get()
                    if isinstance(event, Token):
                        timer.token(len(prompt_ids))
                        token_id, reason = event.token_id, event.finish_reason
                        if event.position == 0:
                            cached_tokens = event.cached_tokens
                        shown = reason != "stop" or body.include_stop_str_in_output
                        text = detokenizer.add(token_id) if shown else ""
                        if reason:
                            text += detokenizer.flush()
                        text = stops.add(text, reason is not None)
                        outcome = reason = "stop" if stops.matched else reason
                        count = event.position + 1
                        yield Piece(token_id, text, reason, prompt_ids, count, cached_tokens)
                    elif isinstance(event, Started):
                        timer.started()
                    else:
                        outcome = "error"
                        raise event.error
            finally:
                log.info("request %s ended: %s", request_id, timer.end(outcome or "abort"))

    async def _admit(self, body: ChatBody | CompletionBody) -> ResumeRecord:
        self._fleet.dispatcher.require_room()  # Before the work of tokenizing it.
        prompt = body.single_prompt() if isinstance(body, CompletionBody) else None
        if not isinstance(prompt, list):  # Token ids are spared the trip to the other thread.
            prompt = await self._tokenize(body)
        self._fleet.require_open()
        pools = self._fleet.roster.pool_tokens("prefill"), self._fleet.roster.pool_tokens("decode")
        return intake.make_record(body, prompt, self._settings, *pools)

    async def _tokenize(self, body: ChatBody | CompletionBody) -> list[int]:
        settings = self._settings
        if self._awaiting_tokens >= max(_MOST_AWAITING_TOKENS, settings.max_queued_requests):
            raise ApiError(429, "Too many prompts wait to be tokenized. Try again shortly.")
        self._awaiting_tokens += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._tokenizing, intake.tokenize, body, self._tokenizer, settings.max_model_len
            )
        finally:
            self._awaiting_tokens -= 1
