"""Which nodes each replica runs on. These are pure functions, and a Placement never changes.

Ports, cores, GPUs and memory all belong to a node, so each node is planned by itself. A replica
goes to one node if it fits there. Otherwise its attention groups are spread over the nodes with
the most room, and only the groups that then fit nowhere are split.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from cluster.config.schema import ClusterConfig
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node.cpu_affinity import CpuAffinity
from cluster.planning.node.facts import LOCAL_NODE, NodeFacts
from cluster.planning.node.layout import NodeLayout, lay_out
from cluster.planning.node.slots import ROLES, Part, Slots
from cluster.planning.offers import NodeOffer, describe_lack, free_ranks
from cluster.planning.replicas import PartPlan, ReplicaPlan, plan_parts
from engine.errors import ConfigError
from engine.protocol.messages import Role

# A replica would rather join this many more of its own role than one of the other.
_MIXING_COST = 1.5

# It takes a node's id, facts and parts. It returns the parts with the ports that they can have
# beside the workers of another plan, or raises ConfigError.
Beside = Callable[[str, NodeFacts, list[PartPlan]], list[PartPlan]]


class FactsNeeded(Exception):
    """Ranks would go to nodes whose facts were not given. Fetch those, and call again.

    So only the nodes that get a rank are asked for their facts, however large their Ray is.
    """

    def __init__(self, node_ids: list[str]) -> None:
        self.node_ids = node_ids


@dataclass(frozen=True)
class Placement:
    layouts: Mapping[str, NodeLayout]  # The keys are the ids of the nodes that have ranks.
    replicas: Mapping[str, ReplicaPlan]

    @classmethod
    def of(cls, plan: DeploymentPlan) -> "Placement":
        """Returns what `cluster up` has placed itself: all the replicas on one node, or none."""
        layouts = {LOCAL_NODE: plan.resources.layout} if plan.resources.layout else {}
        replicas = {part.engine_id: ReplicaPlan({LOCAL_NODE: part}) for part in plan.workers}
        return cls(layouts, replicas)

    @property
    def roles(self) -> dict[str, Role]:
        return {name: replica.first.role for name, replica in self.replicas.items()}

    @property
    def counts(self) -> dict[Role, int]:
        roles = list(self.roles.values())
        return {role: roles.count(role) for role in ROLES}

    def parts_on(self, node_id: str) -> list[PartPlan]:
        return [each.parts[node_id] for each in self.replicas.values() if node_id in each.parts]

    def only(self, names: Iterable[str]) -> "Placement":
        """Leaves out the other replicas, but keeps their slots and their cores for them."""
        return Placement(self.layouts, {name: self.replicas[name] for name in names})

    def warnings(self) -> list[str]:
        layouts = self.layouts.values()
        return [f"{text} (on {each.facts.host})" for each in layouts for text in each.warnings]

    def affinity(self, replica: str, node_id: str) -> CpuAffinity:
        """Returns a part's cores as they are now. They change as other replicas come and go."""
        return self.layouts[node_id].assignments[replica].cpu


def place(
    plan: DeploymentPlan,
    current: Placement,
    wanted: Mapping[str, Role],
    offers: Sequence[NodeOffer],
    facts: Mapping[str, NodeFacts | str],
    on_gpu: bool = False,
    beside: Beside | None = None,
    replicas: Mapping[Role, int] | None = None,
) -> Placement:
    """Adds all of the `wanted` replicas that have no node yet, or raises ConfigError.

    In `facts`, a node that can run no rank has the reason instead. `replicas` are the numbers
    that the cluster will have, if more are to follow the `wanted` ones.
    """
    replicas = replicas or Counter(wanted.values())
    placer = _Placer(plan, current, replicas, offers, facts, on_gpu, beside)
    missing = {name: role for name, role in wanted.items() if name not in current.replicas}
    order = _in_order(plan.resources.config, missing)
    chosen = {name: placer.add(name, wanted[name]) for name in order}
    changed = list(dict.fromkeys(itertools.chain(*chosen.values())))
    if unknown := [node_id for node_id in changed if node_id not in facts]:
        raise FactsNeeded(unknown)
    layouts, parts = dict(current.layouts), dict[tuple[str, str], PartPlan]()
    for node_id in changed:
        layouts[node_id], planned = placer.plan_node(node_id, placer.slots[node_id])
        parts |= {(part.engine_id, node_id): part for part in planned}
    added = {
        name: ReplicaPlan({node_id: parts[name, node_id] for node_id in node_ids})
        for name, node_ids in chosen.items()
    }
    return Placement(layouts, {**current.replicas, **added})


