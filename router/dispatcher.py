"""The table of live requests, as a state machine: events and the time in, actions out.

It queues a request until a prefill and a decode worker both have room, accepts only the current
attempt's next token, and starts a new attempt from the resume record when one is lost.
"""

import logging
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
from router.roster import Roster

log = logging.getLogger(__name__)

# After this many failed handoffs in a row, a decode worker prefills the request itself.
_MAX_FAILED_HANDOFFS = 2
# An attempt that has yielded this many tokens has been through a prefill and two decode steps.
_HARMLESS_TOKENS = 3
_MAX_STRIKES = 2
# A lost worker may only have lost its connection. It has this long to say so before the last
# strike counts.
_APPEAL_S = 1.0
# A step that names a withdrawn attempt may still kill its worker. It gets about a second to do so.
_SETTLING_REPORTS = 4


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
    resumed_at: int = 0  # The length of `output` when the current attempt began.
    # All four since it last proved harmless.
    left: tuple[str | None, ...] = ()  # Its last attempt's workers, where a step may yet name it.
    failed_handoffs: int = 0
    saw_death: bool = False
    # The deaths that it may have caused, as (engine id, epoch).
    strikes: tuple[tuple[str, str], ...] = ()
    struck_at: int = 0  # The roster's count of reports at the last.

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)


@dataclass(slots=True)
class _Verdict:
    error: ApiError
    due_at: float | None = None  # Set by the next poll, which knows the time.


