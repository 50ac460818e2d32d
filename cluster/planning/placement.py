"""Which host each worker runs on, and its settings there.

A host is planned as if it were a cluster of its own workers alone, so ports, cores, GPUs and
memory are all per host. A running worker's ports and share of a GPU never change.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.host.node_agent import ModelOrder
from cluster.planning.cpu_affinity import CpuAffinity
from cluster.planning.deployment import ResourcePlan
from cluster.planning.ports import WorkerPorts, ports_for_more
from cluster.ray_runtime.nodes import Node, Unreachable
from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.protocol.messages import Role

ROLES: tuple[Role, ...] = ("prefill", "decode")
# What a worker asks Ray for. It keeps workers off nodes with no CPUs, such as KubeRay's heads.
WORKER_CPUS = 0.01
# A worker would rather join this many more of its own role than one of the other.
_MIXING_COST = 1.5


@dataclass(frozen=True)
class Assignment:
    site: Node
    settings: WorkerSettings
    ports: WorkerPorts
    gpu_share: float


@dataclass
class _HostPlan:
    # A worker's place in its list is its place in the host's plan. None: one has left that place.
    slots: dict[Role, list[str | None]] = field(default_factory=lambda: {r: [] for r in ROLES})
    resources: ResourcePlan | None = None
    workers: dict[str, WorkerSettings] = field(default_factory=dict)

    def count(self, role: Role) -> int:
        return sum(name is not None for name in self.slots[role])

    def index(self, name: str) -> int:
        return [*self.slots["prefill"], *self.slots["decode"]].index(name)


class Placement:
    def __init__(self, config: ClusterConfig, transport: str, model: ModelOrder) -> None:
        self.config = config
        self._transport, self._model = transport, model
        self._hosts: dict[Node, _HostPlan] = {}
        # The ports and the share of a GPU that each worker of a role has on a host.
        self._fixed: dict[tuple[Node, Role], tuple[int, float | None]] = {}

    def resources(self, site: Node) -> ResourcePlan | None:
        return self._hosts[site].resources if site in self._hosts else None

    def warnings(self) -> list[str]:
        resource_plans = [
            (site, host.resources) for site, host in self._hosts.items() if host.resources
        ]
        return [
            f"{text} (on {s.address})"
            for s, resources in resource_plans
            for text in resources.warnings
        ]

    def seat(self, site: Node, name: str) -> CpuAffinity:
        host = self._hosts[site]
        assert host.resources is not None
        return host.resources.seats[host.index(name)]

    async def assign(
        self, wanted: dict[Role, list[str]], totals: dict[Role, int], sites: Sequence[Node]
    ) -> dict[str, Assignment]:
        """Places all of the wanted workers, or none. `totals` are the replicas with them."""
        hosts, chosen = dict(self._hosts), {}
        # In turns, so that the roles take different hosts.
        turns = itertools.zip_longest(*([(r, name) for name in wanted[r]] for r in reversed(ROLES)))
        for role, name in filter(None, itertools.chain(*turns)):
            site, hosts[site] = await self._choose(role, name, hosts, sites)
            chosen[name] = site
        self._hosts = hosts
        return {name: self._settle(name, site, totals) for name, site in chosen.items()}

    def release(self, site: Node, name: str) -> None:
        """Its place stays free for the next worker, and its cores stay idle until then."""
        host = self._hosts[site]
        for role, slots in host.slots.items():
            slots[:] = [None if other == name else other for other in slots]
            if not host.count(role):
                self._fixed.pop((site, role), None)

    async def replan(self, site: Node) -> None:
        """After workers have left, the others get their cores."""
        host = self._hosts[site]
        if any(map(host.count, ROLES)):
            self._hosts[site] = await self._plan(site, host.slots)

    def shortfall(self, sites: Sequence[Node]) -> str | None:
        """Why these hosts' resources cannot hold the file's workers."""
        taken: dict[str, float] = {}  # The roles may ask for the same resource.
        for role in ROLES:
            section = self.config.section(role)
            needs = section.resources | {"CPU": WORKER_CPUS}
            room = sum(
                min(int(s.resources.get(n, 0) / x + 1e-6) for n, x in needs.items()) for s in sites
            )
            taken |= {n: taken.get(n, 0) + x * section.replicas for n, x in needs.items()}
            is_overdrawn = any(
                x - 1e-6 > sum(s.resources.get(n, 0) for s in sites) for n, x in taken.items()
            )
            if room < section.replicas or is_overdrawn:
                return self._lack(role, sites)
        return None

    async def _choose(
        self, role: Role, name: str, hosts: dict[Node, _HostPlan], sites: Sequence[Node]
    ) -> tuple[Node, _HostPlan]:
        def crowding(site: Node) -> float:
            host = hosts.get(site, _HostPlan())
            workers = sum(map(host.count, ROLES))
            return workers + (_MIXING_COST if workers > host.count(role) else 0)

        refusals = []
        for site in sorted(sites, key=crowding):
            slots = {r: list(names) for r, names in hosts.get(site, _HostPlan()).slots.items()}
            place = [*slots[role], None].index(None)
            slots[role][place : place + 1] = [name]
            if self._has_resources(site, slots):
                try:
                    return site, await self._plan(site, slots)
                except (ConfigError, Unreachable) as error:
                    refusals.append(
                        f"{error} (on {site.address})" if len(sites) > 1 else str(error)
                    )
        raise ConfigError(refusals[0] if refusals else self._lack(role, sites))

    def _has_resources(self, site: Node, slots: dict[Role, list[str | None]]) -> bool:
        left = dict(site.resources)
        for role, names in slots.items():
            for name, amount in (
                self.config.section(role).resources | {"CPU": WORKER_CPUS}
            ).items():
                left[name] = left.get(name, 0) - amount * len(list(filter(None, names)))
        return min(left.values()) > -1e-6

    def _lack(self, role: Role, sites: Sequence[Node]) -> str:
        needs = self.config.section(role).resources or {"CPU": WORKER_CPUS}
        wanted = ", ".join(f"{amount:g} of {name}" for name, amount in needs.items())
        offered = ", ".join(f"{sum(s.resources.get(n, 0) for s in sites):g} of {n}" for n in needs)
        return (
            f"{role}.resources: each worker needs {wanted}, and no host has room for another."
            f" The cluster's {len(sites)} host{'s have' if len(sites) > 1 else ' has'} {offered}."
            " Add a host with `cluster join --resources`, or lower it"
        )

    async def _plan(self, site: Node, slots: dict[Role, list[str | None]]) -> _HostPlan:
        config, host = self.config, _HostPlan({role: list(slots[role]) for role in ROLES})
        for role, names in host.slots.items():
            while names and names[-1] is None:
                names.pop()
            section = replace(self.config.section(role), replicas=len(names))
            if (fixed := self._fixed.get((site, role))) and names:
                kv_port = ports_for_more(role, section, fixed[0], config.kv_pool.size is not None)
                section = replace(section, kv_port=kv_port, gpus=fixed[1])
            config = replace(config, **{role: section})
        if config.ray.spans_hosts:
            config = replace(config, kv_transfer=replace(config.kv_transfer, host=site.address))
        arguments = config, self._transport, self._model
        host.resources, workers = await site.call("plan", *arguments, timeout_s=60)
        names = [*host.slots["prefill"], *host.slots["decode"]]
        host.workers = {name: worker for name, worker in zip(names, workers, strict=True) if name}
        return host

    def _settle(self, name: str, site: Node, totals: dict[Role, int]) -> Assignment:
        host = self._hosts[site]
        resources, worker = host.resources, host.workers[name]
        assert resources is not None
        ports = resources.ports[host.index(name)]
        share = resources.gpus.seats[host.index(name)].share if resources.gpus else None
        self._fixed[site, worker.role] = len(ports.share.ports), share
        # At least one, because `cluster scale` may add some later.
        peers = max(1, sum(totals.values()) - totals[worker.role])
        worker = replace(worker, engine_id=name, transfer=replace(worker.transfer, peers=peers))
        return Assignment(site, worker, ports, share or 0)
