"""The table of live requests, as a state machine: events and the time in, actions out.

It queues a request until a prefill and a decode worker both have room, accepts only the current
attempt's next token, and starts a new attempt from the resume record when one is lost. Each choice
of a client's request is a request here.
"""

import logging
from collections import deque
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Decode,
    Prefill,
    Report,
    ResumeRecord,
    Returned,
    Source,
    Token,
    Tokens,
)
from router.config import RoutingSettings
from router.dispatch.actions import Action, Cause, Failed, Interrupted, Landed, Placed, Send
from router.dispatch.quarantine import HARMLESS_TOKENS, Quarantine
from router.dispatch.request import ChoiceGroup, Request
from router.errors import ApiError, no_decode_worker
from router.routing.candidates import Routes
from router.routing.policy import POLICIES
from router.routing.prefix_index import Naming, hashing
from router.routing.worker_state import WorkerState
from router.workers.registry import WorkerRegistry

log = logging.getLogger(__name__)

# After this many failed handoffs in a row, a decode worker prefills the request itself.
_MAX_FAILED_HANDOFFS = 2


class Dispatcher:
    def __init__(
        self,
        registry: WorkerRegistry,
        max_queued: int,
        wait_s: float = 0,
        routing: RoutingSettings = RoutingSettings(),
        naming: Naming | None = None,
    ) -> None:
        """A request waits up to `wait_s` for a decode worker to come back."""
        self.registry = registry
        self._max_queued = max_queued
        self._wait_s = wait_s
        self._requests: dict[str, Request] = {}
        self._queue: deque[Request] = deque()
        self._paused: set[Request] = set()
        self._behind_scouts = 0
        self._stranded: dict[Request, float] = {}  # Since when no worker could have taken each.
        self._quarantine = Quarantine(registry)
        naming = naming or hashing(routing.model_identity)
        self._policy = POLICIES[routing.policy](routing, registry.pace, naming)
        self._actions: list[Action] = []
        self._room_changed = False

    @property
    def queued(self) -> int:
        return (
            len(self._queue)
            + len(self._paused)
            + len(self._quarantine.accused)
            + self._behind_scouts
        )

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
            return self.add_choices([request_id], record)
        self._requests[request_id] = Request(AttemptId(request_id), record, frozenset(only))
        self._queue.appendleft(self._requests[request_id])
        self._room_changed = True

    def add_choices(self, request_ids: Sequence[str], record: ResumeRecord) -> None:
        """The choices of one prompt, whatever room there is. Only the first scores the prompt."""
        family = None
        if len(request_ids) > 1:
            family, record = ChoiceGroup(), replace(record, family=request_ids[0])
        first = Request(AttemptId(request_ids[0]), record, family=family)
        self._requests[request_ids[0]] = first
        self._queue.append(first)
        self._room_changed = True
        if family:
            family.scout = first
            record = replace(record, params=replace(record.params, prompt_logprobs=None))
            for choice, name in enumerate(request_ids[1:], 1):
                self._requests[name] = Request(AttemptId(name, 0, choice), record, family=family)
                family.waiting[self._requests[name]] = None
            self._behind_scouts += len(family.waiting)

    def cancel(self, request_id: str) -> None:
        if not (request := self._requests.pop(request_id, None)):
            return
        family = request.family
        if request in self._paused:
            self._paused.remove(request)
        elif request in self._quarantine.accused:
            del self._quarantine.accused[request]
        elif family and request in family.waiting:
            del family.waiting[request]
            self._behind_scouts -= 1
        elif not request.is_placed:
            self._queue.remove(request)
        self._stranded.pop(request, None)
        self._withdraw(request)
        if family and family.scout is request:
            # No decode worker has the prompt yet, unless none is needed.
            self._follow(family, everyone=request.record.params.max_tokens == len(request.output))

    def pause(self, request_id: str) -> None:
        """Takes a running request off its workers until `resume`."""
        if (request := self._requests.get(request_id)) and request.is_placed:
            self._end_attempt(request, "slow_client", "paused: its client is not reading")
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
        for engine_id in self.registry.leaving():
            self.lose(engine_id, "it is being stopped", has_died=False)

    def report(self, engine_id: str, report: Report) -> None:
        if last := self.registry.alive.get(engine_id):
            if last.epoch != report.epoch:
                self.lose(engine_id, "it restarted")
            elif last.session != report.session:
                self.lose(engine_id, "it dropped its requests", has_died=False)
        else:
            freed = self._quarantine.pardon((engine_id, report.epoch), self._requests.values())
            self._queue.extendleft(reversed(freed))
        self.registry.hear(engine_id, report)
        self._room_changed = True

    def lose(self, engine_id: str, reason: str, has_died: bool = True) -> None:
        if engine_id not in self.registry.alive:
            return
        log.warning("%s was lost: %s", engine_id, reason)
        held = [r for r in self._requests.values() if engine_id in (r.prefill, r.decode)]
        if has_died:
            self._quarantine.witness(engine_id, self._requests.values(), held)
        cause: Cause = "worker_lost" if has_died else "worker_stopped"
        for request in reversed(held):
            self._retry(request, cause, f"{engine_id} was lost: {reason}")
        self.registry.drop(engine_id)
        self._room_changed = True

    def tokens(self, engine_id: str, message: Tokens) -> None:
        if message.cache and (load := self.registry.loads.get(engine_id)):
            load.follow(message.cache)
        for token in message.tokens:
            self.token(engine_id, token)

    def token(self, engine_id: str, token: Token) -> None:
        if not (request := self._current(token.key)):
            return
        # The first token comes twice: from its sampler, and again from the decode worker.
        is_next = token.position == len(request.output)
        if is_next:
            request.output.append(token.token_id)
            self._actions.append(token)
            if token.position == request.resumed_at:
                for load in self._loads(request):
                    load.backlog.remove(token.key.request_id)
        if engine_id == request.decode:
            if request.prefill:  # The handoff is over.
                self.registry.loads[request.prefill].release(token.key.request_id)
                request.prefill = None
                self._actions.append(Landed(token.key.request_id))
                self._room_changed = True
            if request.family and request.family.scout is request:
                self._follow(request.family, everyone=True)
        if is_next and token.finish_reason:
            self._clear(request)
            self.cancel(token.key.request_id)
        elif is_next:
            if token.position >= request.held_output:
                self._hold(request)
            if token.position + 1 == request.resumed_at + HARMLESS_TOKENS:
                self._clear(request)

    def returned(self, engine_id: str, returned: Returned) -> None:
        if not (request := self._current(returned.key)):
            return
        if engine_id not in (request.prefill, request.decode):
            return  # A prefill worker that missed the acknowledgement of a finished handoff.
        if returned.cause == "error":
            self._fail(request, ApiError(500, f"{engine_id} failed: {returned.detail}."))
        elif returned.cause == "grammar":
            message = f"The output's grammar could not be followed: {returned.detail}."
            self._fail(request, ApiError(400, message, code="invalid_grammar"))
        elif returned.cause == "preempted":
            self._end_attempt(request, "preempted", f"preempted on {engine_id}")
            self._queue.appendleft(request)
        else:
            request.failed_handoffs += 1
            if request.prefill and request.decode and not request.only:
                self.registry.doubted.add((request.prefill, request.decode))
            failure = f"{engine_id} reports a failed handoff: {returned.detail}"
            self._retry(request, "handoff_failed", failure)

    def poll(self, now: float = 0) -> list[Action]:
        if self._quarantine.accused:
            for request, error in self._quarantine.sentences(now):
                self._fail(request, error)
        if self._room_changed and self._queue:
            self._dispatch(now)
        self._room_changed = False
        actions, self._actions = self._actions, []
        return actions

    def _current(self, key: AttemptId) -> Request | None:
        request = self._requests.get(key.request_id)
        return request if request and request.key == key else None

    def _clear(self, request: Request) -> None:
        request.failed_handoffs = 0
        self._room_changed |= self._quarantine.clear(request, self._loads(request))

    def _follow(self, family: ChoiceGroup, everyone: bool) -> None:
        """Queues the choices behind a scout, or the next scout. They have had their wait."""
        leaving = list(family.waiting)[: None if everyone else 1]
        family.scout = None if everyone or not leaving else leaving[0]
        for request in reversed(leaving):
            del family.waiting[request]
            self._queue.appendleft(request)
        self._behind_scouts -= len(leaving)
        self._room_changed = True

    def _dispatch(self, now: float) -> None:
        """In order, so that a long prompt cannot be overtaken forever.

        Only a request that waits for something other than room is passed.
        """
        passed: list[Request] = []
        failures: list[tuple[Request, ApiError]] = []
        # Made anew, so that a wait ends even for a request that this pass does not reach.
        stranded, self._stranded = self._stranded, {}
        while self._queue:
            request = self._queue[0]
            if not (routes := self._routes(request)):
                since = self._stranded[request] = stranded.get(request, now)
                if error := self._give_up(request, now - since):
                    failures.append((request, error))
            elif routes := self._quarantine.apart(request, routes):
                if route := self._choose(request, routes, now):
                    self._place(self._queue.popleft(), route)
                    continue
                if not request.only:
                    break
            passed.append(self._queue.popleft())
        self._queue.extendleft(reversed(passed))
        for request, error in failures:
            self._fail(request, error)

    def _routes(self, request: Request) -> Routes:
        """The ways that it could take if there were room."""
        record = request.record
        return self.registry.routes(
            request.tokens,
            len(record.prompt_ids) + record.params.max_tokens,
            hands_off=request.failed_handoffs < _MAX_FAILED_HANDOFFS,
            only=request.only,
        )

    def _give_up(self, request: Request, waited_s: float) -> ApiError | None:
        if request.only or not self._wait_s or not self.registry.expects_decode:
            return no_decode_worker()
        if waited_s >= self._wait_s:
            return ApiError(503, f"No decode worker came back in {self._wait_s:g} s.")
        return None

    def _choose(self, request: Request, routes: Routes, now: float) -> list[WorkerState]:
        """Empty if it has to wait for room."""
        # A choice waits for its scout's prefill worker, but not for its decode worker: room there
        # may be minutes away, and costs only a transfer to do without.
        family, tokens = None if request.output else request.family, request.tokens
        if family:
            routes = routes.preferring(family.prefill)
        if not (routes := routes.among(lambda load: load.has_room(tokens))):
            return []
        if family:
            routes = routes.preferring(family.decode)
        return self._policy.choose(request, routes, now)

    def _place(self, request: Request, route: list[WorkerState]) -> None:
        record = replace(request.record, output_ids=tuple(request.output))
        names, source = tuple(load.engine_id for load in route), None
        for name, load in zip(names, route, strict=True):
            if load.decodes:
                request.decode = name
                self._actions.append(Send(name, Decode(request.key, record, source)))
            else:
                request.prefill = name
                source = Source(
                    self.registry.entries[name].address, self.registry.alive[name].epoch
                )
                self._actions.append(Send(name, Prefill(request.key, record, len(route) == 2)))
        log.info("%s sent to %s", request.key, " and ".join(names))
        request.resumed_at = len(request.output)
        self._hold(request)
        self._quarantine.placed(request)
        if (family := request.family) and family.scout is request:
            family.prefill, family.decode = request.prefill, request.decode
        self._actions.append(Placed(request.key.request_id, names))

    def _hold(self, request: Request) -> None:
        spare_tokens = [
            load.hold(request.key.request_id, request.tokens) for load in self._loads(request)
        ]
        request.held_output = len(request.output) + min(spare_tokens, default=0)

    def _loads(self, request: Request) -> list[WorkerState]:
        return [self.registry.loads[name] for name in (request.prefill, request.decode) if name]

    def _retry(self, request: Request, cause: Cause, failure: str) -> None:
        if request.only:
            self._fail(request, ApiError(503, f"{failure}."))
            return
        self._end_attempt(request, cause, failure)
        if not self._quarantine.accuse(request, failure):
            self._queue.appendleft(request)

    def _end_attempt(self, request: Request, cause: Cause, reason: str) -> None:
        log.info("%s stopped after %d tokens: %s", request.key, len(request.output), reason)
        request.left = request.prefill, request.decode
        self._withdraw(request)
        request.key = replace(request.key, attempt=request.key.attempt + 1)
        self._actions.append(Interrupted(request.key.request_id, cause))

    def _fail(self, request: Request, error: ApiError) -> None:
        """With the choices that wait behind it: they would meet the same end, or deal it again."""
        family = request.family
        for failed in (*(family.waiting if family else ()), request):
            if failed.key.request_id in self._requests:
                log.info("%s failed: %s", failed.key, error)
                self.cancel(failed.key.request_id)
                self._actions.append(Failed(failed.key.request_id, error))

    def _withdraw(self, request: Request) -> None:
        loads = self._loads(request)
        for load in loads:
            load.release(request.key.request_id)
            self._actions.append(Send(load.engine_id, Cancel(request.key)))
        self._quarantine.withdrawn(request, loads)
        request.prefill = request.decode = None
        self._room_changed = True