def release(plan: DeploymentPlan, current: Placement, names: Iterable[str]) -> Placement:
    """Removes replicas. Those that stay on their nodes get their cores, but not their ports."""
    config, transport = plan.resources.config, plan.resources.transport
    layouts, replicas = dict(current.layouts), dict(current.replicas)
    for name in names:
        for node_id in replicas.pop(name).parts:
            layout = layouts[node_id]
            if (slots := layout.slots.without(name)) == Slots():
                del layouts[node_id]
            else:
                layouts[node_id] = lay_out(config, transport, layout.facts, slots, layout)
    return Placement(layouts, replicas)


@dataclass
class _Placer:
    """Fills the nodes' slots, one replica at a time."""

    plan: DeploymentPlan
    current: Placement
    replicas: Mapping[Role, int]
    offers: Sequence[NodeOffer]
    facts: Mapping[str, NodeFacts | str]
    on_gpu: bool
    beside: Beside | None

    def __post_init__(self) -> None:
        self._config = self.plan.resources.config
        self.slots = {offer.node_id: Slots() for offer in self.offers}
        self.slots |= {node_id: layout.slots for node_id, layout in self.current.layouts.items()}
        self._refusals: list[str] = []

    def plan_node(self, node_id: str, slots: Slots) -> tuple[NodeLayout, list[PartPlan]]:
        if isinstance(facts := self.facts[node_id], str):
            raise ConfigError(facts)
        config, transport = self._config, self.plan.resources.transport
        layout = lay_out(config, transport, facts, slots, self.current.layouts.get(node_id))
        parts, _ = plan_parts(config, transport, self.plan.checkpoint, layout, self.replicas)
        return layout, self.beside(node_id, facts, parts) if self.beside else parts

    def add(self, name: str, role: Role) -> list[str]:
        """Returns the ids of the replica's nodes, starting with that of its first rank."""
        section, self._refusals = self._config.section(role), []
        left, parts = tuple(range(section.replica_ranks)), dict[str, Part]()
        for unit in dict.fromkeys((section.replica_ranks, section.tensor_parallel_size, 1)):
            for offer in self._by_room(role, len(left), unit, parts):
                held = parts.get(offer.node_id, Part(name, ()))
                if count := self._count_fitting(offer, role, held, left, unit):
                    parts[offer.node_id], left = Part(name, held.ranks + left[:count]), left[count:]
                if not left:
                    self.slots |= {at: self.slots[at].adding(role, parts[at]) for at in parts}
                    return list(parts)
        lack = describe_lack(self._config, role, self.offers, self.on_gpu)
        raise ConfigError(self._refusals[0] if self._refusals else lack)

    def _by_room(
        self, role: Role, ranks: int, unit: int, parts: Mapping[str, Part]
    ) -> list[NodeOffer]:
        """The nodes with resources for the most of these ranks come first, the emptiest of them."""

        def order(offer: NodeOffer) -> tuple[int, float]:
            units = min(ranks, self._free(offer, role, parts.get(offer.node_id))) // unit
            return -units, _crowding(self.slots[offer.node_id], role)

        return sorted(self.offers, key=order)

    def _free(self, offer: NodeOffer, role: Role, held: Part | None) -> int:
        free = free_ranks(self._config, role, offer, self.slots[offer.node_id], self.on_gpu)
        return free - len(held.ranks) if held else free

    def _count_fitting(
        self, offer: NodeOffer, role: Role, held: Part, left: tuple[int, ...], unit: int
    ) -> int:
        """Returns how many of the ranks that are `left` the node can add, in whole units."""

        def is_refused(count: int) -> bool:
            part = Part(held.replica, held.ranks + left[:count])
            try:
                self.plan_node(offer.node_id, self.slots[offer.node_id].adding(role, part))
            except ConfigError as error:
                self._refusals.append(f"{error} (on {offer.address})")
                return True
            return False

        counts = range(unit, min(len(left), self._free(offer, role, held)) + 1, unit)
        # A lone node is planned only with all its replicas, so that errors count them all.
        is_planned = offer.node_id in self.facts and len(self.offers) > 1
        if counts and is_planned and is_refused(counts[-1]):
            return unit * bisect.bisect(counts[:-1], False, key=is_refused)
        return unit * len(counts)


def _in_order(config: ClusterConfig, replicas: Mapping[str, Role]) -> list[str]:
    """The widest groups come first, so that smaller ones do not scatter over the room they need.

    Roles of one size alternate, starting with decode, so that they take different nodes.
    """

    def size(name: str) -> tuple[int, int]:
        section = config.section(replicas[name])
        return section.tensor_parallel_size, section.data_parallel_size

    by_role = ([name for name in replicas if replicas[name] == role] for role in reversed(ROLES))
    in_turns = [name for turn in itertools.zip_longest(*by_role) for name in turn if name]
    return sorted(in_turns, key=size, reverse=True)


def _crowding(slots: Slots, role: Role) -> float:
    parts = sum(len(slots.parts(each)) for each in ROLES)
    return parts + (_MIXING_COST if parts > len(slots.parts(role)) else 0)
