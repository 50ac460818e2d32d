"""Placement on a running Ray, which asks nodes for their facts as the plan comes to need them."""

import asyncio
from collections.abc import Mapping, Sequence

from cluster.host.node_agent import NodeAgent
from cluster.planning import kv_store
from cluster.planning.backend import needs_real_gpus
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node_facts import LOCAL_NODE, NodeFacts
from cluster.planning.placement import FactsNeeded, Placement, place
from cluster.ray_runtime.nodes import Node, Nodes, Unreachable
from engine.errors import ConfigError
from engine.protocol.messages import Role

_FACTS_S = 60


class Placer:
    def __init__(self, plan: DeploymentPlan, nodes: Nodes, backend: str) -> None:
        self._plan, self._nodes, self._backend = plan, nodes, backend

    async def place(
        self, current: Placement, wanted: Mapping[str, Role], nodes: Sequence[Node]
    ) -> Placement:
        facts: dict[str, NodeFacts | str] = {
            node_id: layout.facts
            for node_id, layout in current.layouts.items()
            if self._nodes.find(node_id).answers
        }
        offers, on_gpu = [node.offer for node in nodes], needs_real_gpus(self._backend)
        while True:
            try:
                return place(self._plan, current, wanted, offers, facts, on_gpu)
            except FactsNeeded as needed:
                found = await asyncio.gather(*map(self._fetch_facts, needed.node_ids))
                facts |= zip(needed.node_ids, found, strict=True)

    async def _fetch_facts(self, node_id: str) -> NodeFacts | str:
        """Returns the node's facts, or the reason why it can take no worker."""
        node, backend = self._nodes.find(node_id), self._backend
        store_bytes = (
            kv_store.memory_bytes(self._plan.resources.config) if node_id == LOCAL_NODE else 0
        )
        try:
            return await node.call(
                NodeAgent.facts, self._plan, backend, node.address, store_bytes, timeout_s=_FACTS_S
            )
        except (ConfigError, Unreachable) as error:
            return str(error)
