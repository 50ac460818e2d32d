"""Keeping the router running, and in step with the list of workers."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from cluster.ray_runtime.actors import Actor
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import ProcessSupervisor
from cluster.supervisor.state import ClusterError, ProcessStatus
from router.config import RouterSettings, RouterView, WorkerEntry

_WAIT_S = 0.5
# Counted in waits, not seconds: a supervisor that was itself held up must not blame the router.
_SILENT_WAITS = 16


class RouterSupervisor(ProcessSupervisor):
    def __init__(
        self,
        settings: RouterSettings,
        site: Node,
        status: ProcessStatus,
        changed: Callable[[], None],
    ) -> None:
        super().__init__("router", status, changed)
        self.site = site
        self._settings = settings
        self._updating = asyncio.Lock()

    async def update(
        self, entries: Callable[[], list[WorkerEntry]], may_restart: bool
    ) -> RouterView | None:
        """None if there is no router to answer. One call at a time, so that none overtakes."""
        async with self._updating:
            if not (self.actor and self.is_serving):
                return None
            call = asyncio.create_task(self.actor.call("update", entries()))
            for _ in range(_SILENT_WAITS):
                if (await asyncio.wait([call], timeout=_WAIT_S))[0]:
                    with contextlib.suppress(ClusterError):  # Its keeper hears of that too.
                        view: RouterView = call.result()
                        return view
                    return None
            call.cancel()
            if may_restart:
                self.report(f"the router froze: it was silent for {_SILENT_WAITS * _WAIT_S:g} s")
            return None

    async def finish_requests(self) -> None:
        if self.actor and self._serving:
            with contextlib.suppress(ClusterError, TimeoutError):
                async with asyncio.timeout(self._settings.drain_timeout_s + 5):
                    serving = self._serving
                    await self.actor.call("stop")
                    await asyncio.wait([serving])

    async def _load(self) -> None:
        log_path = await self.site.call("prepare", self.name)
        await self._adopt(actor := Actor(self.name, "router", self.site.node_id, log_path))
        restarts = self.status.restarts + (self.starts > 1)
        await actor.load(replace(self._settings, restarts=restarts))
