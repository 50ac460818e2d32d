"""The supervisor of one replica, which runs all of its ranks, and moves them if a node is lost.

The ranks wait for each other in collectives, so the end or the silence of any one restarts all.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cluster.config.values import PortRange
from cluster.host.node_agent import NodeAgent
from cluster.planning.model.weight_sources import weight_sources
from cluster.planning.offers import rank_needs
from cluster.planning.replicas import PartPlan, ReplicaPlan, process_name
from cluster.planning.roles import Meeting
from cluster.planning.settings import StartupInfo, rank_settings
from cluster.ray_runtime.actors import Actor, PlacementGroup, RankService
from cluster.ray_runtime.detached import Detached
from cluster.ray_runtime.nodes import Node, Unreachable
from cluster.supervisor.restarts import ProcessSupervisor, all_or_none
from cluster.supervisor.state import ClusterError, GroupStatus, WorkerStatus
from cluster.supervisor.takeover.records import ProcessRecord
from cluster.supervisor.workers.generation import Generation
from cluster.supervisor.workers.spares import SpareProcesses
from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import Report
from engine.worker.cpu_yielding import SharedCpus
from router.config import WorkerEntry, WorkerPhase

_SHARE_CPUS_S = 0.5  # A frozen rank is not waited for. It gets the call when it runs again.
_STOP_S = 10  # A rank that takes longer to stop serving does not keep its process.


@dataclass(frozen=True)
class SupervisorContext:
    """What the supervisors of all of a cluster's replicas share."""

    secret: str
    store_master: Address | None
    changed: Callable[[], None]
    update_dispatcher: Callable[[], Awaitable[object]]
    pin: Callable[[], Awaitable[None]]
    relocate: Callable[["ReplicaSupervisor"], Awaitable[None]]
    spares: SpareProcesses
    # A replica holds this until Ray has chosen its GPUs: see planning/node/gpu_assignment.py.
    assigning_gpus: asyncio.Lock = field(default_factory=asyncio.Lock)


class _ReplicaDetails(msgspec.Struct, frozen=True):
    group: str  # Ray knows the placement group by this name. It is empty if there is none.
    step_threads: dict[str, int]
    transport_ports: PortRange | None


