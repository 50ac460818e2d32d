"""A cluster's running workers, and the single moves that its changes are made of.

The controller and a rollout decide which moves to make, one change at a time.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from cluster.host.node_agent import NodeAgent
from cluster.planning.node.gpu_memory import require_length
from cluster.planning.node.slots import ROLES, generation_of
from cluster.planning.placement import release
from cluster.planning.replicas import ReplicaPlan
from cluster.ray_runtime.nodes import Node, Nodes
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.workers.cores import pin_cluster
from cluster.supervisor.workers.generation import Generation
from cluster.supervisor.workers.placer import Placer
from cluster.supervisor.workers.replica import ReplicaSupervisor, SupervisorContext
from engine.errors import ConfigError
from engine.protocol.messages import Role

log = logging.getLogger(__name__)


class Workers:
    def __init__(
        self,
        generation: Generation,
        context: SupervisorContext,
        nodes: Nodes,
        state: State,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.current = generation  # Its plan is the one in force.
        self.other: Generation | None = None  # A rollout is starting or removing this one.
        self.by_name: dict[str, ReplicaSupervisor] = {}
        self.reached: dict[Role, int] = {}  # The last change that was completed has left these.
        self.placing = asyncio.Lock()  # Whoever changes a placement holds it.
        self._context, self._nodes, self._state, self._tasks = context, nodes, state, tasks
        self._supervising: dict[ProcessSupervisor, asyncio.Task[None]] = {}

    def __iter__(self) -> Iterator[ReplicaSupervisor]:
        """Workers come and go while a caller awaits, so this iterates over a copy."""
        return iter(list(self.by_name.values()))

    def of(self, role: Role) -> list[ReplicaSupervisor]:
        """Returns a role's workers by generation and number, in whatever order they were added."""
        workers = (worker for worker in self if worker.role == role)
        return sorted(workers, key=lambda w: (w.generation.number, len(w.name), w.name))

    def counts(self) -> dict[Role, int]:
        """Counts the replicas of the current generation."""
        return {role: sum(w.generation is self.current for w in self.of(role)) for role in ROLES}

    def beyond(self, replicas: Mapping[Role, int]) -> list[ReplicaSupervisor]:
        """Returns the workers that a cluster with these replicas would not have."""
        wanted = self.current.named(replicas)
        return [worker for worker in self if worker.name not in wanted]

    def placer(self, generation: Generation) -> Placer:
        other = self.other if generation is self.current else self.current
        return Placer(generation, self._nodes, other)

    async def add(self, wanted: Mapping[str, Role]) -> list[ReplicaSupervisor]:
        """Places the wanted workers that the cluster lacks, and returns them unstarted."""
        current = self.current
        async with self.placing:
            nodes = await self._nodes.refresh()
            current.placement = await self.placer(current).place(current.placement, wanted, nodes)
        added = self.enter(current, wanted)
        self._context.changed()
        return added

    def enter(self, generation: Generation, names: Iterable[str]) -> list[ReplicaSupervisor]:
        """Makes a supervisor for each of these placed workers that has none, and returns those."""
        added = [
            ReplicaSupervisor(*self._placed(generation, name), generation, self._context)
            for name in names
            if name not in self.by_name
        ]
        self.by_name |= {worker.name: worker for worker in added}
        return added

    async def load(self, workers: Sequence[ReplicaSupervisor], show: Callable[[str], None]) -> None:
        """Starts new workers, and tells `show` of each. Call `supervise` next."""
        loaded = []

        async def load(worker: ReplicaSupervisor) -> None:
            await worker.start()
            loaded.append(worker)
            show(f"Loading the model ({len(loaded)} of {len(workers)} workers done)")

        # Ray must see the largest shares first: see cluster/planning/node/gpu_assignment.py.
        await all_or_none(map(load, sorted(workers, key=lambda w: -w.plan.first.gpu_share)))
        # Of a replica's attention groups, the one with the smallest cache decides.
        reports = [
            (worker.plan.first, min(worker.reports_at_start, key=lambda r: r.capacity.tokens))
            for worker in workers
        ]
        measured = {plan.engine_id: r.capacity.tokens for plan, r in reports if plan.kv_budget}
        require_length(measured, {plan.engine_id: plan.spec for plan, _ in reports})
        self._state.warnings += [
            f"backend: {plan.spec.backend} cannot capture graphs, so {plan.engine_id} runs every"
            " step eagerly"
            for plan, report in reports
            if plan.spec.capture_sizes and not report.graphs
        ]

    def supervise(self, supervisor: ProcessSupervisor, has_started: bool = True) -> None:
        def may_restart() -> bool:
            return self.current.plan.resources.config.failover and self._state.phase != "starting"

        if has_started:
            supervisor.serve()
        self._supervising[supervisor] = self._tasks.create_task(supervisor.supervise(may_restart))

    def revive(self, workers: Iterable[ReplicaSupervisor], cause: str) -> None:
        """Has unstarted workers started as after a death, and does not wait for them."""
        for worker in workers:
            worker.status.detail = cause
            self.supervise(worker, has_started=False)
            worker.request_restart(None)

    async def restore(self, replicas: Mapping[Role, int], cause: str) -> None:
        """Revives the workers that the cluster lacks."""
        try:
            self.revive(await self.add(self.current.named(replicas)), cause)
        except ConfigError as error:
            log.error("the cluster goes on with fewer workers: %s", error)

    async def remove(self, workers: Sequence[ReplicaSupervisor]) -> None:
        """Ends these workers, if there are any, and then divides the cores among the rest."""
        await self.end(workers, {})
        async with self.placing:
            current, names = self.current, [worker.name for worker in workers]
            current.placement = release(current.plan, current.placement, names)
        await self._context.update_dispatcher()
        await self._context.pin()

    async def end(
        self,
        workers: Sequence[ReplicaSupervisor],
        successors: Mapping[ReplicaSupervisor, ReplicaSupervisor],
    ) -> None:
        """Moves their requests, and ends them. They keep their places."""
        tasks = [self._supervising.pop(worker) for worker in workers if worker in self._supervising]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for worker in workers:
            worker.status.state = "draining"  # They drain together, or requests would move twice.
        for worker in workers:
            await worker.retire()
            if successor := successors.get(worker):
                log.info("%s becomes %s", worker.name, successor.name)
                await successor.take_over(worker)
            await worker.end()
            del self.by_name[worker.name]
            self._context.changed()

    async def relocate(self, worker: ReplicaSupervisor) -> None:
        """Moves a replica to the nodes that answer. If they lack room, it stays where it is."""
        generation = worker.generation
        async with self.placing:
            others = [node for node in await self._nodes.refresh() if node.answers]
            wanted = generation.placement.roles
            without_it = release(generation.plan, generation.placement, [worker.name])
            with contextlib.suppress(ConfigError):
                placer = self.placer(generation)
                generation.placement = await placer.place(without_it, wanted, others)
                worker.move(*self._placed(generation, worker.name))
                hosts = ", ".join(node.address for node in worker.nodes.values())
                log.info("%s moves to %s", worker.name, hosts)

    async def pin(self) -> None:
        """Divides the cores anew, and then starts the spare processes that are missing."""
        await pin_cluster(self.current.placement, list(self), self._state)
        is_calm = not self.other and all(worker.status.state == "ready" for worker in self)
        if self.current.plan.resources.config.failover and is_calm:
            for node in self._nodes_for_spares:
                specs = (worker.plan.first.spec for worker in self if worker.node is node)
                imports = {module for spec in specs for module in spec.late_imports}
                self._context.spares.replenish(node, tuple(sorted(imports)))

    async def release_unused(self, generations: Collection[int]) -> None:
        """Frees the weights and spares that no worker needs, and other generations' logs."""
        await self._context.spares.keep_only(self._nodes_for_spares)
        for node in await self._nodes.refresh():
            parts = self.current.placement.parts_on(node.offer.node_id)
            weights = {part.spec.weights_name(rank) or "" for part in parts for rank in part.ranks}
            node.processes = {
                name: process
                for name, process in node.processes.items()
                if generation_of(name) in (None, *generations)
            }
            if node.is_in_use and node.answers:
                with contextlib.suppress(ClusterError):
                    await node.call(NodeAgent.release_unused, weights, generations)

    @property
    def _nodes_for_spares(self) -> set[Node]:
        return {worker.node for worker in self if worker.can_use_spare}

    def _placed(self, generation: Generation, name: str) -> tuple[ReplicaPlan, dict[str, Node]]:
        plan = generation.placement.replicas[name]
        return plan, {node_id: self._nodes.find(node_id) for node_id in plan.parts}
