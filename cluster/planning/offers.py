"""What Ray lists of the nodes, and whether those resources can hold a cluster's ranks.

A role's `resources` are what each attention group needs. Its ranks take equal parts of them, so a
group that no host has enough for can be split.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.config.schema import ClusterConfig
from cluster.planning.node.gpu_assignment import whole_gpus_key
from cluster.planning.node.slots import ROLES, Slots
from engine.protocol.messages import Role

# A worker asks Ray for this much CPU, which keeps it off nodes with none, such as KubeRay's heads.
WORKER_CPUS = 0.01
_LEAST_AMOUNT = 0.0001  # Ray counts nothing smaller.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class NodeOffer:
    node_id: str
    address: str
    resources: Mapping[str, float]


def rank_needs(config: ClusterConfig, role: Role, on_gpu: bool = False) -> dict[str, float]:
    """Shares of a GPU are left out, since only a node's layout can tell how large they are."""
    section = config.section(role)
    of_group, ranks = section.resources | {"CPU": WORKER_CPUS}, section.tensor_parallel_size
    needs = {name: max(amount / ranks, _LEAST_AMOUNT) for name, amount in of_group.items()}
    return needs | ({"GPU": 1.0} if on_gpu and section.replica_ranks > 1 else {})


def free_ranks(
    config: ClusterConfig, role: Role, offer: NodeOffer, slots: Slots, on_gpu: bool
) -> int:
    """Returns how many more of a role's ranks a node has the resources for, beside `slots`."""
    left = dict(offer.resources)
    for each_role in ROLES:
        ranks = sum(len(part.ranks) for part in slots.parts(each_role))
        for name, amount in rank_needs(config, each_role, on_gpu).items():
            left[name] = left.get(name, 0) - amount * ranks
    needs = rank_needs(config, role, on_gpu)
    return max(0, min(int(left[name] / amount + _ROUNDING) for name, amount in needs.items()))


def shortfall(
    config: ClusterConfig, offers: Sequence[NodeOffer], on_gpu: bool = False
) -> str | None:
    """Says why these nodes' Ray resources cannot hold the file's ranks, or returns None."""
    taken: dict[str, float] = {}  # Both roles may ask for the same resource.
    for role in ROLES:
        needs, section = rank_needs(config, role, on_gpu), config.section(role)
        ranks = section.replicas * section.replica_ranks
        fitting = sum(free_ranks(config, role, offer, Slots(), on_gpu) for offer in offers)
        taken |= {name: taken.get(name, 0) + each * ranks for name, each in needs.items()}
        if fitting < ranks or any(taken[n] - _ROUNDING > _total(offers, n) for n in taken):
            return describe_lack(config, role, offers, on_gpu)
    return None


def describe_lack(
    config: ClusterConfig, role: Role, offers: Sequence[NodeOffer], on_gpu: bool
) -> str:
    section = config.section(role)
    hosts = f"The cluster's {len(offers)} host{'s have' if len(offers) > 1 else ' has'}"
    takes_gpus, gpus = "GPU" in rank_needs(config, role, on_gpu), _total(offers, "GPU")
    if takes_gpus and not section.resources:
        return (
            f"{whole_gpus_key(config, role)}: each rank takes a whole GPU, and there is no room"
            f" for another replica of {section.replica_ranks}. {hosts} {gpus:g} GPUs."
            " Add a host with `cluster join`, or lower it or `replicas`"
        )
    needs = section.resources or {"CPU": WORKER_CPUS}
    if takes_gpus:
        needs = needs | {"GPU": section.tensor_parallel_size}
    wanted = ", ".join(f"{each:g} of {name}" for name, each in needs.items())
    offered = ", ".join(f"{_total(offers, name):g} of {name}" for name in needs)
    who = "attention group" if section.data_parallel_size > 1 else "worker"
    return (
        f"{role}.resources: each {who} needs {wanted}, and no host has room for another."
        f" {hosts} {offered}. Add a host with `cluster join --resources`, or lower it"
    )


def _total(offers: Sequence[NodeOffer], resource: str) -> float:
    return sum(offer.resources.get(resource, 0) for offer in offers)
