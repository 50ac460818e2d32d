"""Keeping one worker running, on its host or on another if that one is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from cluster.actors import Actor
from cluster.agent import ModelOrder
from cluster.config import ClusterConfig
from cluster.keeper import Keeper
from cluster.placement import WORKER_CPUS, Assignment
from cluster.sites import Site
from cluster.state import WorkerStatus
from engine.address import Address
from engine.messages import Report
from engine.settings import TokenizerSource
from router.settings import WorkerEntry


@dataclass(frozen=True)
class Surroundings:
    config: ClusterConfig
    model: ModelOrder
    secret: str
    tokenizer: TokenizerSource
    changed: Callable[[], None]
    tell_router: Callable[[], Awaitable[object]]
    relocate: Callable[["WorkerKeeper"], Awaitable[None]]
    placing: asyncio.Lock  # Held until Ray has chosen a worker's card: see cluster/gpus.py.


class WorkerKeeper(Keeper):
    status: WorkerStatus

    def __init__(self, assignment: Assignment, around: Surroundings) -> None:
        settings = assignment.settings
        status = WorkerStatus(engine_id=settings.engine_id, role=settings.role)
        super().__init__(settings.engine_id, status, around.changed)
        self._around = around
        self.report_at_start: Report | None = None
        self.compute_threads: list[int] = []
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
        self.site: Site = assignment.site
        self.status.host = assignment.settings.address.host
        self.status.kv_port = assignment.settings.address.port

    async def _load(self) -> None:
        around, self.answers_since = self._around, None
        if not (self.site.is_alive and self.site.answers):
            await around.relocate(self)
        site, settings, share = self.site, self.assignment.settings, self.assignment.gpu_share
        section = around.config.section(settings.role)
        async with around.placing if share else asyncio.Lock():
            log_path = await site.call(
                "prepare", self.name, self.status.host, self.assignment.ports
            )
            needs = {"num_cpus": WORKER_CPUS, "num_gpus": share, "resources": section.resources}
            actor = Actor(self.name, settings.role, site.node_id, log_path, section.env, **needs)
            cards = await self._adopt(actor)
        self.status.gpu, self.status.gpu_share = cards if share else None, share
        folder = settings.engine.model.folder
        async with site.fetching:
            await site.call("require_weights", around.model, folder, timeout_s=None)
        await actor.load(replace(settings, secret=around.secret, tokenizer=around.tokenizer))
        self.report_at_start = await actor.call("report")
        self.compute_threads = list(await actor.call("compute_threads"))

    async def _leave(self) -> None:
        await self._around.tell_router()  # It moves the requests before it answers.
