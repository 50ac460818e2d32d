"""Runs a prepared request on the workers, and yields its output as one stream of deltas."""

import contextlib
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from router.client_json import held_bytes
from router.executor import SizedExecutor
from router.frontend.event_reader import DeltaSink, EventReader, Usage
from router.frontend.input_processor import InputProcessor, PreparedRequest
from router.frontend.models import Models
from router.frontend.output_processor import OutputDelta, OutputProcessor
from router.frontend.request import GenerateRequest
from router.memory import MemoryBudget
from router.monitor.stats import RequestStats
from router.monitor.timer import RequestTimer
from router.monitor.traces import Caller, Traces
from router.session.client import DispatcherClient
from router.session.event_queue import EventQueue

log = logging.getLogger(__name__)

_CHOICE_BYTES = 4 << 10  # This is about what a choice's parsers and the dispatcher's entry take.


@dataclass(frozen=True)
class Services:
    models: Models
    dispatcher: DispatcherClient
    stats: RequestStats
    memory: MemoryBudget
    executor: SizedExecutor
    sse_keep_alive_s: float
    traces: Traces
    media_domains: frozenset[str]


class Generation:
    def __init__(
        self,
        request_id: str,
        request: GenerateRequest,
        prepared: PreparedRequest,
        caller: Caller | None = None,
    ) -> None:
        self.request_id, self.prepared, self._caller = request_id, prepared, caller or Caller()
        # The prepared request has the prompt and the format in a much smaller form.
        self.request = replace(request, prompt=[], output_format=None)
        self.held_bytes = (
            prepared.held_bytes
            + held_bytes(self.request)
            + _CHOICE_BYTES * len(prepared.records) * request.n
        )
        self.usage = Usage(sum(len(record.prompt_ids) for record in prepared.records))
        self.is_over = False  # This is set just before the last delta is yielded.

    @contextlib.asynccontextmanager
    async def submit(
        self, services: Services, processor: InputProcessor, is_new: bool = True
    ) -> AsyncIterator[EventQueue]:
        """Raises an ApiError if the request is not admitted. Leaving the block cancels it."""
        await processor.check_grammars(self.prepared)
        caller = f" caller_id={self._caller.request_id}" if self._caller.request_id else ""
        arrival = "request %s arrived, with %d prompt tokens%s"
        log.info(arrival, self.request_id, self.usage.prompt_tokens, caller)
        prompts = zip(self._choice_ids(), self.prepared.records, strict=True)
        async with services.dispatcher.submit(prompts, processor.served.version, is_new) as events:
            yield events

    async def run(
        self,
        services: Services,
        events: EventQueue,
        timer: RequestTimer,
        on_paused: Callable[[], None],
        sink: DeltaSink | None = None,
    ) -> AsyncGenerator[OutputDelta, None]:
        """Closing the generator cancels every choice on its workers.

        `on_paused` is called when a choice is paused because its deltas are not being read.
        While the caller waits for a delta, those in the middle of a reply are offered to `sink` as
        they arrive. Those that it takes are not yielded.
        """
        request, prepared, usage = self.request, self.prepared, self.usage
        running = {
            choice_id: OutputProcessor(index, request, prepared)
            for index, choice_id in enumerate(itertools.chain.from_iterable(self._choice_ids()))
        }
        is_shown = request.max_tokens != 0  # Prefill samples a token even if none was asked for.
        reader = EventReader(running, usage, timer, is_shown, sink, services.dispatcher.cancel)
        events.on_paused, timer.timeline.model = on_paused, prepared.model
        timer.admitted(usage.prompt_tokens, len(running))
        try:
            while running:
                delta = await events.read(reader.take)
                self.is_over = not running
                yield delta
        finally:
            services.dispatcher.cancel(running)
            summary = timer.end(reader.outcome)
            log.info("request %s ended: %s", self.request_id, summary)
            params = prepared.records[0].params
            services.traces.record(self._caller, timer.timeline, params, request.n)

    def _choice_ids(self) -> list[list[str]]:
        """Returns each prompt's ids. `cluster logs --request` finds them by their first word."""
        n, first = self.request.n, self.request_id
        choices = len(self.prepared.records) * n
        ids = [first, *(f"{first} choice {index}" for index in range(1, choices))]
        return [ids[at : at + n] for at in range(0, choices, n)]
