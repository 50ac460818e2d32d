"""The supervisor of the KV store's master and segment server, which are its child processes.

Either one's death empties the store, and a master would point at a dead segment server's memory for
seconds more. So they start and end together.
"""

import asyncio
import contextlib
import http.client
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.free_ports import check_store_free
from cluster.host.log_files import pipe_to
from cluster.host.node_agent import NodeAgent
from cluster.planning.ports import StorePorts
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor, allowed_silent_probes
from cluster.supervisor.state import STORE_NAME, ClusterError, StoreStatus
from engine.protocol.address import Address
from kvtransfer.store.master import MasterSettings
from kvtransfer.store.mooncake import StoreSettings
from kvtransfer.store.spawn import spawn

MASTER, SEGMENT_SERVER = "pool-master", "pool-holder"
_START_S = 60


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
        self._children: dict[str, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._probes: dict[str, Callable[[], Awaitable[bool]]] = {
            MASTER: self._master_answers,
            SEGMENT_SERVER: self._segment_server_answers,
        }

    def serve(self) -> None:
        self.status.state = "ready"
        super().serve()

    async def end(self) -> None:
        self.status.pids = {}
        for process, _ in self._children.values():
            process.kill()
        await super().end()
        for name, (process, link) in list(self._children.items()):
            await asyncio.to_thread(process.wait)
            link.close()
            del self._children[name]

    async def _load(self) -> None:
        check_store_free(self.master.host, self._ports)
        await self._spawn(MASTER, "master", self._master)
        self.status.pid = self.status.pids[MASTER]
        await self._spawn(SEGMENT_SERVER, "segment_server", self._segment_server)

    async def _spawn(self, name: str, module: str, settings: msgspec.Struct) -> None:
        path = await self.node.call(NodeAgent.prepare, name)
        try:
            with pipe_to(Path(path)) as log:
                # A child dies with the thread that made it, so the event loop's thread makes it.
                process, _ = self._children[name] = spawn(
                    f"kvtransfer.store.{module}", settings, log
                )
        except OSError as error:
            raise ClusterError(f"{name} could not be started: {error}") from error
        self.status.pids[name] = process.pid
        self._changed()
        deadline = time.monotonic() + _START_S
        while not await self._probes[name]():
            if process.poll() is not None:
                raise ClusterError(f"{name} died as it started: {await self._cause(name)}")
            if time.monotonic() > deadline:
                raise ClusterError(f"{name} did not answer within {_START_S} s of its start")
            await asyncio.sleep(0.02)

    async def _watch(self) -> str:
        timeout_s = self._config.silence_timeout_s
        silences = dict.fromkeys(self._probes, 0)
        while True:
            for name, (process, _) in self._children.items():
                if process.poll() is not None:
                    return f"{name} died: {await self._cause(name)}"
            pause = asyncio.sleep(PROBE_S)
            *answers, _ = await asyncio.gather(*(probe() for probe in self._probes.values()), pause)
            for name, has_answered in zip(self._probes, answers, strict=True):
                silences[name] = 0 if has_answered else silences[name] + 1
                if silences[name] >= allowed_silent_probes(timeout_s) and self._config.failover:
                    return f"{name} froze: it was silent for {timeout_s:g} s"

    async def _master_answers(self) -> bool:
        return await asyncio.to_thread(_is_healthy, self._admin)

    async def _segment_server_answers(self) -> bool:
        """Whether it wrote since the last probe. It writes once, and then answers each ping."""
        _, link = self._children[SEGMENT_SERVER]
        with contextlib.suppress(OSError, EOFError):
            if link.poll():
                link.recv_bytes()
                link.send_bytes(b"")
                return True
        return False

    async def _cause(self, name: str) -> str:
        status = self._children[name][0].returncode
        if status == -signal.SIGKILL:
            return await super()._cause(name)
        if status < 0:
            return f"it got a signal ({(signal.strsignal(-status) or str(-status)).lower()})"
        return f"it exited with status {status}, and its log says why"


def _is_healthy(admin: Address) -> bool:
    connection = http.client.HTTPConnection(admin.host, admin.port, timeout=PROBE_S)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    return False
