"""Finding a request that kills workers, without failing those that only stood near it."""

from collections.abc import Iterable
from dataclasses import dataclass

from router.dispatch.request import Request
from router.errors import ApiError
from router.routing.candidates import Routes
from router.routing.worker_state import WorkerState
from router.workers.registry import WorkerRegistry

# An attempt that has yielded this many tokens has been through a prefill and two decode steps.
HARMLESS_TOKENS = 3
_MAX_STRIKES = 2
# A lost worker may only have lost its connection. It has this long to say so before the last
# strike counts.
_APPEAL_S = 1.0
# A withdrawn or cleared attempt may still kill its worker. It gets about a second to do so.
_SETTLING_REPORTS = 4


@dataclass(slots=True)
class _Verdict:
    error: ApiError
    due_at: float | None = None  # Set by the next poll, which knows the time.


class Quarantine:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self.accused: dict[Request, _Verdict] = {}  # Those with their last strike.
        self.watched: set[Request] = set()  # Those that saw a death and are on a worker.

    def witness(self, engine_id: str, requests: Iterable[Request], held: list[Request]) -> None:
        """A worker has died. It held some of the live requests."""
        for request in requests:
            if engine_id in (request.prefill, request.decode, *request.left):
                request.saw_death = True
                if engine_id in request.left and request.is_placed:
                    self.watched.add(request)
        for request in held:
            if _may_have_killed(request, engine_id, alone=len(held) == 1):
                request.strikes += ((engine_id, self._registry.alive[engine_id].epoch),)
                request.struck_at = self._registry.reports_heard

    def accuse(self, request: Request, failure: str) -> bool:
        """Whether it has had its last strike. If so, it stays here until a verdict or a pardon."""
        if len(request.strikes) >= _MAX_STRIKES:
            message = "Two workers died as they took up this request, so it is not tried again"
            error = ApiError(500, f"{message} ({failure}).", code="worker_killed")
            self.accused[request] = _Verdict(error)
        return request in self.accused

    def pardon(self, survivor: tuple[str, str], requests: Iterable[Request]) -> list[Request]:
        """A worker that was lost answers again, so nothing killed it. Returns those set free."""
        freed = []
        for request in requests:
            if survivor in request.strikes:
                request.strikes = tuple(death for death in request.strikes if death != survivor)
                if self.accused.pop(request, None):
                    freed.append(request)
        return freed

    def sentences(self, now: float) -> list[tuple[Request, ApiError]]:
        due = []
        for request, verdict in self.accused.items():
            if verdict.due_at is None:
                verdict.due_at = now + _APPEAL_S
            elif now >= verdict.due_at:
                due.append((request, verdict.error))
        return due

    def clear(self, request: Request, loads: Iterable[WorkerState]) -> bool:
        """It has proved harmless. Returns whether others may have been waiting for that."""
        request.saw_death, request.strikes, request.left = False, (), ()
        was_watched = request in self.watched
        # A dead worker may have been more than three tokens further into a long answer than the
        # router had heard, so the token that killed it can still be ahead.
        self.withdrawn(request, loads if request.resumed_at >= HARMLESS_TOKENS else ())
        return was_watched

    def placed(self, request: Request) -> None:
        if request.saw_death:
            self.watched.add(request)

    def withdrawn(self, request: Request, loads: Iterable[WorkerState]) -> None:
        if request in self.watched:
            self.watched.remove(request)
            for load in loads:
                load.unsettled[request.key.request_id] = _SETTLING_REPORTS

    def apart(self, request: Request, routes: Routes) -> Routes:
        """A request with a strike meets no other that saw a death, for the killer may be one that
        was not blamed. Nor does it meet a worker that may have died before it came.

        So if its worker dies, the second strike is its own.
        """
        if not request.saw_death:
            return routes
        others = [other for other in self.watched if request.strikes or other.strikes]
        taken = {name for other in others for name in (other.prefill, other.decode)}
        if request.strikes:
            own, loads = {request.key.request_id}, self._registry.loads.items()
            taken |= {name for name, load in loads if load.unsettled.keys() - own}
        struck_at = request.struck_at if request.strikes else 0
        return routes.among(lambda load: load.engine_id not in taken and load.heard_at > struck_at)


def _may_have_killed(request: Request, engine_id: str, alone: bool) -> bool:
    """Blames what was new to the worker, so that a long answer can outlive many deaths."""
    made = len(request.output) - request.resumed_at
    if engine_id == request.decode and request.prefill and not made:
        return False  # It was still waiting for its KV.
    return alone or made < HARMLESS_TOKENS
