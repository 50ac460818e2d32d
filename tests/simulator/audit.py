"""The checks that look inside the state machines."""

import functools
from collections import Counter

from engine.scheduling.kv.block_pool import block_key
from engine.scheduling.policy import PATIENCE
from tests.simulator.world import require


def blocks_are_conserved(worker):
    """Each block is empty, cached, or held once for each sequence that names it."""
    pool, scheduler = worker.core.pool, worker.core.scheduler
    sequences = [*scheduler.running.values(), *scheduler._leaving]
    named = Counter([block for sequence in sequences for block in sequence.blocks])
    require(pool._ref_counts == dict(named), f"{worker.name}'s blocks and their holders differ")
    blocks = sorted([*pool._empty, *pool._evictable, *named])
    every_block = list(range(1, worker.settings.engine.capacity.blocks + 1))
    require(blocks == every_block, f"{worker.name} has lost or doubled a block")
    for group in scheduler.kv.groups:
        named = Counter(_held_of(group, sequences, scheduler))
        require(
            group.pool._ref_counts == dict(named), f"{worker.name} miscounts {group.name} blocks"
        )
        blocks = sorted([*group.pool._empty, *group.pool._evictable, *named])
        require(blocks == list(range(1, group.pool.size + 1)), f"{worker.name} has lost a block")
    rows = sorted([*scheduler._free_rows, *(sequence.request_row for sequence in sequences)])
    every_row = list(range(1, scheduler.capacity.max_num_seqs + 1))
    require(rows == every_row, f"{worker.name} has lost or doubled a request row")


def _held_of(group, sequences, scheduler):
    if group.name == "window":
        return [block for s in sequences for block in s.window_blocks[s.first_window_block :]]
    rows = [row for step in scheduler._in_flight for _, row in step]
    firsts = [each.first_state for each in (*sequences, *rows) if each.first_state]
    return firsts + [state for row in rows for _, state in row.saved_states]


def cached_blocks_are_final(worker):
    size = worker.settings.engine.capacity.block_size
    for sequence in worker.core.scheduler.running.values():
        # Its last token has not been through the model, so a draft token may lie in that slot.
        is_final = sequence.cached_blocks * size < len(sequence.tokens)
        require(is_final, f"{sequence.key} has cached a block that may still change")


def no_small_request_waits_behind_a_large_one(dispatcher):
    """The smallest request with nothing on a worker waits only for its equals or an overdue one.

    That holds while all requests have one tenant, one priority and one model version.
    """
    table = dispatcher._requests
    if (
        len({(p.tenant, p.priority, p.model_version) for p in table.parents.values() if p.tenant})
        > 1
    ):
        return
    waiting = [parent for parent in _waiting(table) if not parent.placed]
    if not (small := [parent.next_choice for parent in waiting if not parent.is_bulk]):
        return
    request = min(small, key=lambda request: (request.tokens, request.parent.arrival))
    routes = _routes(dispatcher, request)

    def has_room(worker):
        return worker.has_capacity(request.tokens)

    def has_room_or_a_second_choice(worker):
        parents = [table.by_id[name].parent for name in worker._blocks_by_request]
        has_blocks = not worker.decodes or worker.has_blocks(request.tokens)
        return has_room(worker) or (has_blocks and len(set(parents)) < len(parents))

    if routes.among(has_room):
        oldest = min(waiting, key=lambda parent: parent.arrival)
        size = oldest.next_choice.tokens * oldest.live
        is_overdue = oldest.next_choice.overtaken_tokens >= PATIENCE * size
        require(is_overdue, f"{request.key} waits although there is room for it")
    else:
        is_full = not routes.among(has_room_or_a_second_choice)
        require(is_full, f"{request.key} waits for another request's further choices")


def no_request_waits_for_a_lower_prioritys_row(dispatcher):
    """A tenant's most urgent request never waits for a row that a less urgent one holds."""
    table = dispatcher._requests
    for account in table.accounts.values():
        waiting = [parent for parent in _waiting(table) if parent.tenant == account.name]
        first = min(waiting, key=lambda p: (p.priority, len(p.placed), p.arrival), default=None)
        if not first or first.placed:
            continue
        lower = [each for each in account.placed if each.parent.priority > first.priority]
        request, held = first.next_choice, {name for r in lower for name in (r.prefill, r.decode)}
        routes = _routes(dispatcher, request)
        if lower and not routes.among(lambda w, r=request: w.has_capacity(r.tokens)):
            cleared = routes.among(functools.partial(_has_room_beside, held, request))
            require(not cleared, f"{request.key} waits for a request of lower priority")


