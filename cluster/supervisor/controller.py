"""A cluster's workers and router: starting them, keeping them, and changing their number."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

from msgspec.structs import replace

from cluster.host.node_agent import ModelOrder
from cluster.planning.cpu_affinity import CpuAffinity, pin
from cluster.planning.gpu_memory import require_length
from cluster.planning.placement import ROLES, Placement
from cluster.planning.ports import pool_ports
from cluster.ray_runtime.nodes import Nodes, Unreachable
from cluster.supervisor.kv_store import HOLDER, MASTER, StoreSupervisor
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.router import RouterSupervisor
from cluster.supervisor.state import ClusterError, ProcessStatus, State
from cluster.supervisor.worker import SupervisorContext, WorkerSupervisor
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import RouterSettings, RouterView, WorkerEntry
from router.structured.source import tokenizer_source

log = logging.getLogger(__name__)

_UPDATE_S, _QUICK_UPDATE_S = 0.5, 0.05
# A worker whose trials have found no room by then counts as ready: the cluster is busy, not broken.
_TRIAL_S = 20
_PATIENCE_STARTS = 3  # A command waits for a worker through this many.


class ReplicaController:
    def __init__(
        self,
        placement: Placement,
        sites: Nodes,
        model: ModelOrder,
        router: RouterSettings,
        state: State,
        publish: Callable[[str | None], None],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._placement, self._sites, self._state = placement, sites, state
        self._publish, self._tasks = publish, tasks
        self._config, secret = placement.config, secrets.token_hex(32)
        self._has_changed = asyncio.Event()
        self._pool: StoreSupervisor | None = None
        if ports := pool_ports(self._config):
            self._pool = StoreSupervisor(self._config, ports, sites.local, self._changed)
            state.kv_pool = self._pool.status
        self._around = SupervisorContext(
            self._config,
            model,
            secret,
            tokenizer_source(router),
            self._changed,
            self._tell_router,
            self._move,
            asyncio.Lock(),
            self._pool.master if self._pool else None,
        )
        settings = replace(router, workers=(), secret=secret)
        self.router = RouterSupervisor(settings, sites.local, state.router, self._changed)
        self._workers: dict[str, WorkerSupervisor] = {}
        self._keeping: dict[ProcessSupervisor, asyncio.Task[None]] = {}
        self._planning = asyncio.Lock()
        self._view: RouterView | None = None

    async def start(self) -> None:
        """Returns once a real handoff has passed over every link. Any trouble fails the start."""
        counts = {role: getattr(self._config, role).replicas for role in ROLES}
        added = await self._place(counts)
        pools = [self._pool] if self._pool else []
        for pool in pools:  # First, so that every worker starts connected.
            await pool.start()
            self._keep(pool)
        await all_or_none([self._load(added), self.router.start()])
        self._tasks.create_task(self._follow_router())
        for supervisor in (*added, self.router):
            self._keep(supervisor)
        self._publish("Trying a request")
        await self._until_ready([*added, self.router, *pools])
        if self._view and self._view.failures:
            raise ClusterError(self._view.failures[0].rstrip("."))
        await self._pin()  # Only now: loading should have every core.

    async def scale(self, counts: dict[Role, int]) -> None:
        """New workers come first, so that a role can grow while the other shrinks."""
        decodes = self._of("decode")
        kept = decodes[: counts["decode"]]
        if kept != decodes and all(worker.status.state != "ready" for worker in kept):
            raise ClusterError(
                f"that would leave no decode worker that is ready: {kept[0].name} is"
                f" {kept[0].status.state}. Wait for it, or revive it with `cluster drain`"
            )
        added = await self._place(counts)
        try:
            await self._load(added)
            for worker in added:
                self._keep(worker)
            await self._until_ready(added)
        except (ClusterError, ConfigError):
            await self._remove(added)
            raise
        await self._remove([w for role in ROLES for w in self._of(role)[counts[role] :]])

    async def drain(self, name: str) -> None:
        supervisors: dict[str, ProcessSupervisor] = dict(self._workers)
        if self._pool:
            supervisors |= dict.fromkeys((MASTER, HOLDER), self._pool)
        if not (supervisor := supervisors.get(name)):
            known = ", ".join(supervisors)
            raise ConfigError(f"--worker: {self._state.name} has no {name!r}. Use one of: {known}")
        if supervisor.status.state in ("ready", "failed"):  # Otherwise it is starting already.
            supervisor.status.state = "draining"
            supervisor.report(None)
        await self._until_ready([supervisor])

    def counts(self) -> dict[Role, int]:
        return {role: len(self._of(role)) for role in ROLES}

    def _of(self, role: Role) -> list[WorkerSupervisor]:
        return [worker for worker in self._workers.values() if worker.status.role == role]

    async def _place(self, counts: dict[Role, int]) -> list[WorkerSupervisor]:
        names = {r: [f"{r}-{i}" for i in range(len(self._of(r)), counts[r])] for r in ROLES}
        async with self._planning:
            assignments = await self._placement.assign(names, counts, await self._sites.refresh())
        added = [WorkerSupervisor(assignments[n], self._around) for r in ROLES for n in names[r]]
        self._workers |= {worker.name: worker for worker in added}
        self._changed()
        return added

    async def _load(self, workers: list[WorkerSupervisor]) -> None:
        loaded = []

        async def load(worker: WorkerSupervisor) -> None:
            await worker.start()
            loaded.append(worker)
            if self._state.phase == "starting":
                self._publish(f"Loading the model ({len(loaded)} of {len(workers)} workers done)")

        await all_or_none(
            map(load, sorted(workers, key=lambda worker: -worker.assignment.gpu_share))
        )
        reports = [(w.assignment.settings, w.report_at_start) for w in workers]
        require_length([(settings, r.capacity.tokens) for settings, r in reports if r])
        self._state.warnings += [
            f"backend: {settings.engine.backend} cannot capture graphs, so {settings.engine_id}"
            " runs every step eagerly"
            for settings, report in reports
            if settings.engine.capture_sizes and report and not report.graphs
        ]

    def _keep(self, supervisor: ProcessSupervisor) -> None:
        def may_restart() -> bool:
            stopping = supervisor is self.router and self._state.phase == "draining"
            return self._config.failover and self._state.phase != "starting" and not stopping

        supervisor.serve()
        self._keeping[supervisor] = self._tasks.create_task(supervisor.keep(may_restart))

    async def _until_ready(
        self, supervisors: list[ProcessSupervisor] | list[WorkerSupervisor]
    ) -> None:
        most_starts = {
            supervisor: supervisor.starts + _PATIENCE_STARTS for supervisor in supervisors
        }
        while waiting := [
            supervisor for supervisor in supervisors if supervisor.status.state != "ready"
        ]:
            for supervisor in waiting:
                if (
                    supervisor.status.state == "failed"
                    or supervisor.starts > most_starts[supervisor]
                ):
                    raise ClusterError(supervisor.status.detail)
            if self._state.phase == "starting" and self._view and self._view.failures:
                return
            await asyncio.sleep(_QUICK_UPDATE_S)

    async def _remove(self, workers: list[WorkerSupervisor]) -> None:
        keepings = [self._keeping.pop(worker) for worker in workers if worker in self._keeping]
        for keeping in keepings:
            keeping.cancel()
        await asyncio.gather(*keepings, return_exceptions=True)
        for worker in workers:
            worker.status.state = "draining"  # All at once, or requests would move twice.
        for worker in workers:
            await worker.retire()
            await worker.end()
            del self._workers[worker.name]
            self._changed()
        async with self._planning:
            for worker in workers:
                self._placement.release(worker.site, worker.name)
            for site in {worker.site for worker in workers}:
                with contextlib.suppress(ClusterError, ConfigError):
                    await self._placement.replan(site)
        await self._tell_router()
        await self._pin()

    async def _move(self, worker: WorkerSupervisor) -> None:
        """To another host that has room. With none, it stays, and waits for its own."""
        async with self._planning:
            others = [s for s in await self._sites.refresh() if s.answers and s is not worker.site]
            wanted = {role: [worker.name] * (role == worker.status.role) for role in ROLES}
            with contextlib.suppress(ConfigError):
                assignments = await self._placement.assign(wanted, self.counts(), others)
                self._placement.release(worker.site, worker.name)
                worker.move(assignments[worker.name])
                log.info("%s moves to %s", worker.name, worker.site.address)
        if not worker.site.is_alive:
            raise Unreachable(f"its host {worker.site.address} is gone, and no other has room")

    def _changed(self) -> None:
        self._has_changed.set()
        workers = [worker.status for role in ROLES for worker in self._of(role)]
        self._state.workers = workers
        self._publish(None)

    async def _tell_router(self) -> None:
        told: list[WorkerEntry] = []

        def entries() -> list[WorkerEntry]:
            told.extend(worker.entry for worker in self._workers.values())
            return told

        if not (view := await self.router.update(entries, self._config.failover)):
            return
        self._view, now = view, time.monotonic()
        became_ready: list[ProcessStatus] = []
        for entry in told:
            worker = self._workers.get(entry.engine_id)
            if not worker or worker.entry != entry or entry.state != "serving":
                continue
            if worker.name in view.silent and (self._config.failover or not worker.answers_since):
                worker.report(f"{worker.name} froze or was cut off: it was silent for 8 s")
            elif worker.name in view.alive and worker.status.state != "ready":
                worker.answers_since = worker.answers_since or now
                if worker.name in view.checked or now - worker.answers_since > _TRIAL_S:
                    became_ready.append(worker.status)
        if self.router.status.state != "ready" and view.is_open:
            became_ready.append(self.router.status)
        for status in became_ready:
            status.state = "ready"
        if became_ready:
            if self._state.phase != "starting":
                await self._pin()
            self._changed()

    async def _follow_router(self) -> None:
        while True:
            self._has_changed.clear()
            await self._tell_router()
            if self.router.status.state == "failed" and self._state.phase == "ready":
                raise ClusterError(self.router.status.detail)
            supervisors = (self.router, *self._workers.values())
            is_trying = any(k.is_serving and k.status.state != "ready" for k in supervisors)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUICK_UPDATE_S if is_trying else _UPDATE_S):
                    await self._has_changed.wait()

    async def _pin(self) -> None:
        if resources := self._placement.resources(self._sites.local):
            local = (w for w in self._workers.values() if w.site is self._sites.local)
            workers = {pid for w in local for pid in w.status.rank_pids}
            for process in (self._state.supervisor, *self._state.processes):
                if process.pid not in workers and process.find():
                    pin(process.pid, resources.cores.shared)
        for worker in list(self._workers.values()):
            if worker.is_serving and worker.site.answers:
                await self._pin_worker(worker, self._placement.seat(worker.site, worker.name))
        self._publish(None)

    async def _pin_worker(self, worker: WorkerSupervisor, seat: CpuAffinity) -> None:
        gives_way = worker.status.role == "prefill" and not worker.assignment.gpu_share
        worker.status.cpus = seat.cpus
        with contextlib.suppress(ClusterError):
            for name, threads in list(worker.compute_threads.items()):
                await worker.site.call("pin", name, seat, threads * gives_way)
