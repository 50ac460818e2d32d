"""One request's life, from its parsed body to the pieces of its answer."""

import logging
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from engine.protocol.messages import Token
from router.api.requests import ChatBody, CompletionBody
from router.dispatch.actions import Failed
from router.frontend.input_processor import InputProcessor, Job
from router.frontend.output_processor import Choice, OutputDelta
from router.monitor.metrics import Metrics
from router.monitor.timer import RequestTimer
from router.workers.client import EngineClient

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    input_processor: InputProcessor
    fleet: EngineClient
    metrics: Metrics


@dataclass(slots=True)
class Usage:
    """So far. A prompt counts once, however many choices it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Generation:
    job: Job  # Before the first piece.

    def __init__(self, request_id: str, body: ChatBody | CompletionBody) -> None:
        self.request_id, self.body = request_id, body
        self.usage = Usage()
        self.is_over = False  # With the last piece.

    async def pieces(self, services: Services) -> AsyncGenerator[OutputDelta, None]:
        """Closing the generator cancels every choice on its workers."""
        body, usage, fleet = self.body, self.usage, services.fleet
        timer = RequestTimer(services.metrics, self.request_id)
        with services.metrics.counting_refusals():
            job = self.job = await services.input_processor.admit(body)
            fleet.dispatcher.require_room()
        usage.prompt_tokens = sum(len(record.prompt_ids) for record in job.records)
        ids = self._choice_ids(len(job.records))
        live = {name: Choice(i, body, job) for i, name in enumerate(n for of in ids for n in of)}
        is_counted, outcome, is_cut = body.token_limit != 0, "abort", False
        log.info("request %s arrived, with %d prompt tokens", self.request_id, usage.prompt_tokens)
        with fleet.generate(zip(ids, job.records, strict=True)) as events:
            timer.admitted(usage.prompt_tokens, len(live))
            try:
                while live:
                    event = await events.get()
                    if isinstance(event, Token):
                        if not (choice := live.get(event.key.request_id)):
                            continue  # It came after a stop string.
                        piece = choice.add(event)
                        timer.token(choice.index, is_counted)
                        usage.completion_tokens += is_counted
                        if choice.splitter:
                            usage.reasoning_tokens += choice.splitter.was_reasoning
                        if event.position == 0 and event.key.choice == 0:
                            usage.cached_tokens += event.cached_tokens
                            services.metrics.cached_tokens += event.cached_tokens
                        if piece.finish_reason:
                            del live[event.key.request_id]
                            fleet.cancel(event.key.request_id)
                            is_cut |= piece.finish_reason == "length"
                            if not live:
                                self.is_over, outcome = True, "length" if is_cut else "stop"
                        yield piece
                    elif choice := live.get(event.request_id):
                        if isinstance(event, Failed):
                            outcome = "error"
                            raise event.error
                        timer.follow(choice.index, event)
            finally:
                summary = timer.end(outcome)
                log.info("request %s ended: %s", self.request_id, summary)

    def _choice_ids(self, prompts: int) -> list[list[str]]:
        """For each prompt. `cluster logs --request` finds them all by their first word."""
        n, first = self.body.n, self.request_id
        ids = [first, *(f"{first} choice {index}" for index in range(1, prompts * n))]
        return [ids[at : at + n] for at in range(0, len(ids), n)]
