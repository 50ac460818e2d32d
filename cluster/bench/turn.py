"""One server's turn: sends each request when it is due, whatever became of the earlier ones."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.bench.figures import has_missed, measure
from cluster.bench.results import Record, Run, Settings
from cluster.bench.servers.client import Client
from cluster.bench.servers.stream import Failure, Stream
from cluster.bench.workloads import Request, Workload

# One slow tick serves timeouts, progress and the early stop, so that a chunk pays for none.
_TICK_S = 0.2


@dataclass
class _InFlight:
    request: Request
    sent_s: float
    task: "asyncio.Task[None]" = field(init=False)
    stream: Stream = field(default_factory=Stream)


class Turn:
    def __init__(self, client: Client, workload: Workload, settings: Settings, salt: str) -> None:
        self._client = client
        self._workload = workload
        self._settings = settings
        self._salt = salt
        self._flights: dict[int, _InFlight] = {}
        self._records: dict[int, Record] = {}
        self._missed = 0
        self._tokens_ended = 0
        self._lag_s = 0.0
        self._ended = asyncio.Event()
        self._start_s = 0.0

    async def run(
        self, repetition: int, max_misses: int | None, report: Callable[[int, int], None]
    ) -> Run:
        """The turn stops after `max_misses` misses. `report` gets the requests and tokens done."""
        cpu_before_s, self._start_s = time.process_time(), time.perf_counter()
        async with asyncio.TaskGroup() as group:
            sender = group.create_task(self._send_all(group))
            while not await self._tick():
                self._end_silent_requests()
                chunks = sum(len(flight.stream.times_s) for flight in self._flights.values())
                report(len(self._records), self._tokens_ended + chunks)
                if max_misses is not None and self._certain_misses() > max_misses:
                    break
            stopped_early = not self._ended.is_set()
            sender.cancel()
            for index, flight in list(self._flights.items()):
                flight.task.cancel()
                self._end(index, cancelled=True)
        cpu_s = time.process_time() - cpu_before_s
        records = [record for _, record in sorted(self._records.items())]
        return Run(
            server=self._client.info.label,
            workload=self._workload.name,
            rate_per_s=self._workload.rate_per_s,
            repetition=repetition,
            stopped_early=stopped_early,
            client_lag_s=round(max(self._lag_s, *(r.sent_s - r.arrival_s for r in records)), 6),
            client_cpu_s=round(cpu_s, 6),
            figures=measure(records, self._settings),
            requests=records,
        )

    def _now_s(self) -> float:
        return time.perf_counter() - self._start_s

    async def _send_all(self, group: asyncio.TaskGroup) -> None:
        for index, request in enumerate(self._workload.requests):
            body = self._client.body(request, self._salt, index)
            while (wait_s := request.arrival_s - self._now_s()) > 0:
                await asyncio.sleep(max(wait_s, 0.001))  # The loop's timers count milliseconds.
            flight = self._flights[index] = _InFlight(request, self._now_s())
            flight.task = group.create_task(self._send(index, flight, body))

    async def _send(self, index: int, flight: _InFlight, body: bytes) -> None:
        flight.sent_s = self._now_s()
        try:
            await self._client.complete(body, flight.stream)
        except Failure as failure:
            self._end(index, failure)
        else:
            self._end(index)

    async def _tick(self) -> bool:
        """Waits for one tick, and returns whether every request has ended."""
        due_s = self._now_s() + _TICK_S
        try:
            await asyncio.wait_for(self._ended.wait(), _TICK_S)
        except TimeoutError:
            self._lag_s = max(self._lag_s, self._now_s() - due_s)
        return self._ended.is_set()

    def _end_silent_requests(self) -> None:
        timeout_s = self._settings.timeout_s
        for index, flight in list(self._flights.items()):
            times_s = flight.stream.times_s
            heard_s = times_s[-1] - self._start_s if times_s else flight.sent_s
            if self._now_s() - heard_s > timeout_s:
                flight.task.cancel()
                self._end(index, Failure("timeout", f"no token for {timeout_s:g} s"))

    def _certain_misses(self) -> int:
        return self._missed + sum(map(self._is_sure_to_miss, self._flights.values()))

    def _is_sure_to_miss(self, flight: _InFlight) -> bool:
        """Only the final usage tells whether blank chunks are tokens, so both cases must miss."""
        return all(
            has_missed(self._record(flight, times_s, None, cancelled=True), self._settings)
            for times_s in (flight.stream.times_s, flight.stream.text_times_s())
        )

    def _end(self, index: int, failure: Failure | None = None, cancelled: bool = False) -> None:
        if flight := self._flights.pop(index, None):
            times_s = flight.stream.times_s if cancelled else flight.stream.token_times_s()
            record = self._records[index] = self._record(flight, times_s, failure, cancelled)
            self._missed += has_missed(record, self._settings)
            self._tokens_ended += record.asked_tokens
        if len(self._records) == len(self._workload.requests):
            self._ended.set()

    def _record(
        self, flight: _InFlight, times_s: list[float], failure: Failure | None, cancelled: bool
    ) -> Record:
        request, usage = flight.request, flight.stream.usage
        details = usage.prompt_tokens_details
        return Record(
            arrival_s=round(request.arrival_s, 6),
            sent_s=round(flight.sent_s, 6),
            end_s=round(self._now_s(), 6),
            measures=request.measures,
            prompt_tokens=usage.prompt_tokens or request.prompt_tokens,
            asked_tokens=request.output_tokens,
            output_tokens=usage.completion_tokens or len(times_s),
            cached_tokens=details.cached_tokens if details else None,
            token_times_s=[round(at_s - self._start_s, 6) for at_s in times_s],
            error=failure.cause if failure else None,
            detail=failure.detail if failure else None,
            cancelled=cancelled,
        )
