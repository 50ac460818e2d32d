"""Runs a request's inputs on the workers, and collects their results."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from engine.protocol.messages import PoolingParams, ResumeRecord, SamplingParams, Token
from router.dispatch.actions import Failed
from router.frontend.generation import Services
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.pooling.request import TokenizedInput
from router.monitor.timer import RequestTimer
from router.monitor.traces import Caller
from router.session.event_queue import EventQueue
from router.session.messages import Admitted

log = logging.getLogger(__name__)

# Short inputs share a prompt up to this length. Further prompts can go to other workers.
_PROMPT_TOKENS = 512
_TOKEN_BYTES = 40
_PROMPT_BYTES = 4 << 10


class PoolingJob:
    def __init__(
        self,
        request_id: str,
        processor: PoolingProcessor,
        inputs: Sequence[TokenizedInput],
        tenant: str,
        priority: int,
    ) -> None:
        self._request_id, self.served = request_id, processor.served
        # Neighbours then have equal lengths, which a worker computes fastest.
        self._order = np.argsort([len(each.token_ids) for each in inputs], kind="stable")
        most_tokens = min(_PROMPT_TOKENS, self.served.max_model_len)
        groups = _grouped([inputs[index] for index in self._order], most_tokens)
        self._records = [_record(group, tenant, priority) for group in groups]
        # `cluster logs --request` finds the prompts by their first word.
        ids = [request_id, *(f"{request_id} part {at}" for at in range(1, len(self._records)))]
        self._indices = {name: index for index, name in enumerate(ids)}
        self._results = [b""] * len(ids)
        self.tokens = sum(len(record.prompt_ids) for record in self._records)
        self.values = len(inputs) * processor.spec.dimensions
        self.held_bytes = _TOKEN_BYTES * self.tokens + _PROMPT_BYTES * len(ids)

    def submit(
        self, services: Services, caller: Caller
    ) -> contextlib.AbstractAsyncContextManager[EventQueue]:
        """Raises an ApiError if the request is not admitted. Leaving the block cancels it."""
        known_as = f" caller_id={caller.request_id}" if caller.request_id else ""
        arrival = "request %s arrived, with %d inputs of %d tokens%s"
        log.info(arrival, self._request_id, len(self._order), self.tokens, known_as)
        prompts = [([name], self._records[index]) for name, index in self._indices.items()]
        return services.dispatcher.submit(prompts, self.served.version)

    async def run(
        self, services: Services, events: EventQueue, timer: RequestTimer, caller: Caller
    ) -> None:
        """Returns when every input has its result. For the metrics, that is the first token."""
        outcome, waited_s, running = "abort", 0.0, dict(self._indices)
        timer.timeline.model = self.served.names[0]
        timer.admitted(self.tokens, 1)
        try:
            while running:
                event = await events.get()
                if isinstance(event, Token):
                    index = running.pop(event.key.request_id)
                    self._results[index] = event.pooled or b""
                    waited_s = waited_s if index else event.waited_s
                elif isinstance(event, Failed):
                    outcome = "error"
                    raise event.error
                elif not isinstance(event, Admitted):
                    timer.follow(self._indices[event.request_id], event)
            timer.pooled(waited_s)
            outcome = "stop"
        finally:
            log.info("request %s ended: %s", self._request_id, timer.end(outcome))
            services.traces.record(caller, timer.timeline, SamplingParams(max_tokens=0), 1)

    def results(self) -> np.ndarray:
        """Returns a row for each input, in the request's order."""
        rows = np.frombuffer(b"".join(self._results), "<f4").reshape(len(self._order), -1)
        return rows[np.argsort(self._order)]


def _grouped(inputs: list[TokenizedInput], most_tokens: int) -> Iterator[list[TokenizedInput]]:
    group: list[TokenizedInput] = []
    tokens = 0
    for each in inputs:
        if group and tokens + len(each.token_ids) > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(each)
        tokens += len(each.token_ids)
    yield group


def _record(group: list[TokenizedInput], tenant: str, priority: int) -> ResumeRecord:
    lengths = tuple(len(each.token_ids) for each in group)
    second_starts = tuple(each.second_start or len(each.token_ids) for each in group)
    pooling = PoolingParams(lengths, second_starts, group[0].skipped_tokens)
    token_ids = tuple(itertools.chain.from_iterable(each.token_ids for each in group))
    params = SamplingParams(max_tokens=1, pooling=pooling)
    return ResumeRecord(token_ids, params, tenant=tenant, priority=priority)