class ReplicaSupervisor(ProcessSupervisor):
    status: WorkerStatus

    def __init__(
        self,
        plan: ReplicaPlan,
        nodes: Mapping[str, Node],
        generation: Generation,
        context: SupervisorContext,
    ) -> None:
        """`nodes` has the node of each of the plan's parts."""
        self.role = plan.first.role
        status = WorkerStatus(engine_id=plan.first.engine_id, role=self.role)
        super().__init__(status.engine_id, status, context.changed)
        self.generation, self._context = generation, context
        self._config = generation.plan.resources.config
        self.reports_at_start: list[Report] = []  # Each attention group has one.
        self.answers_since: float | None = None  # The router first heard all groups at this time.
        self.step_threads: dict[str, int] = {}  # The keys are process names.
        self._group: PlacementGroup | None = None
        self._inherited: list[Actor] = []  # Its next start takes these, one for each rank.
        self._transport_ports: PortRange | None = None  # Its processes have used these before.
        self.move(plan, nodes)

    @property
    def entries(self) -> list[WorkerEntry]:
        """Returns what the dispatcher is told. Each attention group is a worker to it."""
        status, advertised = self.status, self._config.kv_transfer.advertise_host
        state: WorkerPhase = "serving" if self.is_serving else "starting"
        return [
            WorkerEntry(
                engine_id=group.engine_id,
                role=status.role,
                address=Address(advertised or group.host, group.kv_port),
                state=status.state if status.state in ("draining", "failed") else state,
                starts=self.starts,
                restarts=status.restarts,
                replica=self.name,
                generation=self.generation.number,
                model_version=self.generation.model_version,
            )
            for group in status.groups
        ]

    def move(self, plan: ReplicaPlan, nodes: Mapping[str, Node]) -> None:
        self.plan, self.nodes, self.node = plan, nodes, nodes[next(iter(plan.parts))]
        at = {rank: node_id for node_id, part in plan.parts.items() for rank in part.ranks}
        # The keys are process names, in the ranks' order, and the values are node ids.
        self._ranks = {process_name(plan.first, rank): at[rank] for rank in sorted(at)}
        status, addresses = self.status, plan.addresses
        status.host, status.kv_port = addresses[0].host, addresses[0].port
        status.rank_hosts = [address.host for address in addresses]
        leaders = list(zip(self._ranks, addresses, strict=True))[:: plan.first.spec.ranks]
        status.groups = [GroupStatus(name, each.host, each.port) for name, each in leaders]

    def node_of(self, name: str) -> Node:
        return self.nodes[self._ranks[name]] if name in self._ranks else self.node

    def processes_on(self, node_id: str) -> list[str]:
        return [name for name, at in self._ranks.items() if at == node_id]

    @property
    def can_use_spare(self) -> bool:
        """A spare process has none of what Ray gives a process only at its start."""
        section, share = self._config.section(self.role), self.plan.first.gpu_share
        return len(self._ranks) == 1 and not (share or section.env or section.resources)

    def record(self) -> ProcessRecord:
        group = self._group.ray_name if self._group else ""
        details = _ReplicaDetails(group, self.step_threads, self._transport_ports)
        return msgspec.structs.replace(super().record(), details=msgspec.to_builtins(details))

    def adopt(self, record: ProcessRecord, detached: Detached) -> None:
        super().adopt(record, detached)
        if self.actors:
            details = msgspec.convert(record.details, _ReplicaDetails)
            self._group = detached.groups.pop(details.group, None)
            self.step_threads, self._transport_ports = details.step_threads, details.transport_ports

    async def take_over(self, other: "ReplicaSupervisor") -> None:
        """Takes the processes of a retired replica on this node, with their weights."""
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
            ports = other.plan.first.assignment.ports
            self._transport_ports = other._transport_ports or ports.transport

    async def pin(self, name: str, shared: SharedCpus) -> None:
        """Gives one rank its CPUs."""
        if name == self.status.groups[0].engine_id:
            self.status.cpus = shared.cpus
        # This comes first, or the steps could return to the CPUs that they had before.
        if not self.plan.first.gpu_share and (actor := self.actors.get(name)):
            with contextlib.suppress(ClusterError, TimeoutError):
                async with asyncio.timeout(_SHARE_CPUS_S):
                    await actor.call(RankService.share_cpus, shared)
                    if shared.table_file:
                        await actor.keep_core_table(shared.table_file)
        with contextlib.suppress(ClusterError):
            await self.node_of(name).call(NodeAgent.pin, name, shared.cpus)

    async def end(self) -> None:
        self._show_pids([])
        self.step_threads, self._transport_ports = {}, None
        while self._inherited:
            await self._inherited.pop().kill()
        await super().end()
        if self._group:
            await self._group.remove()
        self._group = None

    async def _load(self) -> None:
        context, self.answers_since = self._context, None
        if any(not (node.is_alive and node.answers) for node in self.nodes.values()):
            await self._leave_lost_nodes()
        async with (
            context.assigning_gpus if self.plan.first.gpu_share else contextlib.nullcontext()
        ):
            await self._start_ranks()
        rendezvous_file = await self.node.call(NodeAgent.new_rendezvous_file, self.name)
        meeting = self.plan.meeting(secrets.token_hex(8), rendezvous_file)
        await all_or_none(self._load_part(node_id, meeting) for node_id in self.plan.parts)
        leaders = (self.actors[group.engine_id] for group in self.status.groups)
        self.reports_at_start = [await actor.ask(RankService.report) for actor in leaders]
        for name, actor in self.actors.items():
            self.step_threads[name] = await actor.ask(RankService.step_thread)

    async def _leave_lost_nodes(self) -> None:
        if self._inherited:  # Those processes cannot come along.
            await self.end()
        if len(self.nodes) > 1:
            # An old rank on a silent host would reach the new ones once its link is back. So this
            # waits until the host answers, or until Ray has given it up, which ends its processes.
            for name in self._ranks:
                if (node := self.node_of(name)).is_alive:
                    await node.call(NodeAgent.require_ended, name)
            if all(node.is_alive for node in self.nodes.values()):
                return
        await self._context.relocate(self)
        if lost := [node.address for node in self.nodes.values() if not node.is_alive]:
            raise Unreachable(f"its host {lost[0]} is gone, and no other has room")

    async def _start_ranks(self) -> None:
        # No new rank starts until the old ones have ended on every node.
        logs = {n: await self.node_of(n).call(NodeAgent.prepare, n) for n in self._ranks}
        for node_id, part in self.plan.parts.items():
            ports, transport = part.assignment.ports, part.spec.transport
            await self.nodes[node_id].call(NodeAgent.check_ports, part.host, transport, ports)
        if not self._inherited and self.can_use_spare:
            self._inherited = await self._context.spares.take(self.node)
        if self._inherited:
            self.actors, self._inherited = dict(zip(logs, self._inherited, strict=True)), []
            for name, actor in list(self.actors.items()):
                await actor.become(name, self.role, logs[name])
        else:
            self._create_actors(logs)
        found = [await self._register(actor) for actor in list(self.actors.values())]
        self._show_pids([pid for pid, _ in found])
        share = self.status.gpu_share = self.plan.first.gpu_share
        self.status.gpu = ",".join(gpu or "" for _, gpu in found) if share else None
        self._changed()

    def _create_actors(self, logs: dict[str, str]) -> None:
        """`logs` has each rank's log, by its process name."""
        resources, share = rank_needs(self._config, self.role), self.plan.first.gpu_share
        environment = self._config.section(self.role).env
        ray_ids = [self.node_of(name).ray_id for name in logs]
        if len(logs) > 1:
            self._group = PlacementGroup(ray_ids, resources | {"GPU": share})
        options: dict[str, Any] = {"num_cpus": resources.pop("CPU"), "num_gpus": share}
        options["resources"] = resources
        imports = self.plan.first.spec.late_imports
        for rank, (name, log) in enumerate(logs.items()):
            place = (self._group, rank) if self._group else ray_ids[rank]
            part = self.plan.parts[self._ranks[name]]
            peer_gpus = part.host_gpus if part.spec.reads_other_gpus else ()
            self.actors[name] = Actor(
                name, self.role, place, log, environment, peer_gpus, imports, **options
            )

    async def _load_part(self, node_id: str, meeting: Meeting) -> None:
        ranks = await self._prepare_part(self.plan.parts[node_id], self.nodes[node_id], meeting)
        names = self.processes_on(node_id)
        await all_or_none(
            self.actors[name].load(settings) for name, settings in zip(names, ranks, strict=True)
        )

    async def _prepare_part(
        self, part: PartPlan, node: Node, meeting: Meeting
    ) -> list[WorkerSettings]:
        """Has the node fetch and verify the weights, and returns the settings of its ranks."""
        context, generation = self._context, self.generation
        for source in weight_sources(self._config.model, part.spec.model):
            digests = generation.weight_digests.get(source.name)
            async with node.fetching:
                await node.call(NodeAgent.require_weights, source, digests, timeout_s=None)
        weights_files = [
            await node.call(NodeAgent.shared_file, name)
            for name in map(part.spec.weights_name, part.ranks)
            if name
        ]
        startup = StartupInfo(
            context.secret, generation.tokenizer, context.store_master, generation.number
        )
        return rank_settings(
            generation.plan, part, startup, meeting, weights_files, self._transport_ports
        )

    def _show_pids(self, pids: list[int]) -> None:
        self.status.rank_pids = pids
        for index, group in enumerate(self.status.groups):
            group.pid = pids[index * self.plan.first.spec.ranks] if pids else None

    async def _leave(self) -> None:
        await self._context.update_dispatcher()  # It moves the requests before it answers.
