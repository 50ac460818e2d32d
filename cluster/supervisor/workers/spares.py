"""Keeps one spare process on a node, so that a restart waits neither for Ray nor for torch."""

import asyncio
import contextlib
from collections.abc import Collection

from cluster.host.node_agent import NodeAgent
from cluster.planning.offers import WORKER_CPUS
from cluster.ray_runtime.actors import Actor
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.state import ClusterError

_ANSWER_S = 2


class SpareProcesses:
    def __init__(self, tasks: asyncio.TaskGroup, kind: str | None = None) -> None:
        """The processes are for a service of this `kind`, or else for workers."""
        self._tasks, self._kind = tasks, kind
        self._name = f"spare-{kind}" if kind else "spare"
        self._starting: set[Node] = set()
        self._ready: dict[Node, Actor] = {}

    def replenish(self, node: Node, imports: tuple[str, ...] = ()) -> None:
        """A new spare process makes the `imports` beside those that its kind always needs."""
        if node not in self._starting and node not in self._ready:
            self._starting.add(node)
            self._tasks.create_task(self._start(node, imports))

    async def take(self, node: Node) -> list[Actor]:
        """Returns the node's spare process, or none if it is not ready or does not answer."""
        if not (actor := self._ready.pop(node, None)):
            return []
        try:
            async with asyncio.timeout(_ANSWER_S):
                await actor.identify()
            await node.disown(self._name)
        except (ClusterError, TimeoutError):
            await self._discard(node, actor)
            return []
        return [actor]

    async def keep_only(self, nodes: Collection[Node]) -> None:
        for node in [node for node in self._ready if node not in nodes]:
            if actor := self._ready.pop(node, None):
                await self._discard(node, actor)

    async def _start(self, node: Node, imports: tuple[str, ...]) -> None:
        name, cpus = self._name, 0 if self._kind else WORKER_CPUS
        actor = Actor(name, self._kind or name, node.ray_id, num_cpus=cpus)
        try:
            pid, _ = await actor.identify()
            node.processes[name] = await node.call(NodeAgent.adopt, name, pid)
            await actor.preload(imports)
            self._ready[node] = actor
        except ClusterError:  # Without a spare, a restart only takes longer.
            await self._discard(node, actor)
        finally:
            self._starting.discard(node)

    async def _discard(self, node: Node, actor: Actor) -> None:
        await actor.kill()
        with contextlib.suppress(ClusterError):
            await node.call(NodeAgent.end, self._name, timeout_s=3)
