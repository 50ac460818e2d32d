"""Finds a poison request, which kills its workers, without failing the requests beside it.

A request gets a strike when a worker dies while it could have been the cause. It is then kept apart
from other suspects, so that a second strike can only be its own. Two strikes fail it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from router.dispatch.request import Request
from router.errors import ApiError
from router.routing.candidates import Routes
from router.routing.registry import WorkerRegistry

# An attempt that has yielded this many tokens has been through a prefill and two decode steps.
HARMLESS_TOKENS = 3
_MAX_STRIKES = 2
# A lost worker may only have lost its connection. It has this long to answer again before a
# quarantined request fails.
_GRACE_S = 1.0
# An attempt that was withdrawn or cleared may still kill its worker. That stays possible for this
# many of the worker's reports, which is about a second.
_SETTLING_REPORTS = 4


@dataclass(slots=True)
class _History:
    """What has happened to a request since it last proved harmless."""

    # The last attempt had these workers, and a step on one of them may still include it.
    last_workers: tuple[str | None, ...] = ()
    is_suspect: bool = False  # A worker died with it, whether or not it got a strike for that.
    was_decoding: bool = False  # It may have been decoding on a worker that died.
    strikes: set[tuple[str, str]] = field(default_factory=set)  # Each is (engine id, epoch).
    struck_at_report: int = 0


@dataclass(slots=True)
class PendingFailure:
    error: ApiError
    due_at: float | None = None  # The next call of `expired` sets it, as that knows the time.


class Quarantine:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self.detained: dict[Request, PendingFailure] = {}  # These have had their last strike.
        self._histories: defaultdict[Request, _History] = defaultdict(_History)
        self._placed_suspects: set[Request] = set()
        # Reports are numbered, which orders them against strikes without a clock.
        self._reports = 0
        self._last_report: dict[str, int] = {}
        # For each worker and request id, this counts the reports until the worker is safe from it.
        self._settling: defaultdict[str, dict[str, int]] = defaultdict(dict)

    @property
    def is_empty(self) -> bool:
        return not (self._histories or self._placed_suspects or self.detained)

    def worker_reported(self, engine_id: str) -> None:
        self._reports += 1
        self._last_report[engine_id] = self._reports
        settling = self._settling[engine_id].items()
        self._settling[engine_id] = {name: left - 1 for name, left in settling if left > 1}

    def worker_died(self, engine_id: str, epoch: str, held: list[Request]) -> None:
        """Takes the requests that the worker held, before their attempts are ended."""
        for request, history in self._histories.items():
            if engine_id in history.last_workers:
                history.is_suspect = True
                if request.is_placed:
                    self._placed_suspects.add(request)
        was_alone = len(held) == 1 and not self._registry.groups_beside(engine_id)
        for request in held:
            history = self._histories[request]
            history.is_suspect = True
            history.was_decoding |= engine_id == request.decode and not _awaits_kv(request)
            if _may_have_killed(request, engine_id, was_alone):
                history.strikes.add((engine_id, epoch))
                history.struck_at_report = self._reports

    def worker_removed(self, engine_id: str) -> None:
        del self._last_report[engine_id], self._settling[engine_id]

    def worker_returned(self, engine_id: str, epoch: str) -> list[Request]:
        """Takes back the strikes for a worker that never died, and returns the requests freed."""
        freed = []
        for request, history in self._histories.items():
            if (engine_id, epoch) in history.strikes:
                history.strikes.remove((engine_id, epoch))
                if self.detained.pop(request, None):
                    freed.append(request)
        return freed

    def placed(self, request: Request) -> None:
        if (history := self._histories.get(request)) and history.is_suspect:
            self._placed_suspects.add(request)

    def interrupted(self, request: Request) -> None:
        """Takes a request whose attempt is ending, while it still names its workers."""
        self._histories[request].last_workers = request.prefill, request.decode
        self._stop_watching(request, (request.prefill, request.decode))

    def ended(self, request: Request) -> None:
        self._histories.pop(request, None)
        self.detained.pop(request, None)
        self._stop_watching(request, (request.prefill, request.decode))

    def clear(self, request: Request) -> bool:
        """Takes a request that has proved harmless. Returns whether others may be waiting on it."""
        history = self._histories.pop(request, _History())
        was_watched = request in self._placed_suspects
        # A dead worker may have been more than three tokens further into the output than was
        # known here, even if that was none. So the token that killed it can still be ahead.
        may_still_kill = history.was_decoding or request.resumed_at >= HARMLESS_TOKENS
        self._stop_watching(request, (request.prefill, request.decode) if may_still_kill else ())
        return was_watched

    def detain(self, request: Request, failure: str) -> bool:
        """Quarantines a request that has had its last strike, and returns whether it had."""
        if len(self._histories[request].strikes) < _MAX_STRIKES:
            return False
        message = "Two workers died as they took up this request, so it is not tried again"
        error = ApiError(500, f"{message} ({failure}).", code="worker_killed")
        self.detained[request] = PendingFailure(error)
        return True

    def expired(self, now: float) -> list[tuple[Request, ApiError]]:
        """Returns the quarantined requests that must fail now."""
        due = []
        for request, pending in self.detained.items():
            if pending.due_at is None:
                pending.due_at = now + _GRACE_S
            elif now >= pending.due_at:
                due.append((request, pending.error))
        return due

    def isolate(self, request: Request, routes: Routes) -> Routes:
        """Narrows a suspect's routes, so that the next death has only one explanation.

        A request with a strike shares no worker with another suspect, because the poison request
        may be one without a strike. It also avoids the workers that have not reported since its
        strike, because they may be dead already. What holds for one attention group holds for its
        whole replica.
        """
        history = self._histories.get(request)
        if not history or not history.is_suspect:
            return routes
        others = [o for o in self._placed_suspects if history.strikes or self._histories[o].strikes]
        taken = {name for other in others for name in (other.prefill, other.decode)}
        if history.strikes:
            own = {request.key.request_id}
            taken |= {name for name, settling in self._settling.items() if settling.keys() - own}
            taken |= {n for n, at in self._last_report.items() if at <= history.struck_at_report}
        registry = self._registry
        # A group may still answer for a while after another of its replica has died.
        taken |= registry.entries.keys() - registry.alive.keys()
        taken |= {other for name in taken if name for other in registry.groups_beside(name)}
        return routes.among(lambda worker: worker.engine_id not in taken)

    def _stop_watching(self, request: Request, unsafe_workers: Iterable[str | None]) -> None:
        if request in self._placed_suspects:
            self._placed_suspects.remove(request)
            for engine_id in filter(None, unsafe_workers):
                self._settling[engine_id][request.key.request_id] = _SETTLING_REPORTS


def _may_have_killed(request: Request, engine_id: str, was_alone: bool) -> bool:
    """Among several requests only the new ones count, so a long output can outlive many deaths."""
    if engine_id == request.decode and _awaits_kv(request):
        return False
    return was_alone or len(request.output) - request.resumed_at < HARMLESS_TOKENS


def _awaits_kv(request: Request) -> bool:
    return request.state == "handing_off" and len(request.output) == request.resumed_at
