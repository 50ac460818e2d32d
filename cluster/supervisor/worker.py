"""The supervisor of one worker, which runs it on its node, or on another if that one is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from cluster.config.values import PortRange
from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.placement import WORKER_CPUS
from cluster.planning.settings import StartupInfo, rank_settings
from cluster.planning.workers import WorkerPlan
from cluster.ray_runtime.actors import Actor, PlacementGroup, RankService
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.spares import SpareProcesses
from cluster.supervisor.state import ClusterError, WorkerStatus
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import Report
from engine.worker.cpu_yielding import SharedCpus
from router.config import WorkerEntry, WorkerPhase

_RANK_CPUS = 0.0001  # Ray takes no empty bundle, and this is the least that it counts.
_SHARE_CPUS_S = 0.5  # A frozen rank is not waited for. It gets the call when it runs again.
_STOP_S = 10  # A rank that takes longer to stop serving does not keep its process.


@dataclass(frozen=True)
class SupervisorContext:
    """What the supervisors of all of a cluster's workers share."""

    deployment: DeploymentPlan
    startup: StartupInfo
    weight_digests: dict[str, str] | None  # A hub model has none.
    changed: Callable[[], None]
    update_router: Callable[[], Awaitable[object]]
    relocate: Callable[["WorkerSupervisor"], Awaitable[None]]
    spares: SpareProcesses
    # A worker holds this until Ray has chosen its GPUs: see cluster/planning/gpu_assignment.py.
    assigning_gpus: asyncio.Lock = field(default_factory=asyncio.Lock)


