"""Tells the dispatcher of the workers, and acts on what it has seen of them.

A worker is ready only once the dispatcher has heard from it and checked its links, and it is
restarted once the dispatcher finds it silent.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.workers.group import Workers
from cluster.supervisor.workers.replica import ReplicaSupervisor
from router.config import ClusterView, DispatcherView, WorkerEntry

QUICK_POLL_S = 0.05  # This period applies while some process is about to become ready.
AWAITED_STARTS = 3  # A command waits for a process through this many starts.
# A worker whose links are still unchecked after this long counts as ready. The checks have found
# no capacity, so the cluster is busy, and not broken.
_LINK_CHECK_S = 20
# A rollout removes other workers on the strength of that, so it waits longer, and for requests.
_LINK_PROOF_S = 60


class DispatcherFeed:
    def __init__(
        self,
        workers: Workers,
        routers: RouterGroup,
        state: State,
        describe: Callable[[list[WorkerEntry]], ClusterView],
        on_view: Callable[[DispatcherView], None],
        on_ready: Callable[[], Awaitable[None]],
    ) -> None:
        self._workers, self._routers, self._state = workers, routers, state
        self._describe, self._on_view, self._on_ready = describe, on_view, on_ready
        self.has_news = asyncio.Event()  # Setting it sends the next update at once.
        self._view = DispatcherView(False, [], [], [], [])
        self._seen: dict[str, list[WorkerEntry]] = {}  # The last view answered these entries.

    async def run(self) -> None:
        while True:
            self.has_news.clear()
            await self.update()
            self._routers.require_service()
            supervisors = (*self._routers.supervisors, *self._workers)
            is_pending = any(s.is_serving and s.status.state != "ready" for s in supervisors)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(QUICK_POLL_S if is_pending else PROBE_S):
                    await self.has_news.wait()

    async def update(self) -> None:
        sent: dict[str, list[WorkerEntry]] = {}

        def cluster() -> ClusterView:
            sent.update({worker.name: worker.entries for worker in self._workers})
            return self._describe([entry for of_replica in sent.values() for entry in of_replica])

        if not (view := await self._routers.update(cluster)):
            return
        self._view, self._seen = view, sent
        self._on_view(view)
        ready = [w for w in self._workers if self._is_seen(w) and self._has_become_ready(w)]
        for worker in ready:
            worker.status.state = "ready"
        if ready:
            await self._on_ready()

    async def until_ready(self, supervisors: Sequence[ProcessSupervisor]) -> None:
        most_starts = {each: each.starts + AWAITED_STARTS for each in supervisors}
        while True:
            waiting = [each for each in supervisors if each.status.state != "ready"]
            for each in waiting:
                if each.status.state == "failed" or each.starts > most_starts[each]:
                    raise ClusterError(each.status.detail)
            if self._state.phase == "starting" and self._view.failures:
                raise ClusterError(self._view.failures[0].rstrip("."))
            if not waiting:
                return
            self._routers.require_answers()
            await asyncio.sleep(QUICK_POLL_S)

    def is_busy(self, worker: ReplicaSupervisor) -> bool:
        return not _groups(worker).isdisjoint(self._view.busy)

    def link_failure(self, worker: ReplicaSupervisor) -> str:
        """Says why one of the worker's links is broken. Each failure names both of its ends."""
        groups = _groups(worker)
        return next((text for text in self._view.failures if groups & set(text.split())), "")

    def has_proved(self, worker: ReplicaSupervisor) -> bool:
        """Returns whether the worker serves, and its links have carried a real handoff."""
        if worker.status.state != "ready" or not self._is_seen(worker) or self.link_failure(worker):
            return False
        if _groups(worker).issubset(self._view.checked):
            return True
        return self.is_busy(worker) and self._answered_s(worker) > _LINK_PROOF_S

    def _is_seen(self, worker: ReplicaSupervisor) -> bool:
        """Returns whether the last view tells of the worker's present processes."""
        entries = worker.entries
        return entries == self._seen.get(worker.name) and entries[0].state == "serving"

    def _has_become_ready(self, worker: ReplicaSupervisor) -> bool:
        """Restarts a replica if any group is silent, since the others still answer as they wait."""
        view, groups, config = self._view, _groups(worker), worker.generation.plan.resources.config
        silent = sorted(groups.intersection(view.silent))
        if silent and (config.failover or not worker.answers_since):
            silence = f"it was silent for {config.silence_timeout_s:g} s"
            worker.request_restart(f"{silent[0]} froze or was cut off: {silence}")
            return False
        if worker.status.state == "ready" or not groups.issubset(view.alive):
            return False
        return self._answered_s(worker) > _LINK_CHECK_S or groups.issubset(view.checked)

    @staticmethod
    def _answered_s(worker: ReplicaSupervisor) -> float:
        now = asyncio.get_running_loop().time()
        worker.answers_since = worker.answers_since or now
        return now - worker.answers_since


def _groups(worker: ReplicaSupervisor) -> set[str]:
    return {group.engine_id for group in worker.status.groups}
