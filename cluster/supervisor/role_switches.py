"""The supervisor's part in a change of role: whether it is possible, and the new placement.

The router decides when it is wanted: see router/routing/role_balancer.py.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from cluster.config.schema import ClusterConfig
from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.placement import Placement, release
from cluster.planning.roles import switch_obstacle
from cluster.planning.slots import engine_ids
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.replica import ReplicaSupervisor
from cluster.supervisor.state import ClusterError
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import RoleLimits

log = logging.getLogger(__name__)

_REFUSAL_S = 600  # What stood in a switch's way may have gone by then.

# It adds the wanted workers that have no node yet, on one of these nodes.
Place = Callable[[Placement, Mapping[str, Role], Sequence[Node]], Awaitable[Placement]]


class RoleSwitches:
    def __init__(self, config: ClusterConfig) -> None:
        self.count = 0
        self._is_possible = not switch_obstacle(config)
        self.planned: Mapping[Role, int] = {}  # The user has last asked for these replicas.
        self._most: dict[Role, int] = {}
        self._refused_at = 0.0

    def plan(self, replicas: Mapping[Role, int]) -> None:
        self.planned, self._most = replicas, {}

    def refuse(self, role: Role, most: int) -> None:
        """Tells the router, for a while, that a role cannot have more workers than this."""
        self._most[role], self._refused_at = most, asyncio.get_running_loop().time()

    def limits(self, placement: Placement) -> RoleLimits | None:
        if not (self._is_possible and self.planned.get("prefill")):
            return None
        if asyncio.get_running_loop().time() - self._refused_at > _REFUSAL_S:
            self._most = {}
        shares_cores = any(
            len(layout.assignments) > len(layout.facts.backend.gpus or layout.facts.cores)
            for layout in placement.layouts.values()
        )
        most = self._most.get("prefill"), self._most.get("decode")
        return RoleLimits(self.planned["prefill"], *most, shares_cores)

    @staticmethod
    def is_current(names: Sequence[str], roles: Mapping[Role, list[ReplicaSupervisor]]) -> bool:
        """Returns whether all workers are ready, and these are the last but not all of a role."""
        return all(w.status.state == "ready" for role in roles.values() for w in role) and any(
            [worker.name for worker in role[1:][-len(names) :]] == list(names)
            for role in roles.values()
        )

    async def place(
        self, plan: DeploymentPlan, placement: Placement, old: list[ReplicaSupervisor], place: Place
    ) -> tuple[Placement, list[tuple[ReplicaSupervisor, str]]]:
        """Returns the placement, and the new name of each worker for whose switch there is room."""
        role: Role = "decode" if old[0].role == "prefill" else "prefill"
        pairs = []
        for worker in reversed(old):
            without_it = release(plan, placement, [worker.name])
            wanted = without_it.roles
            count = list(wanted.values()).count(role)
            name = engine_ids(role, count + 1)[-1]
            try:
                if len(worker.nodes) > 1:
                    raise ConfigError("its ranks are on several hosts")
                placed = await place(without_it, wanted | {name: role}, [worker.node])
                if (new := placed.replicas[name].first).gpu_share != worker.plan.first.gpu_share:
                    raise ConfigError("the two roles have different shares of a GPU")
                ports = new.assignment.ports
                await worker.node.call(NodeAgent.check_ports, new.host, new.spec.transport, ports)
            except (ClusterError, ConfigError) as error:
                log.warning("%s cannot become %s: %s", worker.name, name, error)
                self.refuse(role, count)
                break
            placement = placed
            pairs.append((worker, name))
        return placement, pairs
