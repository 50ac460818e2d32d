"""The supervisor of the KV store's master and segment server, which are children of one actor.

Either one's death empties the store, and a master would point at a dead segment server's memory for
seconds more. So they start and end together.
"""

import asyncio
import contextlib
import http.client
import signal
from collections.abc import Awaitable, Callable

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.free_ports import check_store_free
from cluster.host.node_agent import NodeAgent
from cluster.host.store_processes import StoreProcesses
from cluster.planning.node.ports import StorePorts
from cluster.ray_runtime.actors import Actor
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor, allowed_silent_probes
from cluster.supervisor.state import STORE_NAME, ClusterError, StoreStatus
from engine.protocol.address import Address
from kvtransfer.store.master import MasterSettings
from kvtransfer.store.mooncake import StoreSettings

MASTER, SEGMENT_SERVER = "pool-master", "pool-holder"
_START_S = 60
_END_S = 2


class StoreSupervisor(ProcessSupervisor):
    status: StoreStatus

    def __init__(
        self, config: ClusterConfig, ports: StorePorts, node: Node, changed: Callable[[], None]
    ) -> None:
        spans_hosts, size_bytes = config.ray.spans_hosts, config.kv_pool.size or 0
        self.master = Address(node.address if spans_hosts else "127.0.0.1", ports.master)
        status = StoreStatus(host=self.master.host, port=ports.master, size_bytes=size_bytes)
        super().__init__(STORE_NAME, status, changed)
        self.node, self._ports, self._config = node, ports, config
        self._admin = Address("127.0.0.1", ports.admin)
        self._master = MasterSettings(self.master, self._admin, config.kv_pool.timeout_s)
        self._segment_server = StoreSettings(
            master=self.master,
            host=self.master.host,
            first_port=ports.segment_server.first,
            last_port=ports.segment_server.last,
            size_bytes=size_bytes,
            is_private=not spans_hosts,
        )
        self._probes: dict[str, Callable[[], Awaitable[bool]]] = {
            MASTER: self._master_answers,
            SEGMENT_SERVER: self._segment_server_answers,
        }

    def serve(self) -> None:
        self.status.state = "ready"
        super().serve()

    async def end(self) -> None:
        self.status.pids = {}
        if self._serving:
            self._serving.cancel()  # It would take what follows for a death.
        if self.actor:  # The parent reaps them. If it does not answer, they are killed with it.
            with contextlib.suppress(ClusterError, TimeoutError):
                await asyncio.wait_for(self.actor.call(StoreProcesses.end), _END_S)
        await super().end()

    @property
    def _parent(self) -> Actor:
        return self.actors[self.name]

    async def _load(self) -> None:
        await self.node.call(NodeAgent.require_ended, self.name)
        check_store_free(self.master.host, self._ports)
        # A fork is quicker, but at the first start the fork server is still importing.
        await self._register(
            Actor(self.name, "store", self.node.ray_id, wants_fork=self.starts > 1)
        )
        await self._parent.load()
        await self._spawn(MASTER, "master", self._master)
        self.status.pid = self.status.pids[MASTER]
        await self._spawn(SEGMENT_SERVER, "segment_server", self._segment_server)

    async def _spawn(self, name: str, module: str, settings: msgspec.Struct) -> None:
        path, module = await self.node.call(NodeAgent.prepare, name), f"kvtransfer.store.{module}"
        try:
            async with asyncio.timeout(_START_S):
                pid = await self._parent.call(StoreProcesses.spawn, name, module, settings, path)
                self.status.pids[name] = pid
                self._changed()
                while not await self._probes[name]():
                    if death := await self._find_death():
                        raise ClusterError("{} died as it started: {}".format(*death))
                    await asyncio.sleep(0.02)
        except TimeoutError:
            raise ClusterError(f"{name} did not answer within {_START_S} s of its start") from None

    async def _watch(self) -> str:
        timeout_s = self._config.silence_timeout_s
        silences = dict.fromkeys(self._probes, 0)
        while True:
            try:
                if death := await self._find_death():
                    return "{} died: {}".format(*death)
            except ClusterError:
                return f"the parent of {self.name}'s processes died"
            pause = asyncio.sleep(PROBE_S)
            *answers, _ = await asyncio.gather(*(probe() for probe in self._probes.values()), pause)
            for name, has_answered in zip(self._probes, answers, strict=True):
                silences[name] = 0 if has_answered else silences[name] + 1
                if silences[name] >= allowed_silent_probes(timeout_s) and self._config.failover:
                    return f"{name} froze: it was silent for {timeout_s:g} s"

    async def _master_answers(self) -> bool:
        return await asyncio.to_thread(_is_healthy, self._admin)

    async def _segment_server_answers(self) -> bool:
        with contextlib.suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(PROBE_S):
                return await self._parent.call(StoreProcesses.has_written, SEGMENT_SERVER)
        return False

    async def _find_death(self) -> tuple[str, str] | None:
        """Returns the name of a process that has ended, and why it has."""
        try:
            async with asyncio.timeout(PROBE_S):
                statuses = await self._parent.call(StoreProcesses.exit_statuses)
        except TimeoutError:  # A frozen parent shows as a silent segment server.
            return None
        if not statuses:
            return None
        name, status = next(iter(statuses.items()))
        if status == -signal.SIGKILL:
            return name, await self._cause(name)
        if status < 0:
            return name, f"it got a signal ({(signal.strsignal(-status) or str(-status)).lower()})"
        return name, f"it exited with status {status}, and its log says why"


def _is_healthy(admin: Address) -> bool:
    connection = http.client.HTTPConnection(admin.host, admin.port, timeout=PROBE_S)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False
