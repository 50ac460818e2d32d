"""The hosts of a cluster's Ray, and the agent on each."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.host.node_agent import NodeAgent
from cluster.host.processes import ProcessId
from cluster.ray_runtime.actors import Actor, ProcessDied
from cluster.supervisor.state import ClusterError

_ANSWER_S = 10.0


class Unreachable(ClusterError):
    pass


@dataclass(eq=False)
class Node:
    node_id: str
    address: str
    resources: dict[str, float]
    local_agent: NodeAgent | None = None
    is_alive: bool = True  # As Ray sees it. It takes about a minute to give a host up.
    answers: bool = True
    log_bytes: dict[str, int] = field(default_factory=dict)  # Fetched from its agent so far.
    processes: dict[str, ProcessId | None] = field(default_factory=dict)  # For a new agent.
    # A download takes one of the agent's few threads for long, and one is enough.
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)
    _actor: Actor | None = None
    _starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = _ANSWER_S) -> Any:
        """Calls its agent, which is started if need be."""
        if self.local_agent:
            try:
                return await asyncio.to_thread(getattr(self.local_agent, method), *arguments)
            except OSError as error:
                raise ClusterError(f"this host failed: {error}") from error
        try:
            async with self._starting, asyncio.timeout(60):
                if self._actor is None:
                    actor = Actor(f"the agent on {self.address}", "agent", self.node_id)
                    await actor.load()
                    await actor.call("inherit", self.processes)
                    self._actor = actor
            async with asyncio.timeout(timeout_s):
                result = await self._actor.call(method, *arguments)
        except (TimeoutError, ProcessDied) as error:
            self.answers = False
            if isinstance(error, ProcessDied):
                self._actor, self.log_bytes = None, {}
            raise Unreachable(f"the host {self.address} does not answer") from error
        self.answers = True
        return result

    @property
    def is_in_use(self) -> bool:
        return self.is_alive and bool(self.local_agent or self._actor or self.processes)


class Nodes:
    def __init__(self, local_agent: NodeAgent, logs: Path) -> None:
        import ray

        self._local_id = ray.get_runtime_context().get_node_id()
        self._local_agent, self._logs = local_agent, logs
        self._known: dict[str, Node] = {}

    @property
    def local(self) -> Node:
        return self._known[self._local_id]

    def local_processes(self) -> list[ProcessId]:
        return self._local_agent.processes()

    async def refresh(self) -> list[Node]:
        """Those that are alive, this one first."""
        import ray

        for node in await asyncio.to_thread(ray.nodes):
            node_id = node["NodeID"]
            if node_id not in self._known:
                agent = self._local_agent if node_id == self._local_id else None
                self._known[node_id] = Node(
                    node_id, node["NodeManagerAddress"], node["Resources"], agent
                )
            self._known[node_id].is_alive = node["Alive"]
        alive = [site for site in self._known.values() if site.is_alive]
        return sorted(alive, key=lambda site: (site.node_id != self._local_id, site.address))

    async def tend(self) -> None:
        """Brings the other hosts' logs here, where they outlast those hosts."""

        async def tend_one(site: Node) -> None:
            with contextlib.suppress(ClusterError, OSError):  # Logs are not worth the cluster.
                sent_bytes = None if site.local_agent else site.log_bytes
                for name, data in (await site.call("tend", sent_bytes)).items():
                    site.log_bytes[name] = site.log_bytes.get(name, 0) + len(data)
                    (path := self._logs / Path(name).name).touch(0o600)
                    with path.open("ab") as file:
                        file.write(data)

        await asyncio.gather(*map(tend_one, self._in_use()))

    async def end_all(self) -> None:
        ends = (site.call("end_all", timeout_s=3) for site in self._in_use())
        await asyncio.gather(*ends, return_exceptions=True)

    def _in_use(self) -> list[Node]:
        return [site for site in self._known.values() if site.is_in_use]
