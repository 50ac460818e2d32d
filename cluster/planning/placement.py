"""Which node each worker runs on. These are pure functions, and a Placement never changes.

Ports, cores, GPUs and memory all belong to a node, so each node is planned by itself.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cluster.config.schema import ClusterConfig
from cluster.planning.cpu_affinity import CpuAffinity
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.layout import NodeLayout, lay_out
from cluster.planning.node_facts import LOCAL_NODE, NodeFacts
from cluster.planning.slots import ROLES, Slots
from cluster.planning.workers import WorkerPlan, plan_workers
from engine.errors import ConfigError
from engine.protocol.messages import Role

# A worker asks Ray for this much CPU, which keeps it off nodes with none, such as KubeRay's heads.
WORKER_CPUS = 0.01
# A worker would rather join this many more of its own role than one of the other.
_MIXING_COST = 1.5
_ROUNDING = 1e-6


@dataclass(frozen=True)
class NodeOffer:
    """What Ray lists of a node."""

    node_id: str
    address: str
    resources: Mapping[str, float]


class FactsNeeded(Exception):
    """Workers would go to nodes whose facts were not given. Fetch those, and call again.

    So only the nodes that get a worker are asked for their facts, however large their Ray is.
    """

    def __init__(self, node_ids: list[str]) -> None:
        self.node_ids = node_ids


@dataclass(frozen=True)
class Placement:
    layouts: Mapping[str, NodeLayout]  # The keys are the ids of the nodes that have workers.
    workers: Mapping[str, WorkerPlan]  # The keys are engine ids.

    @classmethod
    def of(cls, plan: DeploymentPlan) -> "Placement":
        """Returns what `cluster up` has placed itself: all the workers on one node, or none."""
        layouts = {LOCAL_NODE: plan.resources.layout} if plan.resources.layout else {}
        return cls(layouts, {worker.engine_id: worker for worker in plan.workers})

    def node_id(self, engine_id: str) -> str:
        return next(key for key, layout in self.layouts.items() if engine_id in layout.assignments)

    def warnings(self) -> list[str]:
        layouts = self.layouts.values()
        return [f"{text} (on {each.facts.host})" for each in layouts for text in each.warnings]

    def affinity(self, engine_id: str) -> CpuAffinity:
        """Returns a worker's cores as they are now. They change as other workers come and go."""
        return self.layouts[self.node_id(engine_id)].assignments[engine_id].cpu


def place(
    plan: DeploymentPlan,
    current: Placement,
    wanted: Mapping[str, Role],
    offers: Sequence[NodeOffer],
    facts: Mapping[str, NodeFacts | str],
) -> Placement:
    """Adds all of the `wanted` workers that have no node yet, or raises ConfigError.

    In `facts`, a node that can run no worker has the reason instead.
    """
    config, transport = plan.resources.config, plan.resources.transport
    replicas = Counter(wanted.values())
    slots = {node_id: layout.slots for node_id, layout in current.layouts.items()}

    def plan_node(node_id: str, own_slots: Slots) -> tuple[NodeLayout, list[WorkerPlan]]:
        if isinstance(known := facts[node_id], str):
            raise ConfigError(known)
        layout = lay_out(config, transport, known, own_slots, current.layouts.get(node_id))
        return layout, plan_workers(config, transport, plan.checkpoint, layout, replicas)[0]

    def choose_node(role: Role, engine_id: str) -> str:
        refusals = []
        for offer in sorted(offers, key=lambda o: _crowding(slots.get(o.node_id, Slots()), role)):
            with_it = slots.get(offer.node_id, Slots()).adding(role, engine_id)
            if not _has_resources(config, offer, with_it):
                continue
            try:
                # A lone node is planned only with all its workers, so that errors count them all.
                if offer.node_id in facts and len(offers) > 1:
                    plan_node(offer.node_id, with_it)
                return offer.node_id
            except ConfigError as error:
                refusals.append(f"{error} (on {offer.address})")
        raise ConfigError(refusals[0] if refusals else _lack(config, role, offers))

    chosen = {}
    for engine_id in _in_turns({n: role for n, role in wanted.items() if n not in current.workers}):
        node_id = chosen[engine_id] = choose_node(wanted[engine_id], engine_id)
        slots[node_id] = slots.get(node_id, Slots()).adding(wanted[engine_id], engine_id)
    changed = list(dict.fromkeys(chosen.values()))
    if unknown := [node_id for node_id in changed if node_id not in facts]:
        raise FactsNeeded(unknown)
    layouts, workers = dict(current.layouts), dict(current.workers)
    for node_id in changed:
        layouts[node_id], planned = plan_node(node_id, slots[node_id])
        workers |= {worker.engine_id: worker for worker in planned if worker.engine_id in chosen}
    return Placement(layouts, workers)


