"""Trial requests over every link between a prefill and a decode worker, as a state machine.

A link is used only once it has carried a real handoff. It is tried again after a failed handoff,
and while it is broken. Actions reach the router through here, less those of the trials.
"""

import itertools
from dataclasses import dataclass

from engine.protocol.messages import ResumeRecord, SamplingParams, Token
from router.dispatch.actions import Action, Failed, Send, request_id_of
from router.dispatch.dispatcher import Dispatcher
from router.routing.worker_state import WorkerState

_RECORD = ResumeRecord((0,), SamplingParams(max_tokens=2))
_RETRY_S = 2.0
_REVIEW_S = 0.2

# By Load and not by name, so that a worker that has come back is tried anew.
_Route = tuple[WorkerState, ...]


@dataclass
class _Link:
    works: bool | None = None
    due_at: float | None = 0.0
    trial: str | None = None  # The request under way.
    failure: str = ""


class LinkChecker:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._links: dict[_Route, _Link] = {}
        self._trials: dict[str, _Link] = {}
        self._tried: set[WorkerState] = set()
        self._serials = itertools.count()
        self._changes = -1
        self._review_at = 0.0

    def has_verdicts(self, engine_id: str) -> bool:
        """Whether the worker answers, and each of its links has passed or failed."""
        load = self._registry.loads.get(engine_id)
        links = [link for route, link in self._links.items() if load in route]
        return load is not None and all(link.works is not None for link in links)

    def failures(self) -> list[str]:
        return [link.failure for link in self._links.values() if link.works is False]

    def poll(self, now: float) -> list[Action]:
        """Call it until it returns nothing, and several times a second."""
        if (
            self._changes != self._registry.changes
            or self._registry.doubted
            or now >= self._review_at
        ):
            self._review(now)
        actions = self._dispatcher.poll(now)
        if not self._trials:
            return actions
        others = [action for action in actions if not self._is_taken(action, now)]
        return others or (self.poll(now) if actions else [])

    def _is_taken(self, action: Action, now: float) -> bool:
        if isinstance(action, Send):
            return False
        request_id = request_id_of(action)
        if not (link := self._trials.get(request_id)):
            return False
        if isinstance(action, Failed) or (isinstance(action, Token) and action.finish_reason):
            del self._trials[request_id]
            link.trial, link.works = None, isinstance(action, Token)
            if isinstance(action, Failed):
                link.due_at = now + _RETRY_S
                link.failure = (
                    f"a trial request on {request_id.partition(':')[2]} failed. {action.error}"
                )
            self._review_at = now
        return True

    def _review(self, now: float) -> None:
        registry = self._registry
        self._dispatcher.review()
        self._changes, self._review_at = registry.changes, now + _REVIEW_S
        decodes = [load for load in registry.loads.values() if load.decodes]
        routes: list[_Route] = [(load,) for load in decodes]
        if any(entry.role == "prefill" for entry in registry.entries.values()):
            routes = [(p, d) for p in registry.loads.values() if not p.decodes for d in decodes]
        # A trial whose worker has gone fails by itself.
        self._links = {route: self._links.get(route) or _Link() for route in routes}
        registry.broken = set()
        for route, link in self._links.items():
            names = tuple(load.engine_id for load in route)
            is_due = link.due_at is not None and link.due_at <= now
            if not link.trial and (is_due or names in registry.doubted):
                link.trial, link.due_at = f"trial-{next(self._serials)}:{' and '.join(names)}", None
                self._trials[link.trial] = link
                self._dispatcher.submit(link.trial, _RECORD, names)
            if not link.works:
                registry.broken.add((names[0], names[-1]))
        registry.doubted.clear()
        self._tried = {
            load
            for load in decodes
            if load in self._tried
            or self.has_verdicts(load.engine_id)
            or any(link.works for route, link in self._links.items() if load in route)
        }
        registry.untried = {load.engine_id for load in decodes if load not in self._tried}