def _has_room_beside(yielding_workers, request, worker):
    has_blocks = not worker.decodes or worker.has_blocks(request.tokens)
    has_row = worker.engine_id in yielding_workers
    return worker.has_capacity(request.tokens) or (has_blocks and has_row)


def _waiting(table):
    return [
        parent
        for parent in table.parents.values()
        if parent.queued
        and not (parent.is_paused or parent in table.accounts[parent.tenant].queue._parked)
    ]


def _routes(dispatcher, request):
    routes = dispatcher._quarantine.isolate(
        request, dispatcher._route_finder.routes(request, dispatcher.closed)
    )
    if adapter := request.record.adapter:
        routes = routes.among(lambda worker: dispatcher._slot_waits.has_slot(worker, adapter))
    is_following = request.group and not request.output
    return routes.preferring(request.group.prefill) if is_following else routes


def scaling_leaves_each_role_a_worker(dispatcher):
    """The autoscaler never closes all of a role's workers that serve, nor any during a switch."""
    if closed := set(dispatcher.autoscaler.leaving):
        require(not dispatcher.roles.leaving, "a shrink meets a change of role")
        for role in ("prefill", "decode"):
            answering = {worker.engine_id for worker in dispatcher.registry.answering(role)}
            answering -= dispatcher.link_health.unchecked_workers
            require(not answering or answering - closed, f"every {role} worker is closed")


def leftovers(supervisor):
    """What keeps the cluster from being whole and idle, in words."""
    if supervisor.chores or not (dispatcher := supervisor.dispatcher):
        yield "the supervisor is busy"
        return
    registry = dispatcher.registry
    yield from _named("the dispatcher", **dispatcher.holdings())
    for router in supervisor.routers:
        yield from _named(router.name, **router.holdings())
        if router.dispatcher_epoch != dispatcher.epoch:
            yield f"{router.name} has no session"
    if len(dispatcher.sessions.sessions) != len(supervisor.routers):
        yield "the dispatcher miscounts the routers"
    for name, worker in supervisor.workers.items():
        report, seen = worker.core.report(), registry.alive.get(name)
        if not seen or (seen.epoch, seen.session) != (report.epoch, report.session):
            yield f"the dispatcher does not know {name} as it is"
        elif not dispatcher.is_answered_by(name):
            yield f"{name} does not answer"
        elif (known := dispatcher.cached_keys(name)) != _cached_keys(worker):
            yield f"the dispatcher believes that {name} caches {known}"
        yield from _worker_leftovers(worker, report)


def _cached_keys(worker):
    if worker.settings.engine.enable_prefix_caching:
        pools = worker.core.scheduler.kv._pools()
        return {block_key(each) ^ pool._key_mask: None for pool in pools for each in pool._block_of}


def _worker_leftovers(worker, report):
    scheduler, handoff = worker.core.scheduler, worker.handoff
    blocks_are_conserved(worker)
    yield from _named(
        worker.name,
        blocks=report.blocks_held,
        transfers=report.transfers_open,
        sequences=scheduler.waiting or scheduler.running,
        steps=scheduler.steps_in_flight,
        prompts_awaiting_images=scheduler.images._waiting,
        lora_slots=any(slot.holders for slot in scheduler.adapters._slots),
    )
    if worker.settings.role == "prefill":
        yield from _named(
            worker.name,
            staging_slots=handoff._sender._leases,
            asks=handoff._sender._parked,
            unsent_frames=handoff._queue,
        )
    else:
        yield from _named(
            worker.name,
            landing_slots=worker.reads,
            fetched_frames=worker.fetched,
            sources=handoff._sources,
        )


def _named(owner, **held):
    return (f"{owner} has {name.replace('_', ' ')} left" for name, any_ in held.items() if any_)
