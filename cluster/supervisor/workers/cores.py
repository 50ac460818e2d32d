"""Puts a cluster's running processes on the cores that the placement gives them."""

import contextlib
from collections.abc import Sequence

from cluster.host.node_agent import NodeAgent
from cluster.host.pinning import CAN_PIN, pin
from cluster.planning.node.cpu_affinity import rank_cores
from cluster.planning.node.facts import LOCAL_NODE
from cluster.planning.placement import Placement
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.workers.replica import ReplicaSupervisor
from engine.worker.cpu_yielding import DecodeRank, SharedCpus


async def pin_cluster(
    placement: Placement, replicas: Sequence[ReplicaSupervisor], state: State
) -> None:
    """`placement` decides for all but the workers, which each follow their own generation's."""
    if layout := placement.layouts.get(LOCAL_NODE):
        ranks = {
            pid
            for status in (replica.status for replica in replicas)
            for pid, host in zip(status.rank_pids, status.rank_hosts, strict=False)
            if host == layout.facts.host
        }
        for process in (state.supervisor, *state.processes):
            if process.pid not in ranks and process.find():
                pin(process.pid, layout.cores.shared)
    for replica, node_id in [(each, node_id) for each in replicas for node_id in each.nodes]:
        if _serves(replica) and replica.nodes[node_id].answers:
            with contextlib.suppress(ClusterError):
                names = replica.processes_on(node_id)
                shares = await _shared_cpus(replica, node_id, replicas)
                for name, shared in zip(names, shares, strict=True):
                    await replica.pin(name, shared)


def _serves(replica: ReplicaSupervisor) -> bool:
    """A replica may die, and even move, while others are being pinned."""
    placed = replica.generation.placement.replicas.get(replica.name)
    return replica.is_serving and placed is replica.plan


async def _shared_cpus(
    replica: ReplicaSupervisor, node_id: str, replicas: Sequence[ReplicaSupervisor]
) -> list[SharedCpus]:
    """Returns how each of a replica's ranks on a node shares CPUs with the other replicas there."""
    placement = replica.generation.placement
    affinity, ranks = placement.affinity(replica.name, node_id), len(replica.processes_on(node_id))
    if affinity.spare_cpus and CAN_PIN:
        table_file = await replica.nodes[node_id].call(NodeAgent.shared_file, "cores")
        cores = placement.layouts[node_id].facts.cores
        return [
            SharedCpus(
                affinity.cpus,
                table_file=table_file,
                own_cores=rank_cores(affinity.cpus, cores, rank, ranks),
                other_cores=rank_cores(affinity.spare_cpus, cores, rank, ranks),
            )
            for rank in range(ranks)
        ]
    decode_ranks = tuple(
        DecodeRank(
            other.step_threads[name], other.generation.placement.affinity(other.name, node_id).cpus
        )
        for other in replicas
        if (replica.role, other.role) == ("prefill", "decode") and _serves(other)
        for name in other.processes_on(node_id)
    )
    return [SharedCpus(affinity.cpus, decode_ranks)] * ranks
