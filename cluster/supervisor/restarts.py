"""The supervisor of one process, which notices its end, says why, and starts it again."""

import asyncio
import contextlib
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import msgspec

from cluster.host.node_agent import NodeAgent
from cluster.ray_runtime.actors import Actor, ProcessDied, Service
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node, Unreachable
from cluster.supervisor.state import ClusterError, ProcessState, ProcessStatus
from cluster.supervisor.takeover.records import ProcessRecord
from engine.errors import ConfigError

log = logging.getLogger(__name__)

# A process stays down after this many failed starts in a row. Their delays add up to more than the
# minute for which Mooncake cannot take a port again.
MAX_FAILED_STARTS = 7
PROBE_S = 0.5
_STEADY_S = 60  # A process that has served this long restarts at once.
_PLACING_S = 120
_DEATH_NEWS_S = 1.0


def restart_delay_s(deaths: int, failed_starts: int) -> float:
    """Both arguments count a run. A process that gets to serve at all waits only seconds."""
    if failed_starts:
        return float(min(2 ** (failed_starts - 1), 30))
    return 0.0 if deaths <= 1 else 0.25 * 2.0 ** min(deaths - 2, 4)


def allowed_silent_probes(silence_timeout_s: float) -> int:
    """Silence is counted in probes, so that a supervisor that was itself held up blames nobody."""
    # The answer to a probe may be read only with the next, so one unanswered probe proves nothing.
    return max(2, math.ceil(silence_timeout_s / PROBE_S))


async def all_or_none(calls: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Raises the first failure by itself, once the others have been cancelled."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                tasks.create_task(call)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _first_failure(actors: list[Actor]) -> Exception | None:
    """Has the actors serve. A rank's death makes the others fail, often before Ray reports it."""

    async def serve(actor: Actor) -> Exception | None:
        try:
            await actor.call(Service.serve)
        except (ClusterError, ConfigError) as error:
            return error
        return None

    calls, first = [asyncio.create_task(serve(actor)) for actor in actors], None
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                for call in asyncio.as_completed(calls):
                    if isinstance(error := await call, ProcessDied):
                        return error
                    if error and not first:
                        first = error
                        deadline.reschedule(asyncio.get_running_loop().time() + _DEATH_NEWS_S)
        return first
    finally:
        for running in calls:
            running.cancel()


class ProcessSupervisor(ABC):
    node: Node

    def __init__(self, name: str, status: ProcessStatus, changed: Callable[[], None]) -> None:
        self.name = name
        self.status = status
        self.actors: dict[str, Actor] = {}  # The keys are process names. Each rank has an actor.
        self._ending: dict[str, Actor] = {}
        self.starts = 0
        self._changed = changed
        self._serving: asyncio.Task[Any] | None = None
        # Each item says why a restart is needed, or is None if no death is behind it.
        self._causes: asyncio.Queue[str | None] = asyncio.Queue()

    @property
    def actor(self) -> Actor | None:
        return self.actors.get(self.name)

    def node_of(self, name: str) -> Node:
        """Returns the node of one of its processes."""
        return self.node

    @property
    def is_serving(self) -> bool:
        """Whether the process has loaded. It is ready only once it is seen to serve."""
        return self._serving is not None

    @abstractmethod
    async def _load(self) -> None:
        """Starts the actors, through `_register`, and loads their services."""

    async def _leave(self) -> None:
        """Returns once the process may be ended without failing a request."""
        return

    async def _watch(self) -> str | None:
        """Waits until the process stops serving. Returns why, or None if it was told to stop."""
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
        causes = self._causes = asyncio.Queue()

        async def watch() -> None:
            if cause := await self._watch():
                causes.put_nowait(cause)

        self._serving = asyncio.create_task(watch())
        self._changed()

    def request_restart(self, cause: str | None) -> None:
        self._causes.put_nowait(cause)

    def record(self) -> ProcessRecord:
        """A process that has not loaded is of no use to the next supervisor, so it has no actor."""
        actors = {name: actor.ray_name for name, actor in self.actors.items() if self.is_serving}
        return ProcessRecord(msgspec.to_builtins(self.status), self.starts, actors)

    def adopt(self, record: ProcessRecord, detached: Detached) -> None:
        """Goes on where the last supervisor ended. Call `supervise` next, and not `serve`."""
        status = msgspec.convert(record.status, type(self.status))
        for field in status.__struct_fields__:
            setattr(self.status, field, getattr(status, field))
        self.starts, self.actors = record.starts, detached.claim(record.actors)
        if self.actors:
            self.serve()
        if status.state == "failed":
            return
        if record.actors and not self.actors:
            self.request_restart(f"{self.name} died while there was no supervisor")
        elif status.state == "draining" or not self.actors:
            self.request_restart(None)

    async def supervise(self, may_restart: Callable[[], bool]) -> None:
        """Runs for as long as the process belongs to the cluster. Call `serve` first."""
        deaths, clock = 0, asyncio.get_running_loop().time
        while True:
            since = clock()
            if cause := await self._causes.get():
                log.error("%s", cause)
                deaths = 1 if clock() - since > _STEADY_S else deaths + 1
                self.status.detail = cause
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
        """If this call is cancelled, the next one does what is left."""
        if self._serving:
            self._serving.cancel()
        self._ending |= self.actors
        self.actors, self._serving, self._causes = {}, None, asyncio.Queue()
        self.status.pid = None
        self._changed()
        for actor in self._ending.values():
            await actor.kill()  # It frees the actor's resources too.
        await asyncio.gather(*map(self._end_process, self._ending or [self.name]))
        self._ending = {}

    async def _end_process(self, name: str) -> None:
        """If this fails, the next start's `NodeAgent.prepare` tries again."""
        if (node := self.node_of(name)).is_alive:
            with contextlib.suppress(ClusterError):
                await node.call(NodeAgent.end, name, timeout_s=3)

    async def _restart(self, deaths: int) -> None:
        failed_starts = waits = 0
        cause = self.status.detail
        while failed_starts < MAX_FAILED_STARTS:
            await asyncio.sleep(restart_delay_s(deaths, failed_starts or min(waits, 3)))
            try:
                await self.start()
            except (ClusterError, ConfigError) as error:
                log.error("%s did not start: %s", self.name, error)
                if isinstance(error, Unreachable):
                    waits += 1  # A node may be away for any time, and waiting costs nothing.
                else:
                    failed_starts += 1
                before = cause or f"{self.name} was drained"
                self.status.detail = f"{before}. Its restart failed: {error}"
                await self.end()
            else:
                self.status.restarts += 1
                self.status.detail = cause
                return self.serve()
        self._become("failed")

    async def _register(self, actor: Actor) -> tuple[int, str | None]:
        """Returns the actor's process id, and the GPUs that Ray has given it."""
        self.actors[actor.name], node = actor, self.node_of(actor.name)
        try:
            async with asyncio.timeout(_PLACING_S):
                pid, gpus = await actor.identify()
        except TimeoutError:
            raise ClusterError(
                f"Ray found no room for {self.name} on {node.address} in {_PLACING_S} s."
                " See what else holds that host's GPUs or resources"
            ) from None
        self.status.pid = self.status.pid or pid
        node.processes[actor.name] = await node.call(NodeAgent.adopt, actor.name, pid)
        self._changed()
        return pid, gpus

    async def _cause(self, name: str) -> str:
        try:
            return await self.node_of(name).call(NodeAgent.cause_of_death, name, timeout_s=3)
        except ClusterError as error:
            return str(error)

    def _become(self, state: ProcessState) -> None:
        self.status.state = state
        self._changed()