class WorkerSupervisor(ProcessSupervisor):
    status: WorkerStatus

    def __init__(self, plan: WorkerPlan, node: Node, context: SupervisorContext) -> None:
        status = WorkerStatus(engine_id=plan.engine_id, role=plan.role)
        super().__init__(plan.engine_id, status, context.changed)
        self._context, self._config = context, context.deployment.resources.config
        self.report_at_start: Report | None = None
        self.answers_since: float | None = None  # The router first heard from it at this time.
        self.step_threads: dict[str, int] = {}  # The keys are process names.
        self._group: PlacementGroup | None = None
        self._inherited: list[Actor] = []  # Its next start takes these, one for each rank.
        self._transport_ports: PortRange | None = None  # Its processes have used these before.
        self.move(plan, node)

    @property
    def entry(self) -> WorkerEntry:
        """Returns what the router is told of this worker."""
        status, host = self.status, self._config.kv_transfer.advertise_host or self.plan.host
        state: WorkerPhase = "serving" if self.is_serving else "starting"
        return WorkerEntry(
            engine_id=self.name,
            role=status.role,
            address=Address(host, status.kv_port),
            state=status.state if status.state in ("draining", "failed") else state,
            starts=self.starts,
            restarts=status.restarts,
        )

    def move(self, plan: WorkerPlan, node: Node) -> None:
        self.plan, self.node = plan, node
        self.status.host, self.status.kv_port = plan.host, plan.address.port

    @property
    def can_use_spare(self) -> bool:
        """A spare process has none of what Ray gives a process only at its start."""
        section, plan = self._config.section(self.plan.role), self.plan
        return plan.spec.ranks == 1 and not (plan.gpu_share or section.env or section.resources)

    async def take_over(self, other: "WorkerSupervisor") -> None:
        """Takes the processes of a retired worker, with their weights, if they stop serving."""
        if other._serving:
            other._serving.cancel()
        with contextlib.suppress(ClusterError, ConfigError, TimeoutError):
            async with asyncio.timeout(_STOP_S):
                # The first rank stops first, since its last step needs the others.
                for actor in other.actors.values():
                    await actor.call(RankService.stop_and_wait)
            for name in other.actors:
                await other.node.disown(name)
            self._inherited, self._group = list(other.actors.values()), other._group
            other.actors, other._group = {}, None
            # Mooncake reads its range once, so a process keeps the range of its first role.
            self._transport_ports = other._transport_ports or other.plan.assignment.ports.transport

    async def pin(self, ranks: Sequence[SharedCpus]) -> None:
        self.status.cpus = ranks[0].cpus
        for name, shared in zip(list(self.step_threads), ranks, strict=False):
            # This comes first, or the steps could return to the CPUs that they had before.
            if not self.plan.gpu_share and (actor := self.actors.get(name)):
                with contextlib.suppress(ClusterError, TimeoutError):
                    async with asyncio.timeout(_SHARE_CPUS_S):
                        await actor.call(RankService.share_cpus, shared)
            with contextlib.suppress(ClusterError):
                await self.node.call(NodeAgent.pin, name, shared.cpus)

    async def end(self) -> None:
        self.status.rank_pids, self.step_threads = [], {}
        self._transport_ports = None
        while self._inherited:
            await self._inherited.pop().kill()
        await super().end()
        if self._group:
            await self._group.remove()
        self._group = None

    async def _load(self) -> None:
        context, self.answers_since = self._context, None
        if not (self.node.is_alive and self.node.answers):
            if self._inherited:  # Those processes cannot come along.
                await self.end()
            await context.relocate(self)
        async with context.assigning_gpus if self.plan.gpu_share else contextlib.nullcontext():
            await self._start_ranks()
        if folder := self.plan.spec.model.folder:
            model, digests = self._config.model, context.weight_digests
            async with self.node.fetching:
                await self.node.call(
                    NodeAgent.require_weights, model, folder, digests, timeout_s=None
                )
        rendezvous_file = await self.node.call(NodeAgent.new_rendezvous_file, self.name)
        weights_files = [
            await self.node.call(NodeAgent.shared_file, f"weights-{key}-{rank}")
            for rank in range(self.plan.spec.ranks)
            if (key := self.plan.spec.weights_key)
        ]
        ranks = rank_settings(
            context.deployment,
            self.plan,
            context.startup,
            rendezvous_file,
            weights_files,
            self._transport_ports,
        )
        await all_or_none(
            actor.load(settings)
            for actor, settings in zip(self.actors.values(), ranks, strict=True)
        )
        self.report_at_start = await self.actors[self.name].call(RankService.report)
        for name, actor in self.actors.items():
            self.step_threads[name] = await actor.call(RankService.step_thread)

    async def _start_ranks(self) -> None:
        node, plan, share = self.node, self.plan, self.plan.gpu_share
        names = [self.name, *(f"{self.name}.{rank}" for rank in range(1, plan.spec.ranks))]
        logs = {name: await node.call(NodeAgent.prepare, name) for name in names}
        ports = plan.assignment.ports
        await node.call(NodeAgent.check_ports, plan.host, plan.spec.transport, ports)
        if not self._inherited and self.can_use_spare:
            self._inherited = await self._context.spares.take(node)
        if self._inherited:
            self.actors, self._inherited = dict(zip(names, self._inherited, strict=True)), []
            for name, actor in list(self.actors.items()):
                await actor.become(name, plan.role, logs[name])
        else:
            self._create_actors(logs)
        found = [await self._adopt(actor) for actor in list(self.actors.values())]
        self.status.rank_pids, self.status.gpu_share = [pid for pid, _ in found], share
        self.status.gpu = ",".join(gpus or "" for _, gpus in found) if share else None
        self._changed()

    def _create_actors(self, logs: dict[str, str]) -> None:
        """`logs` has each rank's log, by its process name."""
        node, plan, share, names = self.node, self.plan, self.plan.gpu_share, list(logs)
        section = self._config.section(plan.role)
        # A worker's CPUs and resources are counted once, on its first rank.
        needs = [{"CPU": WORKER_CPUS, "GPU": share} | section.resources]
        needs += [{"CPU": _RANK_CPUS, "GPU": share} for _ in names[1:]]
        self._group = PlacementGroup(node.ray_id, needs) if len(names) > 1 else None
        for rank, (name, need) in enumerate(zip(names, needs, strict=True)):
            place = (self._group, rank) if self._group else node.ray_id
            resources = {} if rank else section.resources
            options = {"num_cpus": need["CPU"], "num_gpus": share, "resources": resources}
            self.actors[name] = Actor(name, plan.role, place, logs[name], section.env, **options)

    async def _leave(self) -> None:
        await self._context.update_router()  # The router moves the requests before it answers.
