"""The routers and the dispatcher, as the one object that the controller deals with."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.placement import Placement
from cluster.planning.routers import DISPATCHER, router_names
from cluster.planning.settings import router_settings
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node, Nodes
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.routers.dispatcher import DispatcherSupervisor
from cluster.supervisor.routers.placer import RouterPlacer
from cluster.supervisor.routers.router import RouterContext, RouterSupervisor
from cluster.supervisor.routers.server import ServerSupervisor, Wanted
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.takeover.records import RoutersRecord
from engine.errors import ConfigError
from engine.protocol.address import Address
from router.config import ClusterView, DispatcherView, LinkTime, RouterEntry, ServedModel

log = logging.getLogger(__name__)

_POLL_S = 0.05
_AWAITED_STARTS = 3  # A change waits for a process through this many starts.


class RouterGroup:
    def __init__(
        self,
        plan: DeploymentPlan,
        secret: str,
        nodes: Nodes,
        state: State,
        tasks: asyncio.TaskGroup,
        changed: Callable[[], None],
        became_ready: Callable[[], Awaitable[None]],
    ) -> None:
        self._secret, self._nodes, self._state, self._tasks = secret, nodes, state, tasks
        self._publish, self._became_ready = changed, became_ready
        self.assume(plan, ())
        self._placer = RouterPlacer(nodes)
        self._dispatcher = DispatcherSupervisor(
            nodes.local, lambda: self._wanted, self._changed, tasks
        )
        self._context = RouterContext(
            state.namespace,
            lambda: self._wanted,
            lambda: self._dispatcher.address,
            self._place,
            self._changed,
            self._on_ready,
        )
        self._routers: dict[str, RouterSupervisor] = {}
        self._announced: Address | None = None  # The routers know of this dispatcher.
        self._supervising: dict[ProcessSupervisor, asyncio.Task[None]] = {}
        self._following: dict[RouterSupervisor, asyncio.Task[None]] = {}
        self._reconfiguring = asyncio.Lock()

    @property
    def supervisors(self) -> list[ServerSupervisor]:
        return [self._dispatcher, *self._routers.values()]

    @property
    def drainable(self) -> dict[str, ProcessSupervisor]:
        """Returns what `cluster drain` may restart, by name."""
        return {each.name: each for each in self.supervisors if each in self._supervising}

    @property
    def node_ids(self) -> set[str]:
        """Returns the nodes that have one of these processes, by the ids that placement uses."""
        return {each.node.offer.node_id for each in self.supervisors}

    @property
    def model_versions(self) -> set[int]:
        """Returns the versions that take new requests, or still have some that have not ended."""
        versions = {model.version for model in self._wanted.settings.models}
        return versions.union(*(router.model_versions for router in self._routers.values()))

    def assume(self, plan: DeploymentPlan, models: Sequence[ServedModel]) -> None:
        """Says what to serve, before `load` or `adopt`. Without it, that is the first version."""
        self._wanted = Wanted.of(plan.resources.config, router_settings(plan, self._secret, models))

    async def load(self) -> None:
        """Starts the processes if they have never been started. Call `serve` next."""
        if not self._dispatcher.starts:
            await all_or_none(each.start() for each in (self._dispatcher, *self._add_missing()))

    def serve(self) -> list[ProcessSupervisor]:
        """Has the processes that `load` has just started serve, and returns their supervisors."""
        if self._dispatcher in self._supervising:
            return []
        for each in self.supervisors:
            each.serve()
            self._supervise(each)
        return list(self.supervisors)

    def record(self) -> RoutersRecord:
        return RoutersRecord({each.name: each.record() for each in self.supervisors})

    def adopt(self, record: RoutersRecord, detached: Detached) -> None:
        """Takes over what the last supervisor ran, and brings it to the assumed settings."""
        for name, process in record.processes.items():
            if name != DISPATCHER:
                node = self._nodes.find(process.details["node"])
                self._routers[name] = RouterSupervisor(name, node, self._context)
                if process.actors:
                    self._placer.adopt(name, node, self._wanted.config.router)
        for each in self.supervisors:
            each.adopt(record.processes[each.name], detached)
            self._supervise(each)
        for router in self._add_missing():
            self._supervise(router)
            router.request_restart(None)
        self._tasks.create_task(self._finish_adoption())

    async def require_room(self, plan: DeploymentPlan) -> None:
        """Raises ConfigError if the hosts cannot hold the further routers of this plan."""
        if (config := plan.resources.config.router).replicas > len(self._routers):
            await self._placer.require_room(config)

    async def reconfigure(self, plan: DeploymentPlan, models: Sequence[ServedModel]) -> None:
        """Gives every process the new settings, or raises an error and leaves them the old ones.

        It returns once the added routers are ready, and the removed ones have ended their requests.
        """
        async with self._reconfiguring:
            await self.require_room(plan)
            before = self._wanted
            self.assume(plan, models)
            try:
                await self._configure()
                await self._until_a_kept_router_is_current()
                await all_or_none(map(self._start, self._add_missing()))
            except (ClusterError, ConfigError):
                self._wanted = before
                await self._restore()
                raise
            await self._remove_surplus()

    async def update(self, cluster: Callable[[], ClusterView]) -> DispatcherView | None:
        """Sends the dispatcher the list of workers. Returns None if it does not answer."""
        view = await self._dispatcher.update(lambda: self._complete(cluster()))
        status = self._dispatcher.status
        if view and view.is_open and status.state in ("starting", "restarting"):
            status.state = "ready"
            self._on_ready()
        if self._state.phase == "ready":
            self._dispatcher.prepare_spare()
        return view

    async def pin(self, placement: Placement) -> None:
        """Keeps the routers on other hosts off the cores of the decode workers there."""
        for router in list(self._routers.values()):
            node = router.node
            if (layout := placement.layouts.get(node.ray_id)) and node.answers:
                with contextlib.suppress(ClusterError):
                    await node.call(NodeAgent.pin, router.name, layout.cores.shared, timeout_s=3)

    def require_service(self) -> None:
        """Raises ClusterError once the cluster has lost its means to take requests for good."""
        for needed in ([self._dispatcher], list(self._routers.values())):
            if self._state.phase == "ready" and all(s.status.state == "failed" for s in needed):
                raise ClusterError(needed[0].status.detail)

    def require_other_router(self, name: str) -> None:
        """Refuses to drain the last ready router, whose port would close until it is back."""
        if [r.name for r in self._routers.values() if r.status.state == "ready"] == [name]:
            raise ConfigError(
                f"--worker: {name} is the only router that is ready, so nothing would serve while"
                " it drains. Raise router.replicas with `cluster apply` first"
            )

    def require_answers(self) -> None:
        self._dispatcher.require_answers()

    async def time_links(self) -> list[LinkTime]:
        return await self._dispatcher.time_links()

    async def finish_requests(self) -> None:
        await asyncio.gather(*(router.finish_requests() for router in self._routers.values()))

    def _complete(self, cluster: ClusterView) -> ClusterView:
        statuses = (router.status for router in self._routers.values())
        return replace(
            cluster,
            routers=tuple(RouterEntry(s.name, s.state == "ready", s.restarts) for s in statuses),
            dispatcher_restarts=self._dispatcher.status.restarts,
            supervisor_restarts=self._state.supervision.restarts,
        )

    def _changed(self) -> None:
        self._state.dispatcher = self._dispatcher.status
        self._state.routers = [router.status for router in self._routers.values()]
        if self._announced != self._dispatcher.address:
            self._announced = self._dispatcher.address
            for router in self._routers.values():
                router.update_soon()
        self._publish()

    def _on_ready(self) -> None:
        async def announce() -> None:
            await self._became_ready()

        self._changed()
        self._tasks.create_task(announce())

    async def _place(self, router: RouterSupervisor) -> tuple[Node, dict[str, float]]:
        return await self._placer.place(router.name, self._wanted.config.router)

    def _add_missing(self) -> list[RouterSupervisor]:
        """Returns the wanted routers that the cluster lacks, unstarted."""
        names = [n for n in router_names(self._wanted.config.router) if n not in self._routers]
        added = [RouterSupervisor(name, self._nodes.local, self._context) for name in names]
        self._routers |= {router.name: router for router in added}
        self._changed()
        return added

    def _supervise(self, each: ServerSupervisor) -> None:
        def may_restart() -> bool:
            # A cluster that is stopping still needs a dispatcher for its last requests.
            phases = ("ready", "draining") if each is self._dispatcher else ("ready",)
            return self._wanted.config.failover and self._state.phase in phases

        self._supervising[each] = self._tasks.create_task(each.supervise(may_restart))
        if isinstance(each, RouterSupervisor):
            self._following[each] = self._tasks.create_task(each.follow())

    async def _start(self, router: RouterSupervisor) -> None:
        await router.start()
        router.serve()
        self._supervise(router)
        await self._until(lambda: router.status.state == "ready", router)

    async def _until_a_kept_router_is_current(self) -> None:
        """A router that is away proves nothing of the new settings, and cannot keep the port."""
        wanted = router_names(self._wanted.config.router)
        kept = [router for name, router in self._routers.items() if name in wanted]
        await self._until(
            lambda: any(each.is_current and each.status.state == "ready" for each in kept), kept[0]
        )

    async def _until(self, condition: Callable[[], bool], router: RouterSupervisor) -> None:
        """Waits for something that this router's start brings about."""
        most_starts = router.starts + _AWAITED_STARTS
        while not condition():
            if router.status.state == "failed" or router.starts > most_starts:
                raise ClusterError(router.status.detail)
            self.require_answers()
            router.require_answers()
            await asyncio.sleep(_POLL_S)

    async def _configure(self) -> None:
        """The dispatcher comes first, so that it knows every tenant that a router may name."""
        await self._dispatcher.configure()
        # No call is cancelled, because a late one could undo the settings that follow it.
        calls = (router.configure() for router in self._routers.values())
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if outcome:
                raise outcome

    async def _restore(self) -> None:
        """Brings back the wanted settings and the wanted number of routers."""
        for each in self.supervisors:
            try:
                await each.configure()
            except (ClusterError, ConfigError) as error:
                # A restart would not help, since it would read the same files.
                log.error("%s could not be given its settings again: %s", each.name, error)
        await self._remove_surplus()

    async def _finish_adoption(self) -> None:
        async with self._reconfiguring:
            await self._restore()

    async def _remove_surplus(self) -> None:
        wanted = router_names(self._wanted.config.router)
        surplus = [router for name, router in self._routers.items() if name not in wanted]
        await asyncio.gather(*map(self._remove, surplus))
        self._placer.release(router.name for router in surplus)

    async def _remove(self, router: RouterSupervisor) -> None:
        if supervising := self._supervising.pop(router, None):
            supervising.cancel()
            await asyncio.wait([supervising])
        await router.retire()
        await router.end()
        if following := self._following.pop(router, None):
            following.cancel()
        del self._routers[router.name]
        self._changed()
