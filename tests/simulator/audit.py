"""The checks that look inside the state machines."""

from collections import Counter

from engine.scheduling.block_pool import block_key
from kvtransfer.handoff.layout import slot_shape
from tests.simulator.world import require


def blocks_are_conserved(worker):
    """Each block is empty, cached, or held once for each sequence that names it."""
    pool, scheduler = worker.role.pool, worker.role.scheduler
    sequences = [*scheduler.running.values(), *scheduler._leaving]
    named = Counter([block for sequence in sequences for block in sequence.blocks])
    require(pool._holders == dict(named), f"{worker.name}'s blocks and their holders differ")
    blocks = sorted([*pool._empty, *pool._evictable, *named])
    every_block = list(range(1, worker.settings.engine.capacity.blocks + 1))
    require(blocks == every_block, f"{worker.name} has lost or doubled a block")


def leftovers(supervisor):
    """What keeps the cluster from being whole and idle, in words."""
    if supervisor.chores or not (router := supervisor.router):
        yield "the supervisor is busy"
        return
    registry = router.registry
    yield from _named("the router", **router.holdings())
    for name, worker in supervisor.workers.items():
        report, seen = worker.role.report(), registry.alive.get(name)
        if not seen or (seen.epoch, seen.session) != (report.epoch, report.session):
            yield f"the router does not know {name} as it is"
        elif not router.is_answered_by(name):
            yield f"{name} does not answer"
        elif (known := router.cached_keys(name)) != _cached_keys(worker):
            yield f"the router believes that {name} caches {known}"
        yield from _worker_leftovers(worker, report)


def _cached_keys(worker):
    if worker.settings.engine.enable_prefix_caching:
        return dict.fromkeys(map(block_key, worker.role.pool._block_of))


def _worker_leftovers(worker, report):
    role = worker.role
    blocks_are_conserved(worker)
    yield from _named(
        worker.name,
        blocks=report.blocks_held,
        transfers=report.transfers_open,
        sequences=role.scheduler.waiting or role.scheduler.running,
        steps=role.scheduler.steps_in_flight,
    )
    if worker.settings.role == "prefill":
        slots, _ = slot_shape(worker.settings)
        is_whole = sorted(role._sender._free_slots) == list(range(slots))
        yield from _named(worker.name, staging_slots=not is_whole, asks=role._sender._parked)
    else:
        yield from _named(worker.name, landing_slots=worker.reads, sources=role._sources)


def _named(owner, **held):
    return (f"{owner} has {name.replace('_', ' ')} left" for name, any_ in held.items() if any_)
