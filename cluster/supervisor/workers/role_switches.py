"""The supervisor's part in a change of role: whether it is possible, and carrying it out.

The dispatcher decides when it is wanted: see router/routing/role_balancer.py.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from cluster.host.node_agent import NodeAgent
from cluster.planning.node.slots import ROLES, engine_ids
from cluster.planning.placement import release
from cluster.planning.roles import switch_obstacle
from cluster.supervisor.restarts import all_or_none
from cluster.supervisor.state import ClusterError
from cluster.supervisor.workers.group import Workers
from cluster.supervisor.workers.replica import ReplicaSupervisor
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import RoleLimits

log = logging.getLogger(__name__)

_REFUSAL_S = 600  # What stood in a switch's way may have gone by then.


class RoleSwitches:
    def __init__(self, workers: Workers) -> None:
        self.count, self._workers = 0, workers
        self.planned: Mapping[Role, int] = {}  # The user has last asked for these replicas.
        self._most: dict[Role, int] = {}
        self._refused_at = 0.0

    def plan(self, replicas: Mapping[Role, int]) -> None:
        self.planned, self._most = replicas, {}

    def limits(self) -> RoleLimits | None:
        current = self._workers.current
        if switch_obstacle(current.plan.resources.config) or not self.planned.get("prefill"):
            return None
        if asyncio.get_running_loop().time() - self._refused_at > _REFUSAL_S:
            self._most = {}
        shares_cores = any(
            len(layout.assignments) > len(layout.facts.backend.gpus or layout.facts.cores)
            for layout in current.placement.layouts.values()
        )
        most = self._most.get("prefill"), self._most.get("decode")
        return RoleLimits(self.planned["prefill"], *most, shares_cores)

    async def switch(self, names: Sequence[str]) -> None:
        """Gives these workers the other role, if they still are the last ready ones of theirs.

        Each new worker takes over the processes of an old one, with their weights.
        """
        if not self._is_current(names):
            return
        workers, before = self._workers, self._workers.counts()
        async with workers.placing:
            pairs = await self._place([workers.by_name[name] for name in names])
        new = workers.enter(workers.current, pairs.values())
        await workers.end(list(pairs), dict(zip(pairs, new, strict=True)))
        try:
            await all_or_none(worker.start() for worker in new)
        except (ClusterError, ConfigError) as error:
            return await self._undo(new, before, f"its change of role failed: {error}")
        self.count += len(new)
        for worker in new:
            workers.supervise(worker)
        workers.reached = workers.counts()

    async def _undo(
        self, new: list[ReplicaSupervisor], before: Mapping[Role, int], cause: str
    ) -> None:
        """Restarts the workers in their old role, in new processes."""
        log.error("%s goes back to its old role, because %s", new[0].name, cause)
        self._refuse(role := new[0].role, before[role])
        await self._workers.remove(new)
        await self._workers.restore(before, cause)

    def _refuse(self, role: Role, most: int) -> None:
        """Tells the dispatcher, for a while, that a role cannot have more workers than this."""
        self._most[role], self._refused_at = most, asyncio.get_running_loop().time()

    def _is_current(self, names: Sequence[str]) -> bool:
        """Returns whether all workers are ready, and these are the last but not all of a role."""
        return all(worker.status.state == "ready" for worker in self._workers) and any(
            [worker.name for worker in self._workers.of(role)[1:][-len(names) :]] == list(names)
            for role in ROLES
        )

    async def _place(self, old: list[ReplicaSupervisor]) -> dict[ReplicaSupervisor, str]:
        """Places each worker for whose switch there is room, and returns its new name."""
        role: Role = "decode" if old[0].role == "prefill" else "prefill"
        current, pairs = self._workers.current, {}
        placer, placement = self._workers.placer(current), current.placement
        for worker in reversed(old):
            without_it = release(current.plan, placement, [worker.name])
            count = without_it.counts[role]
            name = engine_ids(role, count + 1, current.number)[-1]
            try:
                if len(worker.nodes) > 1:
                    raise ConfigError("its ranks are on several hosts")
                wanted = without_it.roles | {name: role}
                placed = await placer.place(without_it, wanted, [worker.node])
                if (new := placed.replicas[name].first).gpu_share != worker.plan.first.gpu_share:
                    raise ConfigError("the two roles have different shares of a GPU")
                ports = new.assignment.ports
                await worker.node.call(NodeAgent.check_ports, new.host, new.spec.transport, ports)
            except (ClusterError, ConfigError) as error:
                log.warning("%s cannot become %s: %s", worker.name, name, error)
                self._refuse(role, count)
                break
            placement, pairs[worker] = placed, name
        current.placement = placement
        return pairs
