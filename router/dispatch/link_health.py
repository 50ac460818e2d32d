"""Which links between prefill and decode workers can be used, as a state machine.

A link is used only once a canary request has made a real handoff over it. It gets another canary
after any failed handoff, and every two seconds while it is down. In a cluster without prefill
workers, each decode worker gets a canary of its own. So does each worker of a pooling model.
Workers of different generations have no link.
"""

import itertools
from dataclasses import dataclass

from engine.protocol.messages import PoolingParams, ResumeRecord, SamplingParams, Token
from router.dispatch.actions import Event, Failed, request_id_of
from router.routing.candidates import Link
from router.routing.registry import WorkerRegistry
from router.routing.worker_state import WorkerState

CANARY = ResumeRecord((0,), SamplingParams(max_tokens=2))
_POOLING_CANARY = ResumeRecord((0,), SamplingParams(1, pooling=PoolingParams((1,), (1,))))
_RETRY_S = 2.0
_REVIEW_S = 0.2


@dataclass
class _Check:
    engine_ids: tuple[str, ...]
    has_passed: bool | None = None  # It is None until the first canary has ended.
    due_at: float | None = 0.0
    is_running: bool = False
    failure: str = ""


class LinkHealth:
    def __init__(self, registry: WorkerRegistry) -> None:
        # These have failed their check, have not yet passed it, or join two generations.
        self.down_links: set[Link] = set()
        self.unchecked_workers: set[str] = set()  # These await their first canary.
        self._registry = registry
        # A worker that comes back has a new state object, so its links are checked anew.
        self._checks: dict[tuple[WorkerState, ...], _Check] = {}
        self._checked_workers: set[WorkerState] = set()
        self._suspect_links: set[Link] = set()
        self._canaries: dict[str, _Check] = {}  # The keys are request ids.
        self._serials = itertools.count()
        self._registry_version = -1
        self._review_at = 0.0

    @property
    def canary(self) -> ResumeRecord:
        return CANARY if self._registry.final_role == "decode" else _POOLING_CANARY

    @property
    def can_serve(self) -> bool:
        """Whether some worker that can end a request takes them."""
        workers = self._registry.answering(self._registry.final_role)
        return any(worker.engine_id not in self.unchecked_workers for worker in workers)

    def is_checked(self, engine_id: str) -> bool:
        """Whether the worker answers, and each of its links has passed or failed."""
        worker = self._registry.workers.get(engine_id)
        return worker is not None and None not in self._results(worker)

    def failures(self) -> list[str]:
        return [check.failure for check in self._checks.values() if check.has_passed is False]

    def handoff_failed(self, prefill: str, decode: str) -> None:
        self._suspect_links.add((prefill, decode))

    def observe(self, event: Event, now: float) -> None:
        """Takes an event that no client is reading, which may be the end of a canary."""
        is_end = isinstance(event, Failed) or (isinstance(event, Token) and event.finish_reason)
        if not is_end or not (check := self._canaries.pop(request_id_of(event), None)):
            return
        check.is_running, check.has_passed = False, isinstance(event, Token)
        if isinstance(event, Failed):
            check.due_at = now + _RETRY_S
            names = " and ".join(check.engine_ids)
            check.failure = f"a canary request on {names} failed. {event.error}"
        self._review_at = now

    def needs_review(self, now: float) -> bool:
        """It is true several times a second, which also paces the dispatcher's deadlines."""
        return (
            now >= self._review_at
            or self._registry_version != self._registry.version
            or bool(self._suspect_links)
        )

    def review(self, now: float) -> dict[str, tuple[str, ...]]:
        """Updates the links, and returns the workers of each canary to start, by request id."""
        self._registry_version, self._review_at = self._registry.version, now + _REVIEW_S
        self._follow_registry()
        canaries = {}
        for check in self._checks.values():
            is_due = check.due_at is not None and check.due_at <= now
            if not check.is_running and (is_due or check.engine_ids in self._suspect_links):
                check.is_running, check.due_at = True, None
                request_id = f"canary-{next(self._serials)}"
                self._canaries[request_id] = check
                canaries[request_id] = check.engine_ids
        self._suspect_links.clear()
        return canaries

    def _follow_registry(self) -> None:
        workers = self._registry.workers.values()
        decodes = [worker for worker in workers if worker.decodes]
        entries = self._registry.entries.values()
        with_prefill = {entry.generation for entry in entries if entry.role == "prefill"}
        pairs = [(p, decode) for p in workers if not p.decodes for decode in decodes]
        finals = decodes if self._registry.final_role == "decode" else list(workers)
        routes: list[tuple[WorkerState, ...]] = [
            *((w,) for w in finals if not w.decodes or w.generation not in with_prefill),
            *((p, decode) for p, decode in pairs if p.generation == decode.generation),
        ]
        # The dispatcher fails a canary whose worker has gone, so its check can just be dropped.
        self._checks = {
            route: self._checks.get(route) or _Check(tuple(w.engine_id for w in route))
            for route in routes
        }
        self.down_links = {
            (check.engine_ids[0], check.engine_ids[-1])
            for check in self._checks.values()
            if not check.has_passed
        } | {(p.engine_id, d.engine_id) for p, d in pairs if p.generation != d.generation}
        # A decode worker stays in use while the links of a new prefill worker are checked.
        self._checked_workers = {
            worker
            for worker in finals
            if worker in self._checked_workers
            or self.is_checked(worker.engine_id)
            or True in self._results(worker)
        }
        self.unchecked_workers = {w.engine_id for w in finals if w not in self._checked_workers}

    def _results(self, worker: WorkerState) -> list[bool | None]:
        return [check.has_passed for route, check in self._checks.items() if worker in route]
