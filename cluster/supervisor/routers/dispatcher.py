"""The dispatcher's supervisor, which also sends it the list of workers."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from cluster.host.node_agent import NodeAgent
from cluster.planning.node.ports import configured_ports, dispatcher_host
from cluster.planning.routers import DISPATCHER
from cluster.ray_runtime.actors import Actor, DispatcherService
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.routers.server import ServerSupervisor, Wanted
from cluster.supervisor.state import ClusterError
from cluster.supervisor.workers.spares import SpareProcesses
from engine.models.tokenizer import TokenizerSpec
from engine.protocol.address import Address
from router.config import ClusterView, DispatcherView, LinkTime, RouterSettings


class DispatcherSupervisor(ServerSupervisor):
    def __init__(
        self,
        node: Node,
        wanted: Callable[[], Wanted],
        changed: Callable[[], None],
        tasks: asyncio.TaskGroup,
    ) -> None:
        super().__init__(DISPATCHER, node, wanted, changed)
        # Every stream pauses while there is no dispatcher, so its next process is kept ready.
        self._spares = SpareProcesses(tasks, DISPATCHER)
        self._updating = asyncio.Lock()

    @property
    def address(self) -> Address | None:
        return Address(self.status.host, self.status.port) if self.is_serving else None

    def prepare_spare(self) -> None:
        if self._wanted().config.failover and self.status.state == "ready":
            self._spares.replenish(self.node)

    async def update(self, cluster: Callable[[], ClusterView]) -> DispatcherView | None:
        """Returns None if it does not answer. Calls go one at a time, so that none overtakes."""
        async with self._updating:
            return await self._probe(lambda actor: actor.call(DispatcherService.update, cluster()))

    async def time_links(self) -> list[LinkTime]:
        if not (self.actor and self.is_serving):
            raise ClusterError("the dispatcher is restarting. Try again once it is ready")
        return await self._while_answering(self.actor.call(DispatcherService.time_links))

    @property
    def _title(self) -> str:
        return "the dispatcher"

    def _own_settings(self, settings: RouterSettings) -> RouterSettings:
        """A tokenizer takes megabytes, and the dispatcher has no use for it."""
        models = (replace(model, tokenizer=TokenizerSpec()) for model in settings.models)
        return replace(settings, models=tuple(models))

    async def _load_with(self, settings: RouterSettings) -> None:
        log_path = await self.node.call(NodeAgent.prepare, self.name)
        if spares := await self._spares.take(self.node):
            actor = self.actors[self.name] = spares[0]
            await actor.become(self.name, DISPATCHER, log_path)
        else:
            actor = Actor(self.name, DISPATCHER, self.node.ray_id, log_path)
        await self._register(actor)
        config = self._wanted().config
        host = dispatcher_host(config, self.node.address)
        if not (port := config.router.dispatcher_port):
            port = await self.node.call(NodeAgent.dispatcher_port, host, configured_ports(config))
        await actor.load(settings, Address(host, port))
        self.status.host, self.status.port = host, port
