"""The known workers: which should exist, which answer, and the state of each."""

from collections.abc import Iterable

from engine.protocol.messages import Counters, Report, Role
from router.config import WorkerEntry
from router.routing.decision import Decision
from router.routing.latency_model import LatencyModel
from router.routing.request import RoutingRequest
from router.routing.worker_state import WorkerState


class WorkerRegistry:
    def __init__(self, entries: Iterable[WorkerEntry]) -> None:
        # These three are keyed by engine id. The supervisor supplies the entries. A worker that
        # answers also has its latest report in `alive` and its state in `workers`.
        self.entries = {entry.engine_id: entry for entry in entries}
        self.alive: dict[str, Report] = {}
        self.workers: dict[str, WorkerState] = {}
        # Every request can end on a worker of this role. A pooling model has only prefill workers.
        self.final_role: Role = "decode"
        self.latency = LatencyModel()
        self.version = 0  # It rises whenever a worker comes or goes.
        self.role_switches = 0  # The supervisor counts them.
        self._decisions = 0
        self._last_decode_pool_tokens: dict[int, int] = {}  # The keys are model versions.

    def expected_workers(self, role: Role, model_version: int) -> int:
        """Counts the workers that answer or may come to."""
        entries = (e for e in self.entries.values() if e.model_version == model_version)
        return sum(entry.role == role and entry.state != "failed" for entry in entries)

    def is_serving(self, engine_id: str) -> bool:
        return engine_id in self.entries and self.entries[engine_id].state == "serving"

    def groups_beside(self, engine_id: str) -> list[str]:
        """Returns the other attention groups of a worker's replica, which die when it does."""
        if not ((entry := self.entries.get(engine_id)) and entry.replica):
            return []
        return [n for n, e in self.entries.items() if e.replica == entry.replica and n != engine_id]

    def replicas(self, role: Role) -> list[tuple[str, ...]]:
        """Returns the engine ids in each of a role's replicas, in the supervisor's order."""
        groups: dict[str, tuple[str, ...]] = {}
        for name, entry in self.entries.items():
            if entry.role == role:
                groups[entry.replica or name] = (*groups.get(entry.replica or name, ()), name)
        return list(groups.values())

    def answering(self, role: Role) -> list[WorkerState]:
        """Returns a role's workers that answer, in the supervisor's order."""
        workers = filter(None, map(self.workers.get, self.entries))
        return [worker for worker in workers if worker.decodes == (role == "decode")]

    def reports(self, role: Role) -> list[Report]:
        decodes = role == "decode"
        return [self.alive[name] for name, w in self.workers.items() if w.decodes == decodes]

    def block_pool_tokens(self, role: Role, model_version: int = 0) -> int | None:
        """Returns the longest sequence that a worker of this role can hold.

        While no decode worker answers, the pool of the last one that joined stands in.
        """
        if workers := [w for w in self.answering(role) if w.model_version == model_version]:
            return max(worker.capacity.tokens for worker in workers)
        return self._last_decode_pool_tokens.get(model_version) if role == "decode" else None

    def replace(self, entries: Iterable[WorkerEntry]) -> None:
        """The caller must then call `Dispatcher.review`."""
        self.entries = {entry.engine_id: entry for entry in entries}

    def update(self, engine_id: str, report: Report) -> None:
        """Takes a report from a worker that is serving."""
        if engine_id not in self.alive:
            entry = self.entries[engine_id]
            self.workers[engine_id] = WorkerState(
                engine_id,
                report.capacity,
                entry.role == "decode",
                report.chunk_tokens,
                report.lookbacks,
                entry.generation,
                entry.model_version,
                report.encodes_images,
            )
            if entry.role == "decode":
                self._last_decode_pool_tokens[entry.model_version] = report.capacity.tokens
            self.version += 1
        if report.encodes_images:
            last = self.alive.get(engine_id)
            self.latency.images.learn(last.counters if last else Counters(), report.counters)
        self.alive[engine_id] = report
        worker = self.workers[engine_id]
        worker.headroom = report.headroom
        worker.adapter_slots = len(report.adapter_slots)
        worker.loaded_adapters = set(report.adapter_slots)
        self.latency.learn(worker, report)
        if report.cache:
            worker.update_cache(report.cache)

    def remove(self, engine_id: str) -> None:
        del self.alive[engine_id], self.workers[engine_id]
        self.version += 1

    def record(self, request: RoutingRequest, decision: Decision, now: float) -> None:
        """Applies a policy's decision to the workers, so that the next decision sees it."""
        self._decisions += 1
        for worker in decision.workers:
            worker.last_decision = self._decisions
        if decision.cost:
            tenant = request.record.tenant
            decision.workers[0].backlog.add(request.request_id, decision.cost, now, tenant)
            decision.workers[0].recent_prefill_tokens += decision.cost.tokens
            if request.record.images:
                cached_tokens = request.tokens - decision.cost.tokens
                decision.workers[0].images.add(request.record, cached_tokens)