def release(plan: DeploymentPlan, current: Placement, engine_ids: Iterable[str]) -> Placement:
    """Removes workers. Those that stay on their nodes get their cores, but not their ports."""
    config, transport = plan.resources.config, plan.resources.transport
    layouts, workers = dict(current.layouts), dict(current.workers)
    for engine_id in engine_ids:
        del workers[engine_id]
        layout = layouts[node_id := current.node_id(engine_id)]
        if (slots := layout.slots.without(engine_id)) == Slots():
            del layouts[node_id]
        else:
            layouts[node_id] = lay_out(config, transport, layout.facts, slots, layout)
    return Placement(layouts, workers)


def shortfall(config: ClusterConfig, offers: Sequence[NodeOffer]) -> str | None:
    """Says why these nodes' Ray resources cannot hold the file's workers, or returns None."""
    taken: dict[str, float] = {}  # Both roles may ask for the same resource.
    for role in ROLES:
        needs, replicas = _needs(config, role), config.section(role).replicas
        fitting = sum(
            min(
                int(offer.resources.get(name, 0) / each + _ROUNDING) for name, each in needs.items()
            )
            for offer in offers
        )
        taken |= {name: taken.get(name, 0) + each * replicas for name, each in needs.items()}
        if fitting < replicas or any(taken[n] - _ROUNDING > _total(offers, n) for n in taken):
            return _lack(config, role, offers)
    return None


def _in_turns(workers: Mapping[str, Role]) -> list[str]:
    """Alternates the roles, starting with decode, so that they take different nodes."""
    by_role = ([name for name in workers if workers[name] == role] for role in reversed(ROLES))
    return [name for turn in itertools.zip_longest(*by_role) for name in turn if name]


def _crowding(slots: Slots, role: Role) -> float:
    workers = sum(map(slots.count, ROLES))
    return workers + (_MIXING_COST if workers > slots.count(role) else 0)


def _needs(config: ClusterConfig, role: Role) -> dict[str, float]:
    return config.section(role).resources | {"CPU": WORKER_CPUS}


def _total(offers: Sequence[NodeOffer], resource: str) -> float:
    return sum(offer.resources.get(resource, 0) for offer in offers)


def _has_resources(config: ClusterConfig, offer: NodeOffer, slots: Slots) -> bool:
    left = dict(offer.resources)
    for role in ROLES:
        for name, each in _needs(config, role).items():
            left[name] = left.get(name, 0) - each * slots.count(role)
    return min(left.values()) > -_ROUNDING


def _lack(config: ClusterConfig, role: Role, offers: Sequence[NodeOffer]) -> str:
    needs = config.section(role).resources or {"CPU": WORKER_CPUS}
    wanted = ", ".join(f"{each:g} of {name}" for name, each in needs.items())
    offered = ", ".join(f"{_total(offers, name):g} of {name}" for name in needs)
    return (
        f"{role}.resources: each worker needs {wanted}, and no host has room for another."
        f" The cluster's {len(offers)} host{'s have' if len(offers) > 1 else ' has'} {offered}."
        " Add a host with `cluster join --resources`, or lower it"
    )
