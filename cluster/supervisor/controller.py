"""The controller that moves a cluster's running processes toward the wanted replicas.

`cluster up` and `cluster scale` are both one call of `ReplicaController.reconcile`. A change of
role adds and removes workers in the same way, but the new ones take over the old ones' processes.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.gpu_memory import require_length
from cluster.planning.placement import Placement, release
from cluster.planning.replicas import ReplicaPlan
from cluster.planning.settings import StartupInfo, served_model
from cluster.planning.slots import ROLES, engine_ids
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node, Nodes
from cluster.supervisor.autoscale import Scaler
from cluster.supervisor.cores import pin_cluster
from cluster.supervisor.kv_store import MASTER, SEGMENT_SERVER, StoreSupervisor
from cluster.supervisor.placer import Placer
from cluster.supervisor.records import ControllerRecord
from cluster.supervisor.replica import ReplicaSupervisor, SupervisorContext
from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor, all_or_none
from cluster.supervisor.role_switches import RoleSwitches
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.spares import SpareProcesses
from cluster.supervisor.state import ClusterError, State
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import ClusterView, DispatcherView, WorkerEntry
from router.frontend.tokenizer_source import tokenizer_source
from router.tenants import commands_key

log = logging.getLogger(__name__)

_QUICK_POLL_S = 0.05  # This period applies while some process is about to become ready.
# A worker whose links are still unchecked after this long counts as ready. The checks have found
# no capacity, so the cluster is busy, and not broken.
_LINK_CHECK_S = 20
_AWAITED_STARTS = 3  # A command waits for a process through this many starts.


class ReplicaController:
    def __init__(
        self,
        plan: DeploymentPlan,
        weight_digests: dict[str, dict[str, str]],
        nodes: Nodes,
        state: State,
        publish: Callable[[str | None], None],
        tasks: asyncio.TaskGroup,
        secret: str | None = None,
    ) -> None:
        """`publish` writes `state` out, with a new line of progress if it is given one."""
        self._plan, self._config = plan, plan.resources.config
        self._nodes, self._state, self._publish, self._tasks = nodes, state, publish, tasks
        self.placement, self._placing = Placement.of(plan), asyncio.Lock()
        self._place = Placer(plan, nodes, state.backend).place
        self._workers: dict[str, ReplicaSupervisor] = {}
        self._reached: dict[Role, int] = {}  # The last change that was completed has left these.
        self._switches, self._reconciling = RoleSwitches(self._config), asyncio.Lock()
        self._supervising: dict[ProcessSupervisor, asyncio.Task[None]] = {}
        self._has_changed = asyncio.Event()
        self._link_failures: list[str] = []
        self._store: StoreSupervisor | None = None
        if ports := plan.resources.store_ports:
            self._store = StoreSupervisor(self._config, ports, nodes.local, self._changed)
            state.kv_pool = self._store.status
        secret = secret or secrets.token_hex(32)
        state.api_key = commands_key(self._config.router, secret)
        self.routers = RouterGroup(plan, secret, nodes, state, tasks, self._changed, self._on_ready)
        tokenizer = tokenizer_source(served_model(plan))
        startup = StartupInfo(secret, tokenizer, self._store.master if self._store else None)
        self._context = SupervisorContext(
            plan,
            startup,
            weight_digests,
            self._changed,
            self._update_router,
            self._relocate,
            SpareProcesses(tasks),
        )
        self._scaler = Scaler(plan, nodes, state, publish)
        tasks.create_task(self._scaler.run(self))
        tasks.create_task(self._follow_router())

    @property
    def is_changing(self) -> bool:
        return self._reconciling.locked()

    async def require_room(self, replicas: Mapping[Role, int]) -> None:
        await self._place(self.placement, _named(replicas), await self._nodes.refresh())

    def replicas(self) -> dict[Role, int]:
        return {role: len(self._of(role)) for role in ROLES}

    async def reconcile(self, replicas: Mapping[Role, int]) -> None:
        """Returns once the cluster has these workers, and each link has carried a real handoff.

        A role that is left out gets the workers that were last asked for. New workers start before
        any leave, so that one role can grow while the other shrinks. If one of them fails, the
        cluster keeps the workers that it had.
        """
        async with self._reconciling:
            replicas = {**self._switches.planned, **replicas}
            self._scaler.require_within_limits(replicas)
            self._require_ready_decode_worker(replicas["decode"])
            added = await self._add(wanted := _named(replicas))
            try:
                await self._start(added)
            except (ClusterError, ConfigError):
                if not self._is_starting:  # A failed first start ends the whole cluster anyway.
                    await self._remove(added)
                raise
            await self._remove([w for name, w in self._workers.items() if name not in wanted])
            self._switches.plan(replicas)
            self._complete_change()

    def record(self) -> ControllerRecord:
        supervisors = filter(None, (*self._workers.values(), self._store))
        return ControllerRecord(
            self._context.startup.secret,
            self._context.weight_digests,
            self._reached,
            dict(self._switches.planned),
            self._switches.count,
            self.placement,
            {each.name: each.record() for each in supervisors},
            self.routers.record(),
        )

    def adopt(self, record: ControllerRecord, detached: Detached) -> None:
        """Takes over what the last supervisor ran. Call `undo_unfinished_change` next."""
        unstarted = [name for name in record.placement.replicas if name not in record.processes]
        self.placement = release(self._plan, record.placement, unstarted)
        self._reached, self._switches.count = record.replicas, record.role_switches
        self._switches.plan(record.planned)
        for name in filter(self.placement.replicas.__contains__, record.processes):
            self._workers[name] = ReplicaSupervisor(*self._placed(name), self._context)
        for each in filter(None, (*self._workers.values(), self._store)):
            each.adopt(record.processes[each.name], detached)
            self._supervise(each, has_started=False)
        self.routers.adopt(record.routers, detached)
        self._changed()

    async def undo_unfinished_change(self) -> None:
        async with self._reconciling:
            wanted = _named(self._reached)
            await self._remove([w for name, w in self._workers.items() if name not in wanted])
            if wanted.keys() - self._workers.keys():
                await self._restore(self._reached, "")

    async def start_again(self, record: ControllerRecord) -> None:
        """Starts as many workers as the cluster had on a Ray that is lost."""
        surplus = self.placement.replicas.keys() - _named(record.replicas).keys()
        self.placement = release(self._plan, self.placement, surplus)
        await self.reconcile(record.replicas)
        self._switches.plan(record.planned)

    async def drain(self, name: str) -> None:
        async with self._reconciling:
            supervisors: dict[str, ProcessSupervisor] = dict(self._workers)
            for worker in self._workers.values():  # A group can only restart with its replica.
                supervisors |= {group.engine_id: worker for group in worker.status.groups}
            supervisors |= self.routers.drainable
            if self._store:
                supervisors |= dict.fromkeys((MASTER, SEGMENT_SERVER), self._store)
            if not (supervisor := supervisors.get(name)):
                cluster, known = self._state.name, ", ".join(supervisors)
                raise ConfigError(f"--worker: {cluster} has no {name!r}. Use one of: {known}")
            if supervisor.status.state in ("ready", "failed"):  # Otherwise it is starting already.
                supervisor.status.state = "draining"
                supervisor.request_restart(None)
            await self._until_ready([supervisor])

    async def _add(self, wanted: Mapping[str, Role]) -> list[ReplicaSupervisor]:
        """Places the wanted workers that the cluster lacks, and returns them unstarted."""
        async with self._placing:
            self.placement = await self._place(self.placement, wanted, await self._nodes.refresh())
        added = [
            ReplicaSupervisor(*self._placed(name), self._context)
            for name in wanted
            if name not in self._workers
        ]
        self._workers |= {worker.name: worker for worker in added}
        self._changed()
        return added

    async def _switch_roles(self, names: Sequence[str]) -> None:
        """Gives these workers the other role, if they still are the last ready ones of theirs."""
        if self._reconciling.locked() or self._state.phase != "ready":
            return  # The router will name them again, if it still wants that.
        async with self._reconciling:
            if not self._switches.is_current(names, {role: self._of(role) for role in ROLES}):
                return
            before, old = self.replicas(), [self._workers[name] for name in names]
            async with self._placing:
                self.placement, pairs = await self._switches.place(
                    self._plan, self.placement, old, self._place
                )
            successors = {w: ReplicaSupervisor(*self._placed(to), self._context) for w, to in pairs}
            new = list(successors.values())
            self._workers |= {worker.name: worker for worker in new}
            await self._end(list(successors), successors)
            try:
                await all_or_none(worker.start() for worker in new)
            except (ClusterError, ConfigError) as error:
                await self._undo_switch(new, before, f"its change of role failed: {error}")
                return
            self._switches.count += len(new)
            for worker in new:
                self._supervise(worker)
            self._complete_change()

    def _complete_change(self) -> None:
        self._reached = self.replicas()
        self._publish(None)

    async def _undo_switch(
        self, new: list[ReplicaSupervisor], before: Mapping[Role, int], cause: str
    ) -> None:
        """Restarts the workers in their old role, in new processes."""
        log.error("%s goes back to its old role, because %s", new[0].name, cause)
        self._switches.refuse(role := new[0].role, before[role])
        await self._remove(new)
        await self._restore(before, cause)

    async def _restore(self, replicas: Mapping[Role, int], cause: str) -> None:
        """Has the workers that the cluster lacks restarted, and does not wait for them."""
        try:
            restored = await self._add(_named(replicas))
        except ConfigError as error:
            log.error("the cluster goes on with fewer workers: %s", error)
            return
        for worker in restored:
            worker.status.detail = cause
            self._supervise(worker, has_started=False)
            worker.request_restart(None)

    @property
    def _is_starting(self) -> bool:
        return self._state.phase == "starting"

    def _of(self, role: Role) -> list[ReplicaSupervisor]:
        return [worker for worker in self._workers.values() if worker.status.role == role]

    def _require_ready_decode_worker(self, count: int) -> None:
        decodes = self._of("decode")
        kept = decodes[:count]
        if kept != decodes and all(worker.status.state != "ready" for worker in kept):
            raise ClusterError(
                f"that would leave no decode worker that is ready: {kept[0].name} is"
                f" {kept[0].status.state}. Wait for it, or revive it with `cluster drain`"
            )

    def _placed(self, name: str) -> tuple[ReplicaPlan, dict[str, Node]]:
        plan = self.placement.replicas[name]
        return plan, {node_id: self._nodes.find(node_id) for node_id in plan.parts}

    async def _relocate(self, worker: ReplicaSupervisor) -> None:
        """Moves a replica to the nodes that answer. If they lack room, it stays where it is."""
        async with self._placing:
            others = [node for node in await self._nodes.refresh() if node.answers]
            wanted = self.placement.roles
            without_it = release(self._plan, self.placement, [worker.name])
            with contextlib.suppress(ConfigError):
                self.placement = await self._place(without_it, wanted, others)
                worker.move(*self._placed(worker.name))
                hosts = ", ".join(node.address for node in worker.nodes.values())
                log.info("%s moves to %s", worker.name, hosts)

    async def _start(self, workers: list[ReplicaSupervisor]) -> None:
        """Starts new workers, and the KV store and the routers if they have never been started."""
        stores = [self._store] if self._store and not self._store.starts else []
        for store in stores:  # It comes first, so that every worker starts connected.
            await store.start()
            self._supervise(store)
        await all_or_none([self._load(workers), self.routers.load()])
        for worker in workers:
            self._supervise(worker)
        routers = self.routers.serve()
        self._show_progress("Trying a request")
        await self._until_ready([*workers, *routers, *stores])

    async def _load(self, workers: list[ReplicaSupervisor]) -> None:
        loaded = []

        async def load(worker: ReplicaSupervisor) -> None:
            await worker.start()
            loaded.append(worker)
            self._show_progress(f"Loading the model ({len(loaded)} of {len(workers)} workers done)")

        # Ray must see the largest shares first: see cluster/planning/gpu_assignment.py.
        await all_or_none(map(load, sorted(workers, key=lambda w: -w.plan.first.gpu_share)))
        # Of a replica's attention groups, the one with the smallest cache decides.
        reports = [
            (worker.plan.first, min(worker.reports_at_start, key=lambda r: r.capacity.tokens))
            for worker in workers
        ]
        measured = {plan.engine_id: r.capacity.tokens for plan, r in reports if plan.kv_budget}
        require_length(measured, {plan.engine_id: plan.spec for plan, _ in reports})
        self._state.warnings += [
            f"backend: {plan.spec.backend} cannot capture graphs, so {plan.engine_id} runs every"
            " step eagerly"
            for plan, report in reports
            if plan.spec.capture_sizes and not report.graphs
        ]

    def _supervise(self, supervisor: ProcessSupervisor, has_started: bool = True) -> None:
        def may_restart() -> bool:
            return self._config.failover and not self._is_starting

        if has_started:
            supervisor.serve()
        self._supervising[supervisor] = self._tasks.create_task(supervisor.supervise(may_restart))

    async def _until_ready(self, supervisors: Sequence[ProcessSupervisor]) -> None:
        most_starts = {each: each.starts + _AWAITED_STARTS for each in supervisors}
        while True:
            waiting = [each for each in supervisors if each.status.state != "ready"]
            for each in waiting:
                if each.status.state == "failed" or each.starts > most_starts[each]:
                    raise ClusterError(each.status.detail)
            if self._is_starting and self._link_failures:
                raise ClusterError(self._link_failures[0].rstrip("."))
            if not waiting:
                return
            self.routers.require_answers()
            await asyncio.sleep(_QUICK_POLL_S)

    async def _remove(self, workers: list[ReplicaSupervisor]) -> None:
        """Ends these workers, if there are any, and then divides the cores among the rest."""
        await self._end(workers, {})
        async with self._placing:
            self.placement = release(self._plan, self.placement, [w.name for w in workers])
        await self._update_router()
        await self._pin()

    async def _end(
        self,
        workers: list[ReplicaSupervisor],
        successors: Mapping[ReplicaSupervisor, ReplicaSupervisor],
    ) -> None:
        tasks = [self._supervising.pop(worker) for worker in workers if worker in self._supervising]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for worker in workers:
            worker.status.state = "draining"  # They drain together, or requests would move twice.
        for worker in workers:
            await worker.retire()
            if successor := successors.get(worker):
                log.info("%s becomes %s", worker.name, successor.name)
                await successor.take_over(worker)
            await worker.end()
            del self._workers[worker.name]
            self._changed()

    def _changed(self) -> None:
        self._has_changed.set()
        self._state.workers = [worker.status for role in ROLES for worker in self._of(role)]
        self._publish(None)

    def _show_progress(self, progress: str) -> None:
        if self._is_starting:
            self._publish(progress)

    async def _update_router(self) -> None:
        """Sends the dispatcher the list of workers, and acts on what it has seen of them."""
        sent: dict[str, list[WorkerEntry]] = {}

        def cluster() -> ClusterView:
            sent.update({name: worker.entries for name, worker in self._workers.items()})
            entries = [entry for of_replica in sent.values() for entry in of_replica]
            switches = self._switches.limits(self.placement), self._switches.count
            return ClusterView(entries, *switches, self._scaler.limits, self._scaler.progress)

        if not (view := await self.routers.update(cluster)):
            return
        if view.switching:
            self._tasks.create_task(self._switch_roles(view.switching))
        self._link_failures, self._scaler.decision = view.failures, view.scaling
        has_become_ready = False
        for name, worker in self._workers.items():
            is_current = worker.entries == sent.get(name) and sent[name][0].state == "serving"
            if is_current and self._has_become_ready(worker, view):
                worker.status.state, has_become_ready = "ready", True
        if has_become_ready:
            await self._on_ready()

    async def _on_ready(self) -> None:
        if not self._is_starting:  # While the cluster starts, loading should have every core.
            await self._pin()
        self._changed()

    def _has_become_ready(self, worker: ReplicaSupervisor, view: DispatcherView) -> bool:
        """Restarts a replica if any group is silent, since the others still answer as they wait."""
        groups = {group.engine_id for group in worker.status.groups}
        silent = sorted(groups.intersection(view.silent))
        if silent and (self._config.failover or not worker.answers_since):
            silence = f"it was silent for {self._config.silence_timeout_s:g} s"
            worker.request_restart(f"{silent[0]} froze or was cut off: {silence}")
            return False
        if worker.status.state == "ready" or not groups.issubset(view.alive):
            return False
        now = asyncio.get_running_loop().time()
        worker.answers_since = worker.answers_since or now
        return groups.issubset(view.checked) or now - worker.answers_since > _LINK_CHECK_S

    async def _follow_router(self) -> None:
        while True:
            self._has_changed.clear()
            await self._update_router()
            self.routers.require_service()
            supervisors = (*self.routers.supervisors, *self._workers.values())
            is_pending = any(s.is_serving and s.status.state != "ready" for s in supervisors)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUICK_POLL_S if is_pending else PROBE_S):
                    await self._has_changed.wait()

    async def _pin(self) -> None:
        """Divides the cores anew, and then starts the spare processes that are missing."""
        workers = list(self._workers.values())
        await pin_cluster(self.placement, workers, self._state)
        await self.routers.pin(self.placement)
        if self._config.failover and all(worker.status.state == "ready" for worker in workers):
            for node in {worker.node for worker in workers if worker.can_use_spare}:
                self._context.spares.replenish(node)
        self._publish(None)


def _named(replicas: Mapping[Role, int]) -> dict[str, Role]:
    return {name: role for role in ROLES for name in engine_ids(role, replicas[role])}
