"""Finds the fewest choices whose preemption gives a request a route."""

from collections import defaultdict

from router.dispatch.request import Request
from router.routing.candidates import Routes
from router.routing.worker_state import WorkerState


def victims_for(request: Request, routes: Routes, yielding: list[Request]) -> list[Request]:
    """Returns some of `yielding`, the earlier ones by preference, or none if all would not do."""
    if not yielding:
        return []
    on_worker: defaultdict[str | None, list[Request]] = defaultdict(list)
    for choice in yielding:
        on_worker[choice.decode].append(choice)
        # A prefill worker's rows come free by themselves, so only a first choice cannot wait.
        if not request.parent.placed:
            on_worker[choice.prefill].append(choice)
    plans = {
        worker: plan
        for worker in (*routes.targets, *routes.sources)
        if (plan := _clear(worker, request.tokens, on_worker[worker.engine_id])) is not None
    }
    if not (routes := routes.among(plans.__contains__)):
        return []
    places = {choice: place for place, choice in enumerate(yielding, 1)}

    def cheapest(workers: list[WorkerState]) -> WorkerState:
        return min(workers, key=lambda worker: sum(places[choice] for choice in plans[worker]))

    target = cheapest(routes.targets)
    victims, sources = plans[target], routes.sources_for(target)
    freed = {victim.prefill for victim in victims}
    if sources and freed.isdisjoint(source.engine_id for source in sources):
        return victims + plans[cheapest(sources)]
    return victims


def _clear(worker: WorkerState, tokens: int, choices: list[Request]) -> list[Request] | None:
    """Returns the choices that must leave a worker before it has capacity for `tokens`."""
    rows, blocks = worker.shortfall(tokens)
    victims = []
    for choice in choices:
        if rows <= 0 and blocks <= 0:
            break
        # A long prompt takes no blocks from a request that holds fewer than it asks for.
        if blocks <= 0 or choice.tokens * len(choice.parent.placed) >= tokens:
            victims.append(choice)
            rows, blocks = rows - 1, blocks - worker.blocks_of(choice.key.request_id)
    return victims if rows <= 0 and blocks <= 0 else None
