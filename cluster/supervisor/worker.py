"""The supervisor of one worker, which runs it on its node, or on another if that one is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cluster.host.node_agent import NodeAgent
from cluster.planning.cpu_affinity import CpuAffinity
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.placement import WORKER_CPUS
from cluster.planning.settings import StartupInfo, rank_settings
from cluster.planning.workers import WorkerPlan
from cluster.ray_runtime.actors import Actor, PlacementGroup, RankService
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.state import ClusterError, WorkerStatus
from engine.protocol.address import Address
from engine.protocol.messages import Report
from engine.worker.cpu_yielding import DecodeRank, SharedCpus
from router.config import WorkerEntry, WorkerPhase

_RANK_CPUS = 0.0001  # Ray takes no empty bundle, and this is the least that it counts.
_SHARE_CPUS_S = 0.5  # A frozen rank is not waited for. It gets the call when it runs again.


@dataclass(frozen=True)
class SupervisorContext:
    """What the supervisors of all of a cluster's workers share."""

    deployment: DeploymentPlan
    startup: StartupInfo
    weight_digests: dict[str, str] | None  # A hub model has none.
    changed: Callable[[], None]
    update_router: Callable[[], Awaitable[object]]
    relocate: Callable[["WorkerSupervisor"], Awaitable[None]]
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

    async def pin(self, affinity: CpuAffinity, decode_ranks: tuple[DecodeRank, ...]) -> None:
        """`decode_ranks` are those of this worker's node. Prefill steps on a CPU yield to them."""
        yields = self.plan.role == "prefill" and not self.plan.gpu_share
        shared = SharedCpus(affinity.cpus + affinity.spare_cpus, decode_ranks)
        self.status.cpus = affinity.cpus
        for name in list(self.step_threads):
            # This comes first, or the steps could return to the CPUs that they had before.
            if yields and (actor := self.actors.get(name)):
                with contextlib.suppress(ClusterError, TimeoutError):
                    async with asyncio.timeout(_SHARE_CPUS_S):
                        await actor.call(RankService.share_cpus, shared)
            with contextlib.suppress(ClusterError):
                await self.node.call(NodeAgent.pin, name, affinity.cpus)

    async def end(self) -> None:
        self.status.rank_pids, self.step_threads = [], {}
        await super().end()
        if self._group:
            await self._group.remove()
        self._group = None

    async def _load(self) -> None:
        context, self.answers_since = self._context, None
        if not (self.node.is_alive and self.node.answers):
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
        ranks = rank_settings(context.deployment, self.plan, context.startup, rendezvous_file)
        await all_or_none(
            actor.load(settings)
            for actor, settings in zip(self.actors.values(), ranks, strict=True)
        )
        self.report_at_start = await self.actors[self.name].call(RankService.report)
        for name, actor in self.actors.items():
            self.step_threads[name] = await actor.call(RankService.step_thread)

    async def _start_ranks(self) -> None:
        node, plan, share = self.node, self.plan, self.plan.gpu_share
        section = self._config.section(plan.role)
        names = [self.name, *(f"{self.name}.{rank}" for rank in range(1, plan.spec.ranks))]
        logs = {name: await node.call(NodeAgent.prepare, name) for name in names}
        ports = plan.assignment.ports
        await node.call(NodeAgent.check_ports, plan.host, plan.spec.transport, ports)
        # A worker's CPUs and resources are counted once, on its first rank.
        needs = [{"CPU": WORKER_CPUS, "GPU": share} | section.resources]
        needs += [{"CPU": _RANK_CPUS, "GPU": share} for _ in names[1:]]
        self._group = PlacementGroup(node.ray_id, needs) if len(names) > 1 else None
        for rank, (name, need) in enumerate(zip(names, needs, strict=True)):
            place = (self._group, rank) if self._group else node.ray_id
            resources = {} if rank else section.resources
            options = {"num_cpus": need["CPU"], "num_gpus": share, "resources": resources}
            self.actors[name] = Actor(name, plan.role, place, logs[name], section.env, **options)
        found = [await self._adopt(actor) for actor in list(self.actors.values())]
        self.status.rank_pids, self.status.gpu_share = [pid for pid, _ in found], share
        self.status.gpu = ",".join(gpus or "" for _, gpus in found) if share else None
        self._changed()

    async def _leave(self) -> None:
        await self._context.update_router()  # The router moves the requests before it answers.
