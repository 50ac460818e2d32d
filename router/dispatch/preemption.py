"""Says who must give up room for a request, and finds the fewest choices that give it a route.

A request tries three claims in turn: its tenant's against tenants that hold more than their share,
its priority's against its tenant's other requests, and its own against requests with many choices.
No claim leaves its loser with the same claim against the winner.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from router.dispatch.accounts import Account
from router.dispatch.request import Request
from router.dispatch.table import RequestTable
from router.routing.candidates import Routes
from router.routing.worker_state import WorkerState

# It says whether a choice must also leave for the sake of its blocks, and not only for its row.
_YieldsBlocks = Callable[[Request], bool]


def victims_for(request: Request, routes: Routes, table: RequestTable) -> list[Request]:
    account = table.accounts[request.parent.tenant]
    return (
        _of_other_tenants(request, routes, account, table)
        or _of_lower_priority(request, routes, account)
        or _of_larger_requests(request, routes, account)
    )


def _of_other_tenants(
    request: Request, routes: Routes, account: Account, table: RequestTable
) -> list[Request]:
    spare = {
        other: rows
        for other in table.accounts.values()
        if other is not account
        and other.placed
        and (rows := _spare_rows(other, account)) > 0
        and table.queue.may_preempt(account, other)
    }
    if not spare:
        return []
    others = sorted(spare, key=lambda other: -len(other.placed) / other.weight)
    yielding = [choice for other in others for choice in _cheapest_first(other.placed)]
    wanted = (_held_tokens(account) + request.tokens) / account.weight
    larger = {other.name for other in others if _held_tokens(other) / other.weight >= wanted}
    victims = _fewest(request, routes, yielding, lambda choice: choice.parent.tenant in larger)
    taken = Counter(victim.parent.tenant for victim in victims)
    return victims if all(taken[other.name] <= rows for other, rows in spare.items()) else []


def _spare_rows(other: Account, claimant: Account) -> int:
    """A tenant keeps as many rows for its weight as the claimant then has, and at least one.

    A claimant with no row at all gets one, however small its weight.
    """
    kept = max((len(claimant.placed) + 1) * other.weight / claimant.weight, 1)
    spare = int(len(other.placed) - kept)
    return spare if claimant.placed or len(other.placed) < 2 else max(spare, 1)


def _held_tokens(account: Account) -> int:
    return sum(choice.tokens for choice in account.placed)


def _of_lower_priority(request: Request, routes: Routes, account: Account) -> list[Request]:
    priority = request.parent.priority
    if max(account.placed_priorities, default=priority) <= priority:
        return []
    yielding = _cheapest_first(each for each in account.placed if each.parent.priority > priority)
    return _fewest(request, routes, yielding, lambda choice: True)


def _cheapest_first(choices: Iterable[Request]) -> list[Request]:
    """The least important go first, and among those the ones with the least to compute again."""

    def cost(choice: Request) -> tuple[int, ...]:
        parent = choice.parent
        return -parent.priority, not parent.is_bulk, choice.tokens, -parent.arrival

    return sorted((choice for choice in choices if not choice.pinned_to), key=cost)


def _of_larger_requests(request: Request, routes: Routes, account: Account) -> list[Request]:
    """A parent gives up a choice only if it keeps as many as the other then has.

    In the same way, all bulk requests together yield to all others together. Those others never
    yield to a bulk request. All of this holds only among a tenant's requests of one priority.
    """
    parent = request.parent
    equals = [other for other in account.preemptible if other.priority == parent.priority]
    bulk_placed = sum(len(other.placed) for other in equals if other.is_bulk)
    others_placed = account.placed_priorities[parent.priority] - bulk_placed
    bulk_excess = 0 if parent.is_bulk else bulk_placed - (others_placed + 1)
    share = len(parent.placed) + 1
    ranked: list[tuple[int, Request]] = []
    for other in equals:
        has_excess = len(other.placed) > share or (other.is_bulk and bulk_excess > 0)
        if has_excess and (other.is_bulk or not parent.is_bulk):
            # The choice with the least to compute again gets the highest rank, and goes first.
            ranked += enumerate(sorted(other.placed, key=lambda r: -r.tokens), 1)
    ranked.sort(key=lambda pair: (not pair[1].parent.is_bulk, -pair[0], pair[1].tokens))
    yielding = [r for at, (rank, r) in enumerate(ranked) if rank > share or at < bulk_excess]
    # A long prompt takes no blocks from a request that holds fewer than it asks for.
    return _fewest(
        request, routes, yielding, lambda r: r.tokens * len(r.parent.placed) >= request.tokens
    )


def _fewest(
    request: Request, routes: Routes, yielding: list[Request], yields_blocks: _YieldsBlocks
) -> list[Request]:
    """Returns some of `yielding`, the earlier ones by preference, or none if all would not do."""
    if not yielding:
        return []
    on_worker: defaultdict[str | None, list[Request]] = defaultdict(list)
    for choice in yielding:
        on_worker[choice.decode].append(choice)
        # A prefill worker's rows come free by themselves, so only a first choice cannot wait.
        if not request.parent.placed:
            on_worker[choice.prefill].append(choice)
    plans: dict[WorkerState, list[Request]] = {}
    for worker in (*routes.targets, *routes.sources):
        plan = _clear(worker, request.tokens, on_worker[worker.engine_id], yields_blocks)
        if plan is not None:
            plans[worker] = plan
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


def _clear(
    worker: WorkerState, tokens: int, choices: list[Request], yields_blocks: _YieldsBlocks
) -> list[Request] | None:
    """Returns the choices that must leave a worker before it has capacity for `tokens`."""
    rows, blocks = worker.shortfall(tokens)
    victims = []
    for choice in choices:
        if rows <= 0 and blocks <= 0:
            break
        if blocks <= 0 or yields_blocks(choice):
            victims.append(choice)
            rows, blocks = rows - 1, blocks - worker.blocks_of(choice.key.request_id)
    return victims if rows <= 0 and blocks <= 0 else None
