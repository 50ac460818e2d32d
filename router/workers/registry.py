"""The workers as the router knows them: which should be there, which answer, and their links."""

from collections.abc import Iterable

from engine.protocol.messages import Report, Role
from router.config import WorkerEntry
from router.routing.candidates import Pair, Routes
from router.routing.latency_model import LatencyModel
from router.routing.worker_state import WorkerState


class WorkerRegistry:
    def __init__(self, entries: Iterable[WorkerEntry]) -> None:
        self.entries = {entry.engine_id: entry for entry in entries}
        self.alive: dict[str, Report] = {}
        self.loads: dict[str, WorkerState] = {}  # Of the same workers.
        self.pace = LatencyModel()
        self.reports_heard = 0
        self.changes = 0  # How often a worker has come or gone.
        # The prober keeps the first two, and empties the third.
        self.untried: set[str] = set()  # Decode workers whose first handoff is under way.
        self.broken: set[Pair] = set()  # Or not yet proven.
        self.doubted: set[Pair] = set()  # A handoff has failed since the last trial.
        self._decode_tokens: int | None = None  # Of the last decode worker to come.

    @property
    def expects_decode(self) -> bool:
        return any(e.role == "decode" and e.state != "failed" for e in self.entries.values())

    @property
    def has_decode(self) -> bool:
        return any(load.decodes and name not in self.untried for name, load in self.loads.items())

    def reports(self, role: Role) -> list[Report]:
        loads = self.loads.items()
        return [self.alive[name] for name, load in loads if load.decodes == (role == "decode")]

    def pool_tokens(self, role: Role) -> int | None:
        """The longest sequence that one of a role's workers can hold, or could before they left."""
        if reports := self.reports(role):
            return max(report.capacity.tokens for report in reports)
        return self._decode_tokens if role == "decode" else None

    def replace(self, entries: Iterable[WorkerEntry]) -> None:
        """The dispatcher's `review` must follow."""
        self.entries = {entry.engine_id: entry for entry in entries}

    def leaving(self) -> list[str]:
        return [name for name in self.alive if not self._serves(name)]

    def hear(self, engine_id: str, report: Report) -> None:
        if not self._serves(engine_id):
            return
        self.reports_heard += 1
        if engine_id not in self.alive:
            decodes = self.entries[engine_id].role == "decode"
            self.loads[engine_id] = WorkerState(
                engine_id, report.capacity, decodes, report.chunk_tokens
            )
            if decodes:
                self._decode_tokens = report.capacity.tokens
            self.changes += 1
        self.alive[engine_id] = report
        load = self.loads[engine_id]
        load.heard_at = self.reports_heard
        load.unsettled = {name: left - 1 for name, left in load.unsettled.items() if left > 1}
        self.pace.learn(load, report)
        if report.cache:
            load.follow(report.cache)

    def drop(self, engine_id: str) -> None:
        del self.alive[engine_id], self.loads[engine_id]
        self.changes += 1

    def routes(
        self, tokens: int, final_tokens: int, hands_off: bool, only: frozenset[str] | None
    ) -> Routes:
        """The workers that could take a request, if they were not busy."""
        loads = [
            load
            for name, load in self.loads.items()
            if (name in only if only else name not in self.untried)
        ]
        if only and len(loads) < len(only):
            return Routes([], [])
        prefills = [load for load in loads if not load.decodes and tokens <= load.capacity.tokens]
        if prefills and tokens + 1 >= final_tokens:  # Its next token is its last.
            return Routes(prefills, [])
        decodes = [load for load in loads if load.decodes and final_tokens <= load.capacity.tokens]
        pairs = Routes.pairs(decodes, prefills if hands_off else [], set() if only else self.broken)
        return pairs or Routes(decodes, [])  # Decode then prefills.

    def _serves(self, engine_id: str) -> bool:
        return engine_id in self.entries and self.entries[engine_id].state == "serving"
