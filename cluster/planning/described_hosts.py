"""A cluster's placement on hosts that are not there, and that `cluster check` is told about."""

import bisect
import math
from typing import NamedTuple

from cluster.config.schema import ClusterConfig
from cluster.config.values import PortRange, format_bytes
from cluster.host.gpu_probe import Gpu
from cluster.host.machine import Machine
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node.backend import BackendChoice, auto_backend, takes_gpus
from cluster.planning.node.facts import NodeFacts
from cluster.planning.node.slots import ROLES, named_replicas
from cluster.planning.offers import NodeOffer, rank_needs
from cluster.planning.placement import Placement, place
from engine.errors import ConfigError

# Only the GPUs are described. A host is taken to have enough of all else, and to run Linux.
AMPLE_MACHINE = Machine(tuple((cpu,) for cpu in range(1024)), 1 << 50)
_AMPLE_AMOUNT = 1e12
_EPHEMERAL_PORTS = PortRange(32768, 60999)
_CAPABILITY = (9, 0)  # No size depends on it.


class DescribedHosts(NamedTuple):
    gpus: int = 8
    gpu_bytes: int = 80 << 30

    def __str__(self) -> str:
        return f"{self.gpus} GPU{'s' if self.gpus > 1 else ''} of {format_bytes(self.gpu_bytes)}"


def gpu_backend(config: ClusterConfig) -> str:
    backend = config.backend or auto_backend(on_gpu=True)
    if not takes_gpus(backend):
        raise ConfigError(
            f"backend: `{backend}` takes no GPUs, so --gpus-per-host and --gpu-memory do not apply."
            " Add `--set backend=auto`"
        )
    return backend


def place_on(plan: DeploymentPlan, hosts: DescribedHosts) -> Placement:
    """Uses as few hosts as it can, without splitting an attention group that one host can hold."""
    config = plan.resources.config
    least, most = _count_hosts(config, hosts.gpus)
    roomy = _place(plan, hosts, most)
    placements = {most: roomy}

    def fits(count: int) -> bool:
        try:
            placements[count] = _place(plan, hosts, count)
        except ConfigError:
            return False
        return _count_pieces(placements[count]) <= _count_pieces(roomy)

    return placements[least + bisect.bisect(range(least, most), False, key=fits)]


def _count_hosts(config: ClusterConfig, gpus: int) -> tuple[int, int]:
    """Returns the hosts whose GPUs would just add up, and enough for no replicas to share one."""
    taken, most = 0.0, 0
    for section in map(config.section, ROLES):
        tp_size = section.tensor_parallel_size
        # With `gpus: auto`, single ranks share the GPUs of a cluster that has only one host.
        shares = section.replica_ranks == 1 and not config.ray.spans_hosts
        taken += section.replicas * section.replica_ranks * (section.gpus or (0 if shares else 1))
        rows = math.ceil(section.data_parallel_size / max(1, gpus // tp_size))
        most += section.replicas * rows * math.ceil(tp_size / gpus)
    return max(math.ceil(taken / gpus), config.ray.min_hosts), max(most, config.ray.min_hosts)


def _place(plan: DeploymentPlan, hosts: DescribedHosts, count: int) -> Placement:
    config, names = plan.resources.config, [f"host {number + 1}" for number in range(count)]
    gpus = tuple(
        Gpu(str(i), "as described", hosts.gpu_bytes, _CAPABILITY) for i in range(hosts.gpus)
    )
    backend, ample = BackendChoice(gpu_backend(config), gpus=gpus), AMPLE_MACHINE
    resources = {name: _AMPLE_AMOUNT for role in ROLES for name in rank_needs(config, role)}
    offers = [NodeOffer(name, name, resources | {"GPU": hosts.gpus}) for name in names]
    facts = {
        name: NodeFacts(name, ample.cores, ample.memory_bytes, _EPHEMERAL_PORTS, backend, 0)
        for name in names
    }
    wanted = named_replicas(plan.resources.replicas)
    return place(plan, Placement({}, {}), wanted, offers, facts, on_gpu=True)


def _count_pieces(placement: Placement) -> int:
    """Counts each attention group once for each host that it is on."""
    parts = (part for replica in placement.replicas.values() for part in replica.parts.values())
    return sum(len({rank // part.spec.ranks for rank in part.ranks}) for part in parts)