class Dispatcher:
    def __init__(self, roster: Roster, max_queued: int, wait_s: float = 0) -> None:
        """A request waits up to `wait_s` for a decode worker to come back."""
        self.roster = roster
        self._max_queued = max_queued
        self._wait_s = wait_s
        self._requests: dict[str, _Request] = {}
        self._queue: deque[_Request] = deque()
        self._paused: set[_Request] = set()
        self._accused: dict[_Request, _Verdict] = {}  # Those with their last strike.
        self._watched: set[_Request] = set()  # Those that saw a death and are on a worker.
        self._stranded: dict[_Request, float] = {}  # Since when no worker could have taken each.
        self._policy = LeastLoaded()
        self._actions: list[Action] = []
        self._room_changed = False

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._paused) + len(self._accused)

    @property
    def running(self) -> int:
        return len(self._requests) - self.queued

    def require_room(self) -> None:
        if self.queued >= self._max_queued:
            raise ApiError(429, "The server's queue is full. Try again shortly.")

    def submit(self, request_id: str, record: ResumeRecord, only: Iterable[str] = ()) -> None:
        """`only` names the workers to use, for a test of their link. It gets one attempt."""
        if not only:
            self.require_room()
        request = _Request(AttemptId(request_id), record, frozenset(only) or None)
        self._requests[request_id] = request
        (self._queue.appendleft if only else self._queue.append)(request)
        self._room_changed = True

    def cancel(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            if request in self._paused:
                self._paused.remove(request)
            elif request in self._accused:
                del self._accused[request]
            elif request.prefill is None and request.decode is None:
                self._queue.remove(request)
            self._stranded.pop(request, None)
            self._withdraw(request)

    def pause(self, request_id: str) -> None:
        """Takes a running request off its workers until `resume`."""
        if (request := self._requests.get(request_id)) and (request.prefill or request.decode):
            self._end_attempt(request, "paused: its client is not reading")
            self._paused.add(request)

    def resume(self, request_id: str) -> None:
        if (request := self._requests.get(request_id)) in self._paused:
            self._paused.remove(request)
            self._queue.append(request)
            self._room_changed = True

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._requests.values()):
            self._fail(request, error)

    def review(self) -> None:
        """Follows a change to the roster, and comes several times a second for the deadlines."""
        self._room_changed = True
        for engine_id in self.roster.leaving():
            self.lose(engine_id, "it is being stopped", has_died=False)

    def report(self, engine_id: str, report: Report) -> None:
        if last := self.roster.alive.get(engine_id):
            if last.epoch != report.epoch:
                self.lose(engine_id, "it restarted")
            elif last.session != report.session:
                self.lose(engine_id, "it dropped its requests", has_died=False)
        else:
            self._pardon((engine_id, report.epoch))
        self.roster.hear(engine_id, report)
        self._room_changed = True

    def lose(self, engine_id: str, reason: str, has_died: bool = True) -> None:
        if engine_id not in self.roster.alive:
            return
        log.warning("%s was lost: %s", engine_id, reason)
        held = [r for r in self._requests.values() if engine_id in (r.prefill, r.decode)]
        for request in self._requests.values() if has_died else ():
            if engine_id in (request.prefill, request.decode, *request.left):
                request.saw_death = True
                if engine_id in request.left and (request.prefill or request.decode):
                    self._watched.add(request)
        for request in reversed(held):
            if has_died and self._may_have_killed(request, engine_id, alone=len(held) == 1):
                request.strikes += ((engine_id, self.roster.alive[engine_id].epoch),)
                request.struck_at = self.roster.reports_heard
            self._retry(request, f"{engine_id} was lost: {reason}")
        self.roster.drop(engine_id)
        self._room_changed = True

    def token(self, engine_id: str, token: Token) -> None:
        if not (request := self._current(token.key)):
            return
        if request.prefill and engine_id == request.decode:  # The handoff is over.
            self.roster.loads[request.prefill].release(token.key.request_id)
            request.prefill = None
            self._room_changed = True
        # The first token comes twice: from its sampler, and again from the decode worker.
        if token.position == len(request.output):
            request.output.append(token.token_id)
            self._actions.append(token)
            if token.finish_reason:
                self._clear(request)
                self.cancel(token.key.request_id)
                return
            if token.position >= request.held_output:
                self._hold(request)
            if token.position + 1 == request.resumed_at + _HARMLESS_TOKENS:
                self._clear(request)

    def returned(self, engine_id: str, returned: Returned) -> None:
        if not (request := self._current(returned.key)):
            return
        if engine_id not in (request.prefill, request.decode):
            return  # A prefill worker that missed the acknowledgement of a finished handoff.
        if returned.cause == "error":
            self._fail(request, ApiError(500, f"{engine_id} failed: {returned.detail}."))
        elif returned.cause == "preempted":
            self._end_attempt(request, f"preempted on {engine_id}")
            self._queue.appendleft(request)
        else:
            request.failed_handoffs += 1
            if request.prefill and request.decode and not request.only:
                self.roster.doubted.add((request.prefill, request.decode))
            self._retry(request, f"{engine_id} reports a failed handoff: {returned.detail}")

    def poll(self, now: float = 0) -> list[Action]:
        if self._accused:
            self._sentence(now)
        if self._room_changed and self._queue:
            self._dispatch(now)
        self._room_changed = False
        actions, self._actions = self._actions, []
        return actions

    def _current(self, key: AttemptId) -> _Request | None:
        request = self._requests.get(key.request_id)
        return request if request and request.key == key else None

    def _may_have_killed(self, request: _Request, engine_id: str, alone: bool) -> bool:
        """Blames what was new to the worker, so that a long answer can outlive many deaths."""
        made = len(request.output) - request.resumed_at
        if engine_id == request.decode and request.prefill and not made:
            return False  # It was still waiting for its KV.
        return alone or made < _HARMLESS_TOKENS

    def _clear(self, request: _Request) -> None:
        request.failed_handoffs, request.saw_death, request.strikes = 0, False, ()
        request.left = ()
        if request in self._watched:
            self._watched.remove(request)
            self._room_changed = True

    def _pardon(self, survivor: tuple[str, str]) -> None:
        """A worker that was lost answers again, so nothing killed it."""
        for request in reversed(self._requests.values()):
            if survivor in request.strikes:
                request.strikes = tuple(death for death in request.strikes if death != survivor)
                if self._accused.pop(request, None):
                    self._queue.appendleft(request)

    def _sentence(self, now: float) -> None:
        for request, verdict in list(self._accused.items()):
            if verdict.due_at is None:
                verdict.due_at = now + _APPEAL_S
            elif now >= verdict.due_at:
                self._fail(request, verdict.error)

    def _dispatch(self, now: float) -> None:
        """In order, so that a long prompt cannot be overtaken forever.

        Only a request that waits for something other than room is passed.
        """
        passed: list[_Request] = []
        failures: list[tuple[_Request, ApiError]] = []
        # Made anew, so that a wait ends even for a request that this pass does not reach.
        stranded, self._stranded = self._stranded, {}
        while self._queue:
            request = self._queue[0]
            if not (routes := self._routes(request)):
                since = self._stranded[request] = stranded.get(request, now)
                if error := self._give_up(request, now - since):
                    failures.append((request, error))
            elif routes := self._apart(request, routes):
                if self._place(request, routes):
                    self._queue.popleft()
                    continue
                if not request.only:
                    break
            passed.append(self._queue.popleft())
        self._queue.extendleft(reversed(passed))
        for request, error in failures:
            self._fail(request, error)

    def _routes(self, request: _Request) -> list[tuple[Load, ...]]:
        """The ways that it could take if there were room."""
        record = request.record
        return self.roster.routes(
            request.tokens,
            len(record.prompt_ids) + record.params.max_tokens,
            hands_off=request.failed_handoffs < _MAX_FAILED_HANDOFFS,
            only=request.only,
        )

    def _apart(self, request: _Request, routes: list[tuple[Load, ...]]) -> list[tuple[Load, ...]]:
        """A request with a strike meets no other that saw a death, for the killer may be one that
        was not blamed. Nor does it meet a worker that may have died before it came.

        So if its worker dies, the second strike is its own.
        """
        if not request.saw_death:
            return routes
        others = [other for other in self._watched if request.strikes or other.strikes]
        taken = {name for other in others for name in (other.prefill, other.decode)}
        if request.strikes:
            own, loads = {request.key.request_id}, self.roster.loads.items()
            taken |= {name for name, load in loads if load.unsettled.keys() - own}
        struck_at = request.struck_at if request.strikes else 0
        return [
            route
            for route in routes
            if all(load.engine_id not in taken and load.heard_at > struck_at for load in route)
        ]

    def _give_up(self, request: _Request, waited_s: float) -> ApiError | None:
        if request.only or not self._wait_s or not self.roster.expects_decode:
            return no_decode_worker()
        if waited_s >= self._wait_s:
            return ApiError(503, f"No decode worker came back in {self._wait_s:g} s.")
        return None

    def _place(self, request: _Request, routes: list[tuple[Load, ...]]) -> bool:
        tokens = request.tokens
        roomy = {load for load in {load for r in routes for load in r} if load.has_room(tokens)}
        if not (routes := [route for route in routes if roomy.issuperset(route)]):
            return False
        last = self._policy.pick([route[-1] for route in routes])
        firsts = [route[0] for route in routes if route[-1] is last and len(route) == 2]
        route = [self._policy.pick(firsts), last] if firsts else [last]

        record = msgspec.structs.replace(request.record, output_ids=tuple(request.output))
        source = None
        for load in route:
            name = load.engine_id
            if load.decodes:
                request.decode = name
                self._actions.append(Send(name, Decode(request.key, record, source)))
            else:
                request.prefill = name
                source = Source(self.roster.entries[name].address, self.roster.alive[name].epoch)
                self._actions.append(Send(name, Prefill(request.key, record, len(route) == 2)))
        log.info("%s sent to %s", request.key, " and ".join(load.engine_id for load in route))
        request.resumed_at = len(request.output)
        self._hold(request)
        if request.saw_death:
            self._watched.add(request)
        if request.key.attempt == 0:
            self._actions.append(Started(request.key.request_id))
        return True

    def _hold(self, request: _Request) -> None:
        spare_tokens = [
            self.roster.loads[name].hold(request.key.request_id, request.tokens)
            for name in filter(None, (request.prefill, request.decode))
        ]
        request.held_output = len(request.output) + min(spare_tokens, default=0)

    def _retry(self, request: _Request, failure: str) -> None:
        if request.only:
            self._fail(request, ApiError(503, f"{failure}."))
            return
        self._end_attempt(request, failure)
        if len(request.strikes) >= _MAX_STRIKES:
            message = "Two workers died as they took up this request, so it is not tried again"
            error = ApiError(500, f"{message} ({failure}).", code="worker_killed")
            self._accused[request] = _Verdict(error)
        else:
            self._queue.appendleft(request)

    def _end_attempt(self, request: _Request, reason: str) -> None:
        log.info("%s stopped after %d tokens: %s", request.key, len(request.output), reason)
        request.left = request.prefill, request.decode
        self._withdraw(request)
        request.key = msgspec.structs.replace(request.key, attempt=request.key.attempt + 1)

    def _fail(self, request: _Request, error: ApiError) -> None:
        log.info("%s failed: %s", request.key, error)
        self.cancel(request.key.request_id)
        self._actions.append(Failed(request.key.request_id, error))

    def _withdraw(self, request: _Request) -> None:
        for name in filter(None, (request.prefill, request.decode)):
            self.roster.loads[name].release(request.key.request_id)
            if request in self._watched:
                self.roster.loads[name].unsettled[request.key.request_id] = _SETTLING_REPORTS
            self._actions.append(Send(name, Cancel(request.key)))
        request.prefill = request.decode = None
        self._watched.discard(request)
        self._room_changed = True
