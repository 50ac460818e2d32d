"""Puts a cluster's running processes on the cores that the placement gives them."""

import contextlib
from collections.abc import Sequence

from cluster.host.node_agent import NodeAgent
from cluster.host.pinning import CAN_PIN, pin
from cluster.planning.cpu_affinity import rank_cores
from cluster.planning.node_facts import LOCAL_NODE
from cluster.planning.placement import Placement
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.worker import WorkerSupervisor
from engine.worker.cpu_yielding import DecodeRank, SharedCpus


async def pin_cluster(
    placement: Placement, workers: Sequence[WorkerSupervisor], state: State
) -> None:
    if layout := placement.layouts.get(LOCAL_NODE):
        ranks = {pid for w in workers if w.node.local_agent for pid in w.status.rank_pids}
        for process in (state.supervisor, *state.processes):
            if process.pid not in ranks and process.find():
                pin(process.pid, layout.cores.shared)
    placed = [worker for worker in workers if worker.name in placement.workers]
    for worker in placed:
        if worker.is_serving and worker.node.answers:
            with contextlib.suppress(ClusterError):
                await worker.pin(await _shared_cpus(placement, worker, placed))


async def _shared_cpus(
    placement: Placement, worker: WorkerSupervisor, workers: Sequence[WorkerSupervisor]
) -> list[SharedCpus]:
    """Returns how each of a worker's ranks shares CPUs with the other workers of its node."""
    affinity, ranks = placement.affinity(worker.name), worker.plan.spec.ranks
    if affinity.spare_cpus and CAN_PIN:
        table_file = await worker.node.call(NodeAgent.shared_file, "cores")
        cores = placement.layouts[placement.node_id(worker.name)].facts.cores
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
        DecodeRank(thread_id, placement.affinity(other.name).cpus)
        for other in workers
        if (worker.plan.role, other.plan.role) == ("prefill", "decode")
        and other.node is worker.node
        for thread_id in other.step_threads.values()
    )
    return [SharedCpus(affinity.cpus, decode_ranks)] * ranks
