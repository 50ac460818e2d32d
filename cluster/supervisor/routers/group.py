"""The routers and the dispatcher, as the one object that the controller deals with."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node_facts import LOCAL_NODE
from cluster.planning.placement import Placement
from cluster.planning.settings import router_settings
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Nodes
from cluster.supervisor.records import RoutersRecord
from cluster.supervisor.restarts import ProcessSupervisor
from cluster.supervisor.routers.router import RouterSupervisor
from cluster.supervisor.state import ClusterError, State
from router.config import ClusterView, DispatcherView, LinkTime, ServedModel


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
        self._plan, self._secret, self._state, self._tasks = plan, secret, state, tasks
        self._became_ready = became_ready
        settings = router_settings(plan, secret)
        self._router = RouterSupervisor(plan, settings, nodes.local, state.router, changed)

    @property
    def supervisors(self) -> list[ProcessSupervisor]:
        return [self._router]

    @property
    def drainable(self) -> dict[str, ProcessSupervisor]:
        """Returns what `cluster drain` may restart, by name."""
        return {}

    @property
    def node_ids(self) -> set[str]:
        """Returns the nodes that have one of these processes, by the ids that placement uses."""
        return {LOCAL_NODE}

    @property
    def model_versions(self) -> set[int]:
        """Returns the versions that take new requests, or still have some that have not ended."""
        return {model.version for model in self._router.settings.models}

    async def load(self) -> None:
        """Starts the processes if they have never been started. Call `serve` next."""
        if not self._router.starts:
            await self._router.start()

    def serve(self) -> list[ProcessSupervisor]:
        """Has the processes that `load` has just started serve, and returns their supervisors."""
        if self._state.phase != "starting" or self._router.is_serving:
            return []
        self._router.serve()
        self._tasks.create_task(self._router.supervise(self._may_restart))
        return [self._router]

    def record(self) -> RoutersRecord:
        return RoutersRecord({self._router.name: self._router.record()})

    def adopt(self, record: RoutersRecord, detached: Detached) -> None:
        self._router.adopt(record.processes[self._router.name], detached)
        self._tasks.create_task(self._router.supervise(self._may_restart))

    def assume(self, plan: DeploymentPlan, models: Sequence[ServedModel]) -> None:
        """Says what to serve, before `load` or `adopt`. Without it, that is the first version."""
        self._plan, self._router.settings = plan, router_settings(plan, self._secret, models)

    async def reconfigure(self, plan: DeploymentPlan, models: Sequence[ServedModel]) -> None:
        """Gives every process the new settings, or raises an error and leaves them the old ones."""
        self.assume(plan, models)
        self._router.status.state = "draining"
        self._router.request_restart(None)

    async def update(self, cluster: Callable[[], ClusterView]) -> DispatcherView | None:
        """Sends the dispatcher the list of workers. Returns None if it does not answer."""
        view = await self._router.update(cluster)
        if view and view.is_open and self._router.status.state != "ready":
            self._router.status.state = "ready"
            self._tasks.create_task(self._announce())
        return view

    async def pin(self, placement: Placement) -> None:
        """Keeps the routers on other hosts off the cores of the workers there."""

    def require_service(self) -> None:
        """Raises ClusterError once the cluster has lost its means to take requests for good."""
        if self._router.status.state == "failed" and self._state.phase == "ready":
            raise ClusterError(self._router.status.detail)

    def require_answers(self) -> None:
        self._router.require_answers()

    async def time_links(self) -> list[LinkTime]:
        return await self._router.time_links()

    async def finish_requests(self) -> None:
        await self._router.finish_requests()

    async def _announce(self) -> None:
        await self._became_ready()

    def _may_restart(self) -> bool:
        return self._plan.resources.config.failover and self._state.phase == "ready"
