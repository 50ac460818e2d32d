"""Keeping one process running: noticing its end, saying why, and starting it again."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from cluster.ray_runtime.actors import Actor, ProcessDied
from cluster.ray_runtime.nodes import Node, Unreachable
from cluster.supervisor.state import ClusterError, ProcessStatus
from engine.errors import ConfigError

log = logging.getLogger(__name__)

# After this many in a row it stays down. With their waits they outlast Mooncake's minute of ports.
MAX_FAILED_STARTS = 7
_STEADY_S = 60  # A process that has served this long restarts at once.
_PLACING_S = 120
_DEATH_NEWS_S = 1.0


def restart_delay_s(deaths: int, failed_starts: int) -> float:
    """Both are counted in a row. A process that gets to serve at all waits only seconds."""
    if failed_starts:
        return float(min(2 ** (failed_starts - 1), 30))
    return 0.0 if deaths <= 1 else 0.25 * 2.0 ** min(deaths - 2, 4)


async def all_or_none(calls: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Raises the first failure by itself, once the others have been cancelled."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                tasks.create_task(call)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _first_failure(actors: list[Actor]) -> Exception | None:
    """Has them serve. One rank's death makes the others fail, often before Ray tells of it."""

    async def serve(actor: Actor) -> Exception | None:
        try:
            await actor.call("serve")
        except (ClusterError, ConfigError) as error:
            return error
        return None

    calls, first = [asyncio.create_task(serve(actor)) for actor in actors], None
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:
                for call in asyncio.as_completed(calls):
                    if isinstance(error := await call, ProcessDied):
                        return error
                    if error and not first:
                        first = error
                        patience.reschedule(asyncio.get_running_loop().time() + _DEATH_NEWS_S)
        return first
    finally:
        for running in calls:
            running.cancel()


class ProcessSupervisor(ABC):
    site: Node

    def __init__(self, name: str, status: ProcessStatus, changed: Callable[[], None]) -> None:
        self.name = name
        self.status = status
        self.actors: dict[str, Actor] = {}  # By process name. A worker has one for each rank.
        self._ending: dict[str, Actor] = {}
        self.starts = 0
        self._changed = changed
        self._serving: asyncio.Task[Any] | None = None
        # Why it has to be restarted. None: because the user asked.
        self._trouble: asyncio.Queue[str | None] = asyncio.Queue()

    @property
    def actor(self) -> Actor | None:
        """The first."""
        return self.actors.get(self.name)

    @property
    def is_serving(self) -> bool:
        """It has loaded. It is ready once the router says so."""
        return self._serving is not None

    @abstractmethod
    async def _load(self) -> None:
        """Starts the actors, through `_adopt`, and loads their services."""

    async def _leave(self) -> None:
        """Returns once the process may be ended without failing a request."""
        return

    async def _watch(self) -> str | None:
        """Returns when it has stopped serving: why, or None if it was told to."""
        error = await _first_failure(list(self.actors.values()))
        if isinstance(error, ProcessDied):
            return f"{error.name} died: {await self._cause(error.name)}"
        return str(error) if error else None

    async def start(self) -> None:
        self.starts += 1
        try:
            await self._load()
        except ProcessDied as error:
            cause = await self._cause(error.name)
            raise ClusterError(f"{error.name} died as it started: {cause}") from error

    def serve(self) -> None:
        self._trouble = asyncio.Queue()
        trouble = self._trouble

        async def watch() -> None:
            if cause := await self._watch():
                trouble.put_nowait(cause)

        self._serving = asyncio.create_task(watch())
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
        """If it is cancelled, another call does what is left."""
        if self._serving:
            self._serving.cancel()
        self._ending |= self.actors
        self.actors, self._serving, self._trouble = {}, None, asyncio.Queue()
        self.status.pid = None
        self._changed()
        for actor in self._ending.values():
            await actor.kill()  # It frees the actor's resources too.
        for name in (self._ending or [self.name]) if self.site.is_alive else ():
            with contextlib.suppress(ClusterError):
                await self.site.call("end", name, timeout_s=3)
        self._ending = {}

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

    async def _adopt(self, actor: Actor) -> tuple[int, str | None]:
        """Returns its process id, and the GPUs that Ray has given it."""
        self.actors[actor.name] = actor
        try:
            async with asyncio.timeout(_PLACING_S):
                pid, gpus = await actor.identify()
        except TimeoutError:
            raise ClusterError(
                f"Ray found no room for {self.name} on {self.site.address} in {_PLACING_S} s."
                " See what else holds that host's GPUs or resources"
            ) from None
        self.status.pid = self.status.pid or pid
        self.site.processes[actor.name] = await self.site.call("adopt", actor.name, pid)
        self._changed()
        return pid, gpus

    async def _cause(self, name: str) -> str:
        try:
            return str(await self.site.call("cause_of_death", name, timeout_s=3))
        except ClusterError as error:
            return str(error)

    def _become(self, state: Any) -> None:
        self.status.state = state
        self._changed()
