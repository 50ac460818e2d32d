"""The table of live requests, as a state machine: events in, actions out.

It queues a request until a prefill and a decode worker both have room, accepts only the current
attempt's next token, and starts a new attempt from the resume record when one is lost.
"""

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from engine.messages import (
    AttemptId,
    Cancel,
    Decode,
    Message,
    Prefill,
    Report,
    ResumeRecord,
    Returned,
    Source,
    Token,
)
from router.errors import ApiError, no_decode_worker
from router.policy import LeastLoaded, Load
from router.settings import WorkerEntry

_MAX_FAILURES = 3


class Send(msgspec.Struct, frozen=True):
    engine_id: str
    message: Message


class Started(msgspec.Struct, frozen=True):
    """The request has left the queue for the first time."""

    request_id: str


class Failed(msgspec.Struct, frozen=True):
    request_id: str
    error: ApiError


Action = Send | Started | Token | Failed


@dataclass(eq=False, slots=True)
class _Request:
    key: AttemptId
    record: ResumeRecord  # As submitted; `output` has what came since.
    only: frozenset[str] | None
    output: "array[int]" = field(default_factory=lambda: array("q"))
    # The workers that hold blocks for the current attempt.
    prefill: str | None = None
    decode: str | None = None
    held_output: int = 0  # The length up to which `output` needs no further block on either.
    failures: int = 0

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)


class Dispatcher:
    def __init__(self, workers: Iterable[WorkerEntry], max_queued: int) -> None:
        self._workers = {worker.engine_id: worker for worker in workers}
        self._max_queued = max_queued
        self.alive: dict[str, Report] = {}
        self._loads: dict[str, Load] = {}  # Of the same workers.
        self._requests: dict[str, _Request] = {}
        self._queue: deque[_Request] = deque()
        self._policy = LeastLoaded()
        self._actions: list[Action] = []
        self._room_changed = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def running(self) -> int:
        return len(self._requests) - len(self._queue)

    def reports(self, role: str) -> list[Report]:
        return [report for name, report in self.alive.items() if self._workers[name].role == role]

    def submit(self, request_id: str, record: ResumeRecord, only: Iterable[str] = ()) -> None:
        """`only` names the workers to use, for a test of their link. It gets one attempt."""
        if not only and len(self._queue) >= self._max_queued:
            raise ApiError(429, "The server's queue is full. Try again shortly.")
        request = _Request(AttemptId(request_id), record, frozenset(only) or None)
        self._requests[request_id] = request
        self._queue.append(request)
        self._room_changed = True

    def cancel(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            if request.prefill is None and request.decode is None:
                self._queue.remove(request)
            self._withdraw(request)

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._requests.values()):
            self._fail(request, error)

    def report(self, engine_id: str, report: Report) -> None:
        if engine_id in self.alive and self.alive[engine_id].epoch != report.epoch:
            self.lose(engine_id, "it restarted")
        if engine_id not in self.alive:
            decodes = self._workers[engine_id].role == "decode"
            self._loads[engine_id] = Load(engine_id, report.capacity, decodes)
            self._room_changed = True
        self.alive[engine_id] = report

    def lose(self, engine_id: str, reason: str) -> None:
        self.alive.pop(engine_id, None)
        self._room_changed = True
        for request in reversed(list(self._requests.values())):
            if engine_id in (request.prefill, request.decode):
                self._retry(request, f"{engine_id} was lost: {reason}")
        self._loads.pop(engine_id, None)

    def token(self, engine_id: str, token: Token) -> None:
        if not (request := self._current(token.key)):
            return
        if request.prefill and engine_id == request.decode:  # The handoff is over.
            self._loads[request.prefill].release(token.key.request_id)
            request.prefill = None
            self._room_changed = True
        # The first token comes twice: from its sampler, and again from the decode worker.
        if token.position == len(request.output):
            request.output.append(token.token_id)
            self._actions.append(token)
            if token.finish_reason:
                self.cancel(token.key.request_id)
            elif token.position >= request.held_output:
                self._hold(request)

    def returned(self, engine_id: str, returned: Returned) -> None:
        if not (request := self._current(returned.key)):
            return
        if engine_id not in (request.prefill, request.decode):
            return  # A prefill worker that missed the acknowledgement of a finished handoff.
        if returned.cause == "error":
            self._fail(request, ApiError(500, f"{engine_id} failed: {returned.detail}."))
        elif returned.cause == "preempted":
            self._retry(request, None)
        else:
            self._retry(request, f"{engine_id} reports a failed handoff: {returned.detail}")

    def poll(self) -> list[Action]:
        if self._room_changed and self._queue:
            self._dispatch()
        self._room_changed = False
        actions, self._actions = self._actions, []
        return actions

    def _current(self, key: AttemptId) -> _Request | None:
        request = self._requests.get(key.request_id)
        return request if request and request.key == key else None

    def _dispatch(self) -> None:
        loads = list(self._loads.values())
        if not any(load.decodes for load in loads):
            self.fail_all(no_decode_worker())
        # Strictly in order, so that a long prompt cannot be overtaken forever.
        while self._queue and self._place(self._queue[0], loads):
            self._queue.popleft()

    def _place(self, request: _Request, loads: list[Load]) -> bool:
        tokens = request.tokens
        loads = [load for load in loads if not request.only or load.engine_id in request.only]
        prefills = [load for load in loads if not load.decodes and tokens <= load.capacity.tokens]
        pools = [prefills] if prefills else []  # With none that could hold it, decode prefills.
        if not prefills or len(request.output) + 1 < request.record.params.max_tokens:
            pools.append([load for load in loads if load.decodes])
        pools = [[load for load in pool if load.has_room(tokens)] for pool in pools]
        if not all(pools):
            return False

        record = msgspec.structs.replace(request.record, output_ids=tuple(request.output))
        source = None
        for load in map(self._policy.pick, pools):
            name = load.engine_id
            if load.decodes:
                request.decode = name
                self._actions.append(Send(name, Decode(request.key, record, source)))
            else:
                request.prefill = name
                source = Source(self._workers[name].address, self.alive[name].epoch)
                self._actions.append(Send(name, Prefill(request.key, record, len(pools) == 2)))
        self._hold(request)
        if request.key.attempt == 0:
            self._actions.append(Started(request.key.request_id))
        return True

    def _hold(self, request: _Request) -> None:
        spare_tokens = [
            self._loads[name].hold(request.key.request_id, request.tokens)
            for name in filter(None, (request.prefill, request.decode))
        ]
        request.held_output = len(request.output) + min(spare_tokens, default=0)

    def _retry(self, request: _Request, failure: str | None) -> None:
        request.failures += failure is not None
        if request.failures >= (1 if request.only else _MAX_FAILURES):
            self._fail(request, ApiError(503, f"The request could not be finished: {failure}."))
            return
        self._withdraw(request)
        request.key = msgspec.structs.replace(request.key, attempt=request.key.attempt + 1)
        self._queue.appendleft(request)

    def _fail(self, request: _Request, error: ApiError) -> None:
        self.cancel(request.key.request_id)
        self._actions.append(Failed(request.key.request_id, error))

    def _withdraw(self, request: _Request) -> None:
        for name in filter(None, (request.prefill, request.decode)):
            self._loads[name].release(request.key.request_id)
            self._actions.append(Send(name, Cancel(request.key)))
        request.prefill = request.decode = None
        self._room_changed = True
