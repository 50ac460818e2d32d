"""Placement on a running Ray, which asks nodes for their facts as the plan comes to need them."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from cluster.host.node_agent import NodeAgent
from cluster.planning import kv_store
from cluster.planning.node.backend import needs_real_gpus
from cluster.planning.node.facts import LOCAL_NODE, NodeFacts
from cluster.planning.placement import FactsNeeded, Placement, place
from cluster.planning.replicas import PartPlan
from cluster.planning.rollout.neighbors import Neighbors
from cluster.planning.rollout.schedule import Schedule, Target, plan_steps
from cluster.ray_runtime.nodes import Node, Nodes, Unreachable
from cluster.supervisor.workers.generation import Generation
from engine.errors import ConfigError
from engine.protocol.messages import Role

_FACTS_S = 60

T = TypeVar("T")
Facts = dict[str, NodeFacts | str]


class Placer:
    def __init__(
        self, generation: Generation, nodes: Nodes, other: Generation | None = None
    ) -> None:
        """It places the workers of `generation`, beside those of the `other`."""
        self._generation, self._nodes, self._other = generation, nodes, other
        self._plan, self._on_gpu = generation.plan, needs_real_gpus(generation.backend)

    async def place(
        self, current: Placement, wanted: Mapping[str, Role], nodes: Sequence[Node]
    ) -> Placement:
        offers = {node.offer.node_id: node.offer for node in nodes}
        neighbors, config = await self._find_neighbors(), self._plan.resources.config

        def beside(node_id: str, facts: NodeFacts, parts: list[PartPlan]) -> list[PartPlan]:
            return neighbors.admit(config, offers[node_id], facts, parts) if neighbors else parts

        def compute(facts: Facts) -> Placement:
            listed = list(offers.values())
            return place(self._plan, current, wanted, listed, facts, self._on_gpu, beside)

        return await self._with_facts(current, compute)

    async def schedule(
        self, wanted: Mapping[str, Role], surge: bool, unready: Collection[str]
    ) -> Schedule:
        """Plans how the `wanted` workers replace those of the other generation."""
        offers = [node.offer for node in await self._nodes.refresh() if node.answers]
        neighbors = await self._find_neighbors()
        assert neighbors and self._other
        is_new_model = self._other.model_version != self._generation.model_version

        def compute(facts: Facts) -> Schedule:
            target = Target(self._plan, wanted, offers, facts, self._on_gpu)
            return plan_steps(neighbors, target, surge, is_new_model, unready)

        return await self._with_facts(self._generation.placement, compute)

    async def _with_facts(self, current: Placement, compute: Callable[[Facts], T]) -> T:
        facts: Facts = {
            node_id: layout.facts
            for node_id, layout in current.layouts.items()
            if self._nodes.find(node_id).answers
        }
        while True:
            try:
                # For a large cluster this takes seconds, in which workers must still be watched.
                return await asyncio.to_thread(compute, facts)
            except FactsNeeded as needed:
                found = await asyncio.gather(*map(self._fetch_facts, needed.node_ids))
                facts |= zip(
                    needed.node_ids, map(self._as_before, needed.node_ids, found), strict=True
                )

    async def _fetch_facts(self, node_id: str) -> NodeFacts | str:
        """Returns the node's facts, or the reason why it can take no worker."""
        if node_id == LOCAL_NODE and (layout := self._plan.resources.layout):
            return layout.facts
        node, backend = self._nodes.find(node_id), self._generation.backend
        store_bytes = (
            kv_store.memory_bytes(self._plan.resources.config) if node_id == LOCAL_NODE else 0
        )
        try:
            return await node.call(
                NodeAgent.facts, self._plan, backend, node.address, store_bytes, timeout_s=_FACTS_S
            )
        except (ConfigError, Unreachable) as error:
            return str(error)

    def _as_before(self, node_id: str, facts: NodeFacts | str) -> NodeFacts | str:
        """A node that runs workers seems to have less than it had before the first one started."""
        layout = self._other.placement.layouts.get(node_id) if self._other else None
        if not layout or isinstance(facts, str):
            return facts
        return replace(facts, cores=layout.facts.cores, memory_bytes=layout.facts.memory_bytes)

    async def _find_neighbors(self) -> Neighbors | None:
        if not (other := self._other):
            return None
        placement, bound = other.placement, {}
        for node_id, layout in placement.layouts.items():
            ranges = (part.assignment.ports.transport for part in placement.parts_on(node_id))
            ports = [port for each in ranges if each for port in each.ports]
            if ports and (node := self._nodes.find(node_id)).is_alive and node.answers:
                bound[node_id] = await node.call(NodeAgent.ports_in_use, layout.facts.host, ports)
        return Neighbors(other.plan.resources.config, placement, bound)
