"""One router's supervisor, which also tells it where the dispatcher is."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from cluster.host.node_agent import NodeAgent
from cluster.planning.routers import ROUTER
from cluster.ray_runtime.actors import Actor, RouterService
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import PROBE_S
from cluster.supervisor.routers.server import ServerSupervisor, Wanted
from cluster.supervisor.state import ClusterError
from cluster.supervisor.takeover.records import ProcessRecord
from engine.protocol.address import Address
from router.config import RouterSettings

_QUICK_POLL_S = 0.05  # This period applies while the router is about to become ready.
_STOP_MARGIN_S = 5


@dataclass(frozen=True)
class RouterContext:
    """What all of a cluster's routers have in common."""

    cluster_id: str
    wanted: Callable[[], Wanted]
    dispatcher: Callable[[], Address | None]
    # It chooses the node for each start, and returns it with the Ray resources to take there.
    place: Callable[["RouterSupervisor"], Awaitable[tuple[Node, dict[str, float]]]]
    changed: Callable[[], None]
    became_ready: Callable[[], None]


class RouterSupervisor(ServerSupervisor):
    def __init__(self, name: str, node: Node, context: RouterContext) -> None:
        super().__init__(name, node, context.wanted, context.changed)
        self._context = context
        self._versions: set[int] = set()
        self._settings_sent = 0
        self._is_due = asyncio.Event()

    @property
    def model_versions(self) -> set[int]:
        """Returns the model versions of which the router may have requests."""
        return self._versions if self.is_serving else set()

    def update_soon(self) -> None:
        self._is_due.set()

    async def follow(self) -> None:
        """Runs for as long as the router belongs to the cluster, so that no other waits for it."""
        while True:
            self._is_due.clear()
            await self._update()
            is_pending = self.is_serving and self.status.state in ("starting", "restarting")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUICK_POLL_S if is_pending else PROBE_S):
                    await self._is_due.wait()

    def serve(self) -> None:
        super().serve()
        self.update_soon()

    async def finish_requests(self) -> None:
        with contextlib.suppress(TimeoutError):
            timeout_s = self._wanted().config.router.drain_timeout_s + _STOP_MARGIN_S
            await asyncio.wait_for(self._stop_serving(RouterService.stop), timeout_s)

    def record(self) -> ProcessRecord:
        record = super().record()
        own = {"node": self.node.ray_id, "versions": sorted(self._versions)}
        return replace(record, details=record.details | own)

    def adopt(self, record: ProcessRecord, detached: Detached) -> None:
        self._versions = set(record.details["versions"])
        super().adopt(record, detached)

    async def _update(self) -> None:
        # An answer that overlaps a change of settings may not list the new model yet.
        settings_sent = self._settings_sent if self._digest else None
        dispatcher = self._context.dispatcher()
        answer = await self._probe(lambda actor: actor.call(RouterService.update, dispatcher))
        if answer is None:
            return
        if settings_sent == self._settings_sent:
            self._versions = set(answer.model_versions)
        if answer.is_open and self.status.state in ("starting", "restarting"):
            self.status.state = "ready"
            self._context.became_ready()

    def _own_settings(self, settings: RouterSettings) -> RouterSettings:
        self._settings_sent += 1
        self._versions = self.model_versions | {model.version for model in settings.models}
        return settings

    async def _load_with(self, settings: RouterSettings) -> None:
        self.node, resources = await self._context.place(self)
        address = settings.address
        self.status.host = self.node.address if settings.config.resources else address.host
        self.status.port = address.port
        log_path = await self.node.call(NodeAgent.prepare, self.name)
        actor = Actor(self.name, ROUTER, self.node.ray_id, log_path, resources=resources)
        await self._register(actor)
        await actor.claim_port(address, self._context.cluster_id)
        await actor.load(settings)

    async def _leave(self) -> None:
        await self._stop_serving(RouterService.leave)

    async def _stop_serving(self, how: Callable[[RouterService], None]) -> None:
        if self.actor and (serving := self._serving):
            with contextlib.suppress(ClusterError):
                await self._while_answering(self.actor.call(how))
                await self._while_answering(asyncio.wait([serving]))
