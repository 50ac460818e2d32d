"""Whether a node has room for the workers of two plans at once.

Each generation is laid out as if it were alone, since that is how it ends up. This module counts
what the two cannot share: Ray's resources, GPUs, memory and ports. They do share the cores, each
role its own, because the load only moves from one generation to the other.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.planning.node import host_memory
from cluster.planning.node.facts import NodeFacts
from cluster.planning.node.gpu_assignment import GpuAssignment, fit_beside
from cluster.planning.offers import NodeOffer, rank_needs
from cluster.planning.placement import Placement
from cluster.planning.replicas import PartPlan
from cluster.planning.rollout.ports import avoiding, own_ports
from engine.errors import ConfigError
from kvtransfer.transports.registry import transport_info

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Neighbors:
    """The running workers of one plan, beside which those of another are to be placed."""

    config: ClusterConfig
    placement: Placement
    # On each node, their transports have chosen these ports from their ranges.
    bound_ports: Mapping[str, Collection[int]] = field(default_factory=dict)

    def admit(
        self, config: ClusterConfig, offer: NodeOffer, facts: NodeFacts, parts: Sequence[PartPlan]
    ) -> list[PartPlan]:
        """Returns the parts of `config` with free ports, or raises ConfigError."""
        running = self.placement.parts_on(offer.node_id)
        _require_gpus(running, parts, facts)
        _require_resources(_needs(self.config, running), _needs(config, parts), offer)
        routers = max(each.router.replicas for each in (self.config, config))
        _require_memory([*running, *parts], facts, 1 if config.ray.spans_hosts else routers)
        taken = set(self.bound_ports.get(offer.node_id, ()) if running else ())
        taken.update(*(own_ports(part.assignment.ports) for part in running))
        return [_with_free_ports(part, taken) for part in parts]


def _gpus(parts: Sequence[PartPlan]) -> list[GpuAssignment]:
    return [part.assignment.gpu for part in parts if part.assignment.gpu for _ in part.ranks]


def _require_gpus(running: Sequence[PartPlan], parts: Sequence[PartPlan], facts: NodeFacts) -> None:
    old, new, gpus = _gpus(running), _gpus(parts), facts.backend.gpus
    if not fit_beside(old, new, gpus):
        taken, wanted = (round(sum(each.share for each in ranks), 2) for ranks in (old, new))
        raise ConfigError(
            f"gpus: the running workers have {taken:g} of the host's {len(gpus)}"
            f" GPU{'s' if len(gpus) > 1 else ''}, and the new ones need {wanted:g}"
        )


def _needs(config: ClusterConfig, parts: Sequence[PartPlan]) -> dict[str, float]:
    needs: Counter[str] = Counter()
    for part in parts:
        each = rank_needs(config, part.role) | {"GPU": part.gpu_share}
        needs.update({name: amount * len(part.ranks) for name, amount in each.items()})
    return dict(needs)


def _require_resources(
    taken: Mapping[str, float], wanted: Mapping[str, float], offer: NodeOffer
) -> None:
    for name, amount in wanted.items():
        offered, held = offer.resources.get(name, 0), taken.get(name, 0)
        if amount and held + amount > offered + _ROUNDING:
            raise ConfigError(
                f"resources: the host offers Ray {offered:g} of {name}. The running workers have"
                f" {held:g}, and the new ones need {amount:g}"
            )


def _require_memory(parts: Sequence[PartPlan], facts: NodeFacts, routers: int) -> None:
    ranks = [(part.spec, rank) for part in parts for rank in part.ranks]
    # If only one of the plans is for GPUs, its weights and caches count here too.
    together = host_memory.node_bytes(ranks, on_gpu=all(part.assignment.gpu for part in parts))
    of_routers = (host_memory.routers_bytes(routers, part.spec.model) for part in parts)
    together += facts.store_bytes + max(of_routers, default=0)
    if together > facts.memory_bytes:
        raise ConfigError(
            f"memory: the running workers and the new ones need {format_bytes(together)} together,"
            f" but {format_bytes(facts.memory_bytes)} is available"
        )


def _with_free_ports(part: PartPlan, taken: Collection[int]) -> PartPlan:
    least = transport_info(part.spec.transport).ports.least * len(part.ranks)
    ports = avoiding(part.assignment.ports, taken, least)
    return replace(part, assignment=replace(part.assignment, ports=ports))
