"""The nodes of a cluster's Ray, and the calls to the node agent on each."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import msgspec

from cluster.host.log_files import Position, append
from cluster.host.node_agent import NodeAgent
from cluster.host.processes import ProcessId
from cluster.planning.node.facts import LOCAL_NODE
from cluster.planning.offers import NodeOffer
from cluster.ray_runtime.actors import Actor, ProcessDied
from cluster.ray_runtime.detached import Detached
from cluster.supervisor.state import ClusterError

_ANSWER_S = 10.0
_AGENT_START_S = 60

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Unreachable(ClusterError):
    pass


class NodeRecord(msgspec.Struct, frozen=True):
    """What the next supervisor must know of a node."""

    ray_id: str
    address: str
    resources: dict[str, float]
    processes: dict[str, ProcessId | None]
    agent: str | None  # Ray knows the agent's actor by this name.


@dataclass(eq=False)
class Node:
    ray_id: str
    address: str
    resources: dict[str, float]
    local_agent: NodeAgent | None = None
    hub_settings: Callable[[], dict[str, str]] = dict
    is_alive: bool = True  # This is Ray's view, and Ray takes about a minute to give a node up.
    answers: bool = True
    # It is None until an adopted agent has said how far the last supervisor got.
    fetched_logs: dict[str, Position] | None = field(default_factory=dict)
    processes: dict[str, ProcessId | None] = field(
        default_factory=dict
    )  # A new agent inherits them.
    # A download takes one of the agent's few threads for long, and one is enough.
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)
    _actor: Actor | None = None
    _starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def offer(self) -> NodeOffer:
        node_id = LOCAL_NODE if self.local_agent else self.ray_id
        return NodeOffer(node_id, self.address, self.resources)

    async def call(
        self,
        method: Callable[[NodeAgent, *Arguments], T],
        *arguments: *Arguments,
        timeout_s: float | None = _ANSWER_S,
    ) -> T:
        """Calls a method of the node's agent, which is started if need be."""
        if agent := self.local_agent:
            try:
                return await asyncio.to_thread(lambda: method(agent, *arguments))
            except OSError as error:
                raise ClusterError(f"this host failed: {error}") from error
        try:
            async with self._starting, asyncio.timeout(_AGENT_START_S):
                self._actor = self._actor or await self._start_agent()
            async with asyncio.timeout(timeout_s):
                result = await self._actor.call(method, *arguments)
        except (TimeoutError, ProcessDied) as error:
            self.answers = False
            if isinstance(error, ProcessDied) and (lost := self._actor):
                self._actor, self.fetched_logs = None, {}
                await _discard(lost)  # It may only have lost its connection.
            raise Unreachable(f"the host {self.address} does not answer") from error
        self.answers = True
        return result

    async def _start_agent(self) -> Actor:
        actor = Actor(self._agent_name, "agent", self.ray_id)
        try:
            await actor.use_hub(await asyncio.to_thread(self.hub_settings))
            await actor.load()
            await actor.call(NodeAgent.inherit, self.processes)
        except BaseException:
            await _discard(actor)
            raise
        return actor

    @property
    def _agent_name(self) -> str:
        return f"the agent on {self.address}"

    def record(self) -> NodeRecord:
        agent = self._actor.ray_name if self._actor else None
        return NodeRecord(self.ray_id, self.address, self.resources, dict(self.processes), agent)

    def adopt(self, record: NodeRecord, detached: Detached) -> None:
        self.processes = dict(record.processes)
        if self.local_agent:
            self.local_agent.inherit(self.processes)
        elif record.agent and (claimed := detached.claim({self._agent_name: record.agent})):
            self._actor, self.fetched_logs = claimed[self._agent_name], None

    async def disown(self, name: str) -> None:
        """Forgets a process that lives on under another name, here and in the agent."""
        await self.call(NodeAgent.disown, name)
        self.processes.pop(name, None)

    async def release(self) -> None:
        """Ends the agent and any spare process. The next call starts a new agent."""
        actor, self._actor, self.processes, self.fetched_logs = self._actor, None, {}, {}
        if actor:
            with contextlib.suppress(ClusterError, TimeoutError):
                await asyncio.wait_for(actor.call(NodeAgent.end_all), _ANSWER_S)
            await asyncio.sleep(1)  # A poll that is under way would take the end for a failure.
            await actor.kill()

    @property
    def is_in_use(self) -> bool:
        return self.is_alive and bool(self.local_agent or self._actor or self.processes)


async def _discard(agent: Actor) -> None:
    """A detached actor does not end with its handle. Ray's head may be away, and is not awaited."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(agent.kill(), 1)


class Nodes:
    def __init__(
        self, local_agent: NodeAgent, logs: Path, hub_settings: Callable[[], dict[str, str]]
    ) -> None:
        import ray

        self._local_id = ray.get_runtime_context().get_node_id()
        self._local_agent, self._logs, self._hub_settings = local_agent, logs, hub_settings
        self._known: dict[str, Node] = {}

    @property
    def local(self) -> Node:
        return self._known[self._local_id]

    def find(self, node_id: str) -> Node:
        """Takes the id that placement knows the node by."""
        return self.local if node_id == LOCAL_NODE else self._known[node_id]

    async def refresh(self) -> list[Node]:
        """Returns the nodes that are alive, with the local one first."""
        import ray

        for listed in await asyncio.to_thread(ray.nodes):
            if (ray_id := listed["NodeID"]) not in self._known:
                agent = self._local_agent if ray_id == self._local_id else None
                address, resources = listed["NodeManagerAddress"], listed["Resources"]
                self._known[ray_id] = Node(ray_id, address, resources, agent, self._hub_settings)
            self._known[ray_id].is_alive = listed["Alive"]
        alive = [node for node in self._known.values() if node.is_alive]
        return sorted(alive, key=lambda node: (node.ray_id != self._local_id, node.address))

    def record(self) -> list[NodeRecord]:
        """The local node comes first."""
        others = (node for node in self._known.values() if node is not self.local)
        return [node.record() for node in (self.local, *others)]

    def adopt(self, records: Sequence[NodeRecord], detached: Detached) -> None:
        """Call `refresh` first. Ray may have forgotten a lost node that a replica still awaits."""
        for each in records:
            lost = Node(each.ray_id, each.address, each.resources, is_alive=False)
            self._known.setdefault(each.ray_id, lost).adopt(each, detached)

    async def poll(self) -> None:
        """Polls the agents, and copies other nodes' logs here, where they outlast those nodes."""

        async def poll_one(node: Node) -> None:
            with contextlib.suppress(ClusterError, OSError):  # Logs are not worth the cluster.
                if (fetched := node.fetched_logs) is None:
                    fetched = node.fetched_logs = await node.call(NodeAgent.sent_logs)
                sent = None if node.local_agent else fetched
                for name, (data, end) in (await node.call(NodeAgent.poll, sent)).items():
                    fetched[name] = end
                    append(self._logs / Path(name).name, data)

        await asyncio.gather(*map(poll_one, self._in_use()))

    async def end_all(self) -> None:
        ends = (node.call(NodeAgent.end_all, timeout_s=3) for node in self._in_use())
        await asyncio.gather(*ends, return_exceptions=True)

    async def release_all_but(self, node_ids: Collection[str]) -> None:
        """Leaves the other hosts, since Ray's autoscaler keeps a host that has any actor."""
        others = (node for node in self._in_use() if node.answers and not node.local_agent)
        await asyncio.gather(*(node.release() for node in others if node.ray_id not in node_ids))

    def _in_use(self) -> list[Node]:
        return [node for node in self._known.values() if node.is_in_use]
