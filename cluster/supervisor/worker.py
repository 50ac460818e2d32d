"""Keeping one worker running, on its host or on another if that one is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.host.node_agent import ModelOrder
from cluster.planning.placement import WORKER_CPUS, Assignment
from cluster.ray_runtime.actors import Actor, Bundles
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.state import WorkerStatus
from engine.config import TokenizerSource
from engine.protocol.address import Address
from engine.protocol.messages import Report
from router.config import WorkerEntry

_RANK_CPUS = 0.0001  # The least that Ray counts. It takes no empty bundle.


@dataclass(frozen=True)
class SupervisorContext:
    config: ClusterConfig
    model: ModelOrder
    secret: str
    tokenizer: TokenizerSource
    changed: Callable[[], None]
    tell_router: Callable[[], Awaitable[object]]
    relocate: Callable[["WorkerSupervisor"], Awaitable[None]]
    placing: (
        asyncio.Lock
    )  # Held until Ray has chosen a worker's GPU: see cluster/planning/gpu_assignment.py.
    pool_master: Address | None


class WorkerSupervisor(ProcessSupervisor):
    status: WorkerStatus

    def __init__(self, assignment: Assignment, around: SupervisorContext) -> None:
        settings = assignment.settings
        status = WorkerStatus(engine_id=settings.engine_id, role=settings.role)
        super().__init__(settings.engine_id, status, around.changed)
        self._around = around
        self.report_at_start: Report | None = None
        self.compute_threads: dict[str, list[int]] = {}  # By process name.
        self._bundles: Bundles | None = None
        self.answers_since: float | None = None
        self.move(assignment)

    @property
    def entry(self) -> WorkerEntry:
        status, transfer = self.status, self._around.config.kv_transfer
        address = Address(transfer.advertise_host or status.host, status.kv_port)
        entry = WorkerEntry(
            self.name, status.role, address, "starting", self.starts, status.restarts
        )
        if status.state in ("draining", "failed"):
            return replace(entry, state=status.state)
        return replace(entry, state="serving") if self.is_serving else entry

    def move(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.site: Node = assignment.site
        self.status.host = assignment.settings.address.host
        self.status.kv_port = assignment.settings.address.port

    async def end(self) -> None:
        self.status.rank_pids, self.compute_threads = [], {}
        await super().end()
        if self._bundles:
            await self._bundles.remove()
        self._bundles = None

    async def _load(self) -> None:
        around, self.answers_since = self._around, None
        if not (self.site.is_alive and self.site.answers):
            await around.relocate(self)
        site, settings = self.site, self.assignment.settings
        async with around.placing if self.assignment.gpu_share else asyncio.Lock():
            await self._start_ranks()
        async with site.fetching:
            folder = settings.engine.model.folder
            await site.call("require_weights", around.model, folder, timeout_s=None)
        if settings.kv_pool and around.pool_master:
            settings = replace(
                settings, kv_pool=replace(settings.kv_pool, master=around.pool_master)
            )
        rendezvous_file = await site.call("new_meeting", self.name)
        ranks = [
            replace(settings, secret=around.secret).for_rank(r, rendezvous_file)
            for r in range(len(self.actors))
        ]
        ranks[0] = replace(ranks[0], tokenizer=around.tokenizer)
        await all_or_none(map(Actor.load, self.actors.values(), ranks))
        self.report_at_start = await self.actors[self.name].call("report")
        for name, actor in self.actors.items():
            self.compute_threads[name] = list(await actor.call("compute_threads"))

    async def _start_ranks(self) -> None:
        site, role, share = self.site, self.status.role, self.assignment.gpu_share
        section = self._around.config.section(role)
        names = [self.name, *(f"{self.name}.{r}" for r in range(1, section.tensor_parallel_size))]
        # The first comes last: the others' old processes must be gone when its ports are tested.
        logs = {name: await site.call("prepare", name) for name in names[1:]}
        logs[self.name] = await site.call(
            "prepare", self.name, self.status.host, self.assignment.ports
        )
        # A worker's CPUs and resources are counted once, on its first rank.
        needs = [{"CPU": WORKER_CPUS, "GPU": share} | section.resources]
        needs += [{"CPU": _RANK_CPUS, "GPU": share}] * len(names[1:])
        self._bundles = Bundles(site.node_id, needs) if len(names) > 1 else None
        for rank, (name, need) in enumerate(zip(names, needs, strict=True)):
            place = (self._bundles, rank) if self._bundles else site.node_id
            resources = {} if rank else section.resources
            options = {"num_cpus": need["CPU"], "num_gpus": share, "resources": resources}
            self.actors[name] = Actor(name, role, place, logs[name], section.env, **options)
        found = [await self._adopt(actor) for actor in list(self.actors.values())]
        self.status.rank_pids, self.status.gpu_share = [pid for pid, _ in found], share
        self.status.gpu = ",".join(gpus or "" for _, gpus in found) if share else None
        self._changed()

    async def _leave(self) -> None:
        await self._around.tell_router()  # It moves the requests before it answers.
