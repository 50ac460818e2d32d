"""The controller that moves a cluster's running processes toward the wanted plan.

It makes one change at a time. `cluster up`, `cluster scale`, the autoscaler and most of
`cluster apply` end in `move_to`. A change of role and a rollout (rollout/) are made of the same
moves (workers/group.py).
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence

from msgspec.structs import replace

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.model.pooling import final_role, require_roles
from cluster.planning.model.vision import encodes_images
from cluster.planning.node.slots import ROLES, without_generation
from cluster.planning.placement import Placement
from cluster.planning.rollout.preview import Preview
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Nodes
from cluster.supervisor.kv_store import MASTER, SEGMENT_SERVER, StoreSupervisor
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.rollout.plan_changer import PlanChanger
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.takeover.adoption import adopt_workers
from cluster.supervisor.takeover.records import ControllerRecord
from cluster.supervisor.workers.autoscale import Scaler
from cluster.supervisor.workers.dispatcher_feed import DispatcherFeed
from cluster.supervisor.workers.generation import Generation
from cluster.supervisor.workers.group import Workers
from cluster.supervisor.workers.replica import ReplicaSupervisor, SupervisorContext
from cluster.supervisor.workers.role_switches import RoleSwitches
from cluster.supervisor.workers.spares import SpareProcesses
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import Changes, ClusterView, DispatcherView, WorkerEntry
from router.tenants import commands_key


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
        self._nodes, self._state, self._publish, self._tasks = nodes, state, publish, tasks
        self._secret, self._changing = secret or secrets.token_hex(32), asyncio.Lock()
        self._store: StoreSupervisor | None = None
        if ports := plan.resources.store_ports:
            self._store = StoreSupervisor(plan.resources.config, ports, nodes.local, self.changed)
            state.kv_pool = self._store.status
        context = SupervisorContext(
            self._secret,
            self._store.master if self._store else None,
            self.changed,
            lambda: self._feed.update(),
            self.pin,
            lambda worker: self._workers.relocate(worker),
            SpareProcesses(tasks),
        )
        first = Generation(plan, weight_digests, state.backend, Placement.of(plan))
        self._workers: Workers = Workers(first, context, nodes, state, tasks)
        self.routers = RouterGroup(
            plan, self._secret, nodes, state, tasks, self.changed, self._on_ready
        )
        self._feed: DispatcherFeed = DispatcherFeed(
            self._workers, self.routers, state, self._describe, self._on_view, self._on_ready
        )
        self._switches = RoleSwitches(self._workers)
        self._scaler = Scaler(plan, nodes, state, publish)
        self._changer = PlanChanger(self, self._workers, self._feed, nodes, state)
        self._show_plan()
        tasks.create_task(self._scaler.run(self))
        tasks.create_task(self._feed.run())

    @property
    def plan(self) -> DeploymentPlan:
        """Returns the plan that is in force."""
        return self._workers.current.plan

    @property
    def placement(self) -> Placement:
        return self._workers.current.placement

    @property
    def planned(self) -> Mapping[Role, int]:
        """Returns the replicas that were last asked for, before any worker changed its role."""
        return self._switches.planned

    @property
    def changes(self) -> Changes:
        return self._changer.changes

    @property
    def is_changing(self) -> bool:
        return self._changing.locked() or self.changes.is_under_way

    def replicas(self) -> dict[Role, int]:
        return self._workers.counts()

    async def require_room(self, replicas: Mapping[Role, int]) -> None:
        current, nodes = self._workers.current, await self._nodes.refresh()
        await self._workers.placer(current).place(current.placement, current.named(replicas), nodes)

    async def reconcile(self, replicas: Mapping[Role, int]) -> None:
        """Scales the cluster. A role that is left out gets the workers that were last asked for."""
        async with self._changing:
            replicas = {**self.planned, **replicas}
            require_roles(self.plan.resources.config, replicas)
            self._scaler.require_within_limits(replicas)
            await self.move_to(replicas)

    async def preview(self, plan: DeploymentPlan, surge: bool = True) -> Preview:
        """Says what `apply` would do, and changes nothing."""
        async with self._changing:
            return await self._changer.preview(plan, surge)

    async def apply(
        self,
        plan: DeploymentPlan,
        weight_digests: dict[str, dict[str, str]],
        report: Callable[[str], None],
        surge: bool = True,
    ) -> None:
        """Returns once the cluster runs this plan, or raises an error once it is as it was."""
        async with self._changing:
            await self._changer.apply(plan, weight_digests, report, surge)

    async def drain(self, name: str) -> None:
        async with self._changing:
            supervisors: dict[str, ProcessSupervisor] = dict(self._workers.by_name)
            for worker in self._workers:  # A group can only restart with its replica.
                supervisors |= {group.engine_id: worker for group in worker.status.groups}
            supervisors |= self.routers.drainable
            if self._store:
                supervisors |= dict.fromkeys((MASTER, SEGMENT_SERVER), self._store)
            short = {without_generation(full): each for full, each in supervisors.items()}
            if not (supervisor := supervisors.get(name) or short.get(name)):
                cluster, known = self._state.name, ", ".join(supervisors)
                raise ConfigError(f"--worker: {cluster} has no {name!r}. Use one of: {known}")
            self.routers.require_other_router(name)
            if supervisor.status.state in ("ready", "failed"):  # Otherwise it is starting already.
                supervisor.status.state = "draining"
                supervisor.request_restart(None)
            await self._feed.until_ready([supervisor])

    def record(self) -> ControllerRecord:
        workers = self._workers
        return ControllerRecord(
            self._secret,
            workers.current,
            workers.other,
            workers.reached,
            dict(self.planned),
            self._switches.count,
            {each.name: each.record() for each in filter(None, (*workers, self._store))},
            self.routers.record(),
            self._changer.record(),
        )

    def adopt(self, record: ControllerRecord, detached: Detached) -> None:
        """Takes over what the last supervisor ran. Call `undo_unfinished_change` next."""
        self._switches.count = record.role_switches
        self._switches.plan(record.planned)
        adopt_workers(self._workers, self._store, record, detached)
        self._changer.adopt(record.apply)
        self.routers.adopt(record.routers, detached)
        self.take_plan(None)

    async def undo_unfinished_change(self) -> None:
        """A change that `cluster apply` has committed is finished instead."""
        async with self._changing:
            await self._changer.resume()
            workers = self._workers
            await workers.remove(workers.beyond(workers.reached))
            if workers.counts() != workers.reached:
                await workers.restore(workers.reached, "")

    async def start_again(self, record: ControllerRecord) -> None:
        """Starts as many workers as the cluster had on a Ray that is lost."""
        nowhere, backend = Placement({}, {}), self._state.backend
        self._workers.current = replace(record.current, placement=nowhere, backend=backend)
        self._changer.start_again(record.apply)
        await self.reconcile(record.replicas)
        self._switches.plan(record.planned)

    async def move_to(
        self, replicas: Mapping[Role, int], commit: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Returns once the cluster has these workers, and each link has carried a real handoff.

        New workers start before any leave, so that one role can grow while the other shrinks.
        `commit` is called in between. If it or a new worker fails, the cluster keeps the workers
        that it had.
        """
        workers = self._workers
        self._require_ready_worker(replicas)
        added = await workers.add(workers.current.named(replicas))
        try:
            await self._start(added)
            if commit:
                await commit()
        except (ClusterError, ConfigError):
            if not self._is_starting:  # A failed first start ends the whole cluster anyway.
                await workers.remove(added)
            raise
        await workers.remove(workers.beyond(replicas))
        self._switches.plan(replicas)
        workers.reached = workers.counts()
        self._publish(None)

    def take_plan(self, replicas: Mapping[Role, int] | None) -> None:
        """Follows a plan that has just come into force, with these replicas if they are new."""
        if replicas:
            self._switches.plan(replicas)
            self._workers.reached = dict(replicas)
        self._show_plan()
        self._scaler.take_plan(self.plan)
        self.changed()

    def changed(self) -> None:
        self._feed.has_news.set()
        self._state.workers = [w.status for role in ROLES for w in self._workers.of(role)]
        self._publish(None)

    async def pin(self) -> None:
        await self._workers.pin()
        await self.routers.pin(self.placement)
        self._publish(None)

    @property
    def _is_starting(self) -> bool:
        return self._state.phase == "starting"

    def _show_plan(self) -> None:
        state, resources = self._state, self.plan.resources
        router = resources.config.router
        state.model, state.url = resources.config.served_model_name[0], resources.url
        state.backend, state.transport = self._workers.current.backend, resources.transport
        state.ssl_certfile, state.drain_timeout_s = router.ssl_certfile, router.drain_timeout_s
        pooling = self.plan.checkpoint.model.pooling
        state.task = pooling.task if pooling else "generate"
        state.api_key = commands_key(router, self._secret)

    def _show_progress(self, progress: str) -> None:
        if self._is_starting:
            self._publish(progress)

    def _require_ready_worker(self, replicas: Mapping[Role, int]) -> None:
        config, model = self.plan.resources.config, self.plan.checkpoint.model
        for role in ROLES:
            is_needed = role == final_role(config) or encodes_images(config, model, role)
            workers = self._workers.of(role)
            kept = workers[: replicas[role]]
            is_cut = is_needed and 0 < len(kept) < len(workers)
            if is_cut and all(worker.status.state != "ready" for worker in kept):
                raise ClusterError(
                    f"that would leave no {role} worker that is ready: {kept[0].name} is"
                    f" {kept[0].status.state}. Wait for it, or revive it with `cluster drain`"
                )

    async def _start(self, added: list[ReplicaSupervisor]) -> None:
        """Starts new workers, and the KV store and the routers if they have never been started."""
        stores = [self._store] if self._store and not self._store.starts else []
        for store in stores:  # It comes first, so that every worker starts connected.
            await store.start()
            self._workers.supervise(store)
        await all_or_none([self._workers.load(added, self._show_progress), self.routers.load()])
        for worker in added:
            self._workers.supervise(worker)
        routers = self.routers.serve()
        self._show_progress("Trying a request")
        await self._feed.until_ready([*added, *routers, *stores])

    def _describe(self, entries: list[WorkerEntry]) -> ClusterView:
        switches, scaler, rollout = self._switches, self._scaler, self._changer.rollout
        view = ClusterView(
            entries,
            role_switches=switches.count,
            scaling_progress=scaler.progress,
            changes=self.changes,
        )
        if not rollout:
            return replace(view, role_limits=switches.limits(), scaling_limits=scaler.limits)
        # Without limits, the dispatcher neither scales nor switches roles.
        closed = tuple(entry.engine_id for entry in entries if entry.replica in rollout.closed)
        return replace(view, closed=closed)

    def _on_view(self, view: DispatcherView) -> None:
        self._scaler.decision = view.scaling
        if view.switching:
            self._tasks.create_task(self._switch_roles(view.switching))

    async def _switch_roles(self, names: Sequence[str]) -> None:
        if self.is_changing or self._state.phase != "ready":
            return  # The dispatcher will name them again, if it still wants that.
        async with self._changing:
            await self._switches.switch(names)
            self._publish(None)

    async def _on_ready(self) -> None:
        if not self._is_starting:  # While the cluster starts, loading should have every core.
            await self.pin()
        self.changed()
