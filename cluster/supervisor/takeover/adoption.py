"""How a new supervisor takes over the workers and the KV store that the last one ran."""

from cluster.planning.placement import release
from cluster.ray_runtime.detached import Detached
from cluster.supervisor.kv_store import StoreSupervisor
from cluster.supervisor.takeover.records import ControllerRecord
from cluster.supervisor.workers.group import Workers


def adopt_workers(
    workers: Workers, store: StoreSupervisor | None, record: ControllerRecord, detached: Detached
) -> None:
    workers.current, workers.other, workers.reached = record.current, record.other, record.replicas
    current = record.current
    # During a rollout, both generations keep the places of the workers that they may yet start.
    if not record.other:
        unstarted = [name for name in current.placement.replicas if name not in record.processes]
        current.placement = release(current.plan, current.placement, unstarted)
    for generation in filter(None, (current, record.other)):
        placed = generation.placement.replicas
        workers.enter(generation, (name for name in record.processes if name in placed))
    for each in filter(None, (*workers, store)):
        each.adopt(record.processes[each.name], detached)
        workers.supervise(each, has_started=False)
