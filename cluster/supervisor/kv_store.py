"""Keeping the shared pool's master and holder running, as children of the supervisor.

Either one's death empties the pool, and a master would point at a dead holder's memory for seconds
more. So they start and end together.
"""

import asyncio
import contextlib
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.planning.ports import PoolPorts, check_pool_free
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import ProcessSupervisor
from cluster.supervisor.state import ClusterError, PoolStatus, private_opener
from engine.protocol.address import Address
from kvtransfer.store.master import MasterSettings
from kvtransfer.store.mooncake import StoreSettings
from kvtransfer.store.spawn import spawn

MASTER, HOLDER = "pool-master", "pool-holder"
_START_S = 60
_WAIT_S = 0.5
# Counted in waits, not seconds: a supervisor that was itself held up must not blame them.
_SILENT_WAITS = 16


class StoreSupervisor(ProcessSupervisor):
    status: PoolStatus

    def __init__(
        self, config: ClusterConfig, ports: PoolPorts, site: Node, changed: Callable[[], None]
    ) -> None:
        spans_hosts, size_bytes = config.ray.spans_hosts, config.kv_pool.size or 0
        self.master = Address(site.address if spans_hosts else "127.0.0.1", ports.master)
        status = PoolStatus(host=self.master.host, port=ports.master, size_bytes=size_bytes)
        super().__init__("the pool", status, changed)
        self.site, self._ports, self._minds_freezes = site, ports, config.failover
        self._admin = Address("127.0.0.1", ports.admin)
        self._master = MasterSettings(self.master, self._admin, config.kv_pool.timeout_s)
        self._holder = StoreSettings(
            *(self.master, self.master.host, ports.holder.first, ports.holder.last),
            size_bytes=size_bytes,
            is_private=not spans_hosts,
        )
        self._children: dict[str, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._tests: dict[str, Callable[[], Awaitable[bool]]] = {
            MASTER: self._master_answers,
            HOLDER: self._holder_answers,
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
        check_pool_free(self.master.host, self._ports)
        await self._spawn(MASTER, "master", self._master)
        self.status.pid = self.status.pids[MASTER]
        await self._spawn(HOLDER, "segment_server", self._holder)

    async def _spawn(self, name: str, module: str, settings: msgspec.Struct) -> None:
        path = await self.site.call("prepare", name)
        try:
            with open(path, "ab", opener=private_opener) as log:
                # On the loop's thread, which lasts: a child dies with the thread that made it.
                process, _ = self._children[name] = spawn(
                    f"kvtransfer.store.{module}", settings, log
                )
        except OSError as error:
            raise ClusterError(f"{name} could not be started: {error}") from error
        self.status.pids[name] = process.pid
        self._changed()
        deadline = time.monotonic() + _START_S
        while not await self._tests[name]():
            if process.poll() is not None:
                raise ClusterError(f"{name} died as it started: {await self._cause(name)}")
            if time.monotonic() > deadline:
                raise ClusterError(f"{name} did not answer within {_START_S} s of its start")
            await asyncio.sleep(0.02)

    async def _watch(self) -> str:
        silences = dict.fromkeys(self._tests, 0)
        while True:
            for name, (process, _) in self._children.items():
                if process.poll() is not None:
                    return f"{name} died: {await self._cause(name)}"
            pause = asyncio.sleep(_WAIT_S)
            *answers, _ = await asyncio.gather(*(test() for test in self._tests.values()), pause)
            for name, has_answered in zip(self._tests, answers, strict=True):
                silences[name] = 0 if has_answered else silences[name] + 1
                if silences[name] >= _SILENT_WAITS and self._minds_freezes:
                    return f"{name} froze: it was silent for {_SILENT_WAITS * _WAIT_S:g} s"

    async def _master_answers(self) -> bool:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):  # A timeout is an OSError.
            async with asyncio.timeout(_WAIT_S):
                reader, writer = await asyncio.open_connection(self._admin.host, self._admin.port)
                with contextlib.closing(writer):
                    writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                    return b" 200 " in await reader.readuntil(b"\r\n")
        return False

    async def _holder_answers(self) -> bool:
        """Whether it has spoken since the last test. It speaks first, and then when spoken to."""
        _, link = self._children[HOLDER]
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
