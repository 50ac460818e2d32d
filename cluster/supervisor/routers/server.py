"""What the supervisors of a router and of the dispatcher share: probes, and new settings."""

import asyncio
import contextlib
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.ray_runtime.actors import Actor, ConfigurableService, ProcessDied
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import PROBE_S, ProcessSupervisor, allowed_silent_probes
from cluster.supervisor.state import ClusterError, ServerStatus
from cluster.supervisor.takeover.records import ProcessRecord
from router.config import RouterSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Wanted:
    """What the routers and the dispatcher are to run with."""

    config: ClusterConfig
    settings: RouterSettings
    digest: str  # It tells a new supervisor whether a process has these settings.

    @classmethod
    def of(cls, config: ClusterConfig, settings: RouterSettings) -> "Wanted":
        encoded = msgspec.msgpack.encode(settings, order="deterministic")
        return cls(config, settings, hashlib.sha256(encoded).hexdigest())


class ServerSupervisor(ProcessSupervisor):
    status: ServerStatus

    def __init__(
        self, name: str, node: Node, wanted: Callable[[], Wanted], changed: Callable[[], None]
    ) -> None:
        super().__init__(name, ServerStatus(name=name), changed)
        self.node, self._wanted = node, wanted
        self._digest = ""  # It is that of the process's settings, and empty while they change.
        self._is_silent = False

    @property
    def is_current(self) -> bool:
        """Whether it serves with the wanted settings."""
        return self.is_serving and self._digest == self._wanted().digest

    @abstractmethod
    def _own_settings(self, settings: RouterSettings) -> RouterSettings:
        """Is called just before the process is sent these settings. Returns what to send."""

    @abstractmethod
    async def _load_with(self, settings: RouterSettings) -> None:
        """Starts the actor, and loads its service."""

    async def _load(self) -> None:
        while True:
            wanted = self._wanted()
            await self._load_with(self._own_settings(wanted.settings))
            if wanted.digest == self._wanted().digest:
                self._digest, self._is_silent = wanted.digest, False
                return
            await self.end()  # It must not serve for a moment with a key that was just revoked.

    async def configure(self) -> None:
        """Sends the wanted settings. A process that dies meanwhile gets them at its restart."""
        if self.is_current or not (self.is_serving and (actor := self.actor)):
            return
        wanted, digest, self._digest = self._wanted(), self._digest, ""
        settings = self._own_settings(wanted.settings)
        self._changed()
        try:
            with contextlib.suppress(ProcessDied):
                await self._while_answering(actor.call(ConfigurableService.reconfigure, settings))
                digest = wanted.digest
        finally:
            if self.actor is actor:  # After an error, the process has kept what it had.
                self._digest = digest
                self._changed()

    def require_answers(self) -> None:
        """Ends a wait for the process that nothing else would end."""
        if self._is_silent and self.is_serving and not self._wanted().config.failover:
            raise ClusterError(
                f"{self._title} (pid {self.status.pid}) is frozen, and `failover: false` leaves it"
                " so. Run `cluster down`, and start again"
            )

    def record(self) -> ProcessRecord:
        return replace(super().record(), details={"settings": self._digest})

    def adopt(self, record: ProcessRecord, detached: Detached) -> None:
        self._digest = record.details["settings"]
        super().adopt(record, detached)

    @property
    def _title(self) -> str:
        return self.name

    async def _probe(self, call: Callable[[Actor], Coroutine[Any, Any, T]]) -> T | None:
        """Returns None if the process gives no answer, and has a frozen one restarted."""
        if not (self._serving and not self._serving.done() and (actor := self.actor)):
            return None
        config, answer = self._wanted().config, asyncio.create_task(call(actor))
        try:
            for _ in range(allowed_silent_probes(config.silence_timeout_s)):
                await asyncio.wait([answer], timeout=PROBE_S)
                if self.actor is not actor:
                    return None
                if answer.done():
                    self._is_silent = False
                    with contextlib.suppress(ClusterError):  # `_watch` hears of the death too.
                        return answer.result()
                    return None
        finally:
            _abandon(answer)
        self._is_silent = True
        if config.failover:
            how = "froze" if self.node.local_agent else "froze or was cut off"
            silence = f"it was silent for {config.silence_timeout_s:g} s"
            self.request_restart(f"{self._title} {how}: {silence}")
        return None

    async def _while_answering(self, call: Coroutine[Any, Any, T]) -> T:
        """Awaits a call that may take any time, for as long as the process answers its probes."""
        actor, result = self.actor, asyncio.create_task(call)
        try:
            while not (await asyncio.wait([result], timeout=PROBE_S))[0]:
                self.require_answers()
                if self._is_silent or self.actor is not actor:
                    raise ProcessDied(self.name)
            return result.result()
        finally:
            _abandon(result)


def _abandon(call: asyncio.Task[Any]) -> None:
    if not call.cancel() and not call.cancelled():
        call.exception()  # Otherwise asyncio would log an error that nobody has read.
