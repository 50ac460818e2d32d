"""Keeping one process running: noticing its end, saying why, and starting it again."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from cluster.actors import Actor, ProcessDied
from cluster.sites import Site, Unreachable
from cluster.state import ClusterError, ProcessStatus
from engine.errors import ConfigError

log = logging.getLogger(__name__)

# After this many in a row it stays down. With their waits they outlast Mooncake's minute of ports.
MAX_FAILED_STARTS = 7
_STEADY_S = 60  # A process that has served this long restarts at once.
_PLACING_S = 120


def restart_delay_s(deaths: int, failed_starts: int) -> float:
    """Both are counted in a row. A process that gets to serve at all waits only seconds."""
    if failed_starts:
        return float(min(2 ** (failed_starts - 1), 30))
    return 0.0 if deaths <= 1 else 0.25 * 2.0 ** min(deaths - 2, 4)


class Keeper(ABC):
    site: Site

    def __init__(self, name: str, status: ProcessStatus, changed: Callable[[], None]) -> None:
        self.name = name
        self.status = status
        self.actor: Actor | None = None
        self.starts = 0
        self._changed = changed
        self._serving: asyncio.Task[Any] | None = None
        # Why it has to be restarted. None: because the user asked.
        self._trouble: asyncio.Queue[str | None] = asyncio.Queue()

    @property
    def is_serving(self) -> bool:
        """It has loaded. It is ready once the router says so."""
        return self._serving is not None

    @abstractmethod
    async def _load(self) -> None:
        """Starts the actor, through `_adopt`, and loads its service."""

    async def _leave(self) -> None:
        """Returns once the process may be ended without failing a request."""
        return

    async def start(self) -> None:
        self.starts += 1
        try:
            await self._load()
        except ProcessDied as error:
            raise ClusterError(f"{self.name} died as it started: {await self._cause()}") from error

    def serve(self) -> None:
        assert self.actor is not None
        self._trouble = asyncio.Queue()
        trouble = self._trouble

        async def watch(actor: Actor) -> None:
            try:
                await actor.call("serve")
            except ProcessDied:
                trouble.put_nowait(f"{self.name} died: {await self._cause()}")
            except (ClusterError, ConfigError) as error:
                trouble.put_nowait(str(error))

        self._serving = asyncio.create_task(watch(self.actor))
        self._changed()

    def report(self, trouble: str | None) -> None:
        self._trouble.put_nowait(trouble)

    async def keep(self, may_restart: Callable[[], bool]) -> None:
        """Runs for as long as the process belongs to the cluster. `serve` comes first."""
        deaths = 0
        while True:
            since = time.monotonic()
            if trouble := await self._trouble.get():
                log.error("%s", trouble)
                deaths = 1 if time.monotonic() - since > _STEADY_S else deaths + 1
                self.status.detail = trouble
                self._become("restarting" if may_restart() else "failed")
            else:
                deaths = 0
                await self.retire()
                self._become("restarting")
            await self.end()
            if self.status.state == "restarting":
                await self._restart(deaths)

    async def retire(self) -> None:
        self._become("draining")
        await self._leave()

    async def end(self) -> None:
        if self._serving:
            self._serving.cancel()
        actor, self.actor, self._serving = self.actor, None, None
        self._trouble = asyncio.Queue()
        self.status.pid = None
        self._changed()
        if actor:
            await actor.kill()  # It frees the actor's resources too.
        if self.site.is_alive:
            with contextlib.suppress(ClusterError):
                await self.site.call("end", self.name, timeout_s=3)

    async def _restart(self, deaths: int) -> None:
        failed_starts = waits = 0
        cause = self.status.detail
        while failed_starts < MAX_FAILED_STARTS:
            await asyncio.sleep(restart_delay_s(deaths, failed_starts or min(waits, 3)))
            try:
                await self.start()
            except (ClusterError, ConfigError) as error:
                log.error("%s did not start: %s", self.name, error)
                # A host may be away for any time, and waiting for it costs nothing.
                waits += isinstance(error, Unreachable)
                failed_starts += not isinstance(error, Unreachable)
                self.status.detail = (
                    f"{cause or self.name + ' was drained'}. Its restart failed: {error}"
                )
                await self.end()
            else:
                self.status.restarts += 1
                self.status.detail = cause
                return self.serve()
        self._become("failed")

    async def _adopt(self, actor: Actor) -> str | None:
        """Returns the cards that Ray has given it."""
        self.actor = actor
        try:
            async with asyncio.timeout(_PLACING_S):
                self.status.pid, cards = await actor.identify()
        except TimeoutError:
            raise ClusterError(
                f"Ray found no room for {self.name} on {self.site.address} in {_PLACING_S} s."
                " See what else holds that host's GPUs or resources"
            ) from None
        self.site.processes[self.name] = await self.site.call("adopt", self.name, self.status.pid)
        self._changed()
        return cards

    async def _cause(self) -> str:
        try:
            return str(await self.site.call("cause_of_death", self.name, timeout_s=3))
        except ClusterError as error:
            return str(error)

    def _become(self, state: Any) -> None:
        self.status.state = state
        self._changed()
