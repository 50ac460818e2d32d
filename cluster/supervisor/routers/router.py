"""The router's supervisor, which also sends it the list of workers."""

import asyncio
import contextlib
from collections.abc import Callable

from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import DeploymentPlan
from cluster.ray_runtime.actors import Actor, RouterService
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor, allowed_silent_probes
from cluster.supervisor.state import ClusterError, ProcessStatus
from router.config import ClusterView, DispatcherView, LinkTime, RouterSettings


class RouterSupervisor(ProcessSupervisor):
    def __init__(
        self,
        plan: DeploymentPlan,
        settings: RouterSettings,
        node: Node,
        status: ProcessStatus,
        changed: Callable[[], None],
    ) -> None:
        super().__init__("router", status, changed)
        self.node = node
        self._config, self.settings = plan.resources.config, settings
        self._updating = asyncio.Lock()
        self._is_left_frozen = False

    async def update(self, cluster: Callable[[], ClusterView]) -> DispatcherView | None:
        """Returns None if no router answers. Calls go one at a time, so that none overtakes."""
        async with self._updating:
            if not (self.actor and self.is_serving):
                return None
            timeout_s = self._config.silence_timeout_s
            call = asyncio.create_task(self.actor.call(RouterService.update, cluster()))
            for _ in range(allowed_silent_probes(timeout_s)):
                if (await asyncio.wait([call], timeout=PROBE_S))[0]:
                    self._is_left_frozen = False
                    with contextlib.suppress(ClusterError):  # `_watch` hears of the death too.
                        return call.result()
                    return None
            call.cancel()
            if self._config.failover:
                self.request_restart(f"the router froze: it was silent for {timeout_s:g} s")
            else:
                self._is_left_frozen = True
            return None

    def require_answers(self) -> None:
        """Ends a wait for the router that nothing else would end."""
        if self._is_left_frozen:
            raise ClusterError(
                f"the router (pid {self.status.pid}) is frozen, and `failover: false` leaves it"
                " so. Run `cluster down`, and start again"
            )

    async def time_links(self) -> list[LinkTime]:
        if not (self.actor and self.is_serving):
            raise ClusterError("the router is restarting. Try again once it is ready")
        timing = asyncio.create_task(self.actor.call(RouterService.time_links))
        try:
            while not (await asyncio.wait([timing], timeout=PROBE_S))[0]:
                self.require_answers()
            return timing.result()
        finally:
            timing.cancel()

    async def finish_requests(self) -> None:
        if self.actor and self._serving:
            with contextlib.suppress(ClusterError, TimeoutError):
                async with asyncio.timeout(self._config.router.drain_timeout_s + 5):
                    serving = self._serving
                    await self.actor.call(RouterService.stop)
                    await asyncio.wait([serving])

    async def _load(self) -> None:
        log_path = await self.node.call(NodeAgent.prepare, self.name)
        await self._register(actor := Actor(self.name, "router", self.node.ray_id, log_path))
        await actor.load(self.settings)
