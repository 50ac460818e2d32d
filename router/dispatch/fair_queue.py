"""The order in which clients' requests get workers, and in which they give them up.

The queue holds parents, so a request takes one place however many choices it has. No operation
looks through the queue.
"""

import bisect
import itertools
from collections.abc import Iterable

from engine.scheduling.policy import PATIENCE
from router.dispatch.request import ParentRequest, Request

# A request with more choices than this is a bulk request.
MAX_INTERACTIVE_CHOICES = 8
# A request that overtakes another is charged for at most this much of its answer, since
# `max_tokens` is often just the rest of the context.
_CHARGED_OUTPUT_TOKENS = 128

_Key = tuple[int, ...]


def _sort_keys(parent: ParentRequest) -> tuple[_Key, _Key, _Key]:
    """Returns a parent's place in each of three orders.

    The first order says whose turn it is. If that request has no room, the second finds the one
    with the best claim to another's room, and the third finds the one that needs the least room.
    """
    placed, tokens, arrival = len(parent.placed), parent.next_choice.tokens, parent.arrival
    return (placed, arrival), (parent.is_bulk, placed, tokens, arrival), (tokens, placed, arrival)


class FairQueue:
    def __init__(self) -> None:
        # These wait with no choice on a worker, so they count toward the queue's limit.
        self.unserved: set[ParentRequest] = set()
        self._orders: tuple[list[tuple[_Key, ParentRequest]], ...] = ([], [], [])
        self._keys: dict[ParentRequest, tuple[_Key, ...]] = {}
        self._parked: dict[ParentRequest, None] = {}
        self._changed: dict[ParentRequest, None] = {}  # Their places are out of date.
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        self._sort()
        return len(self._keys) + len(self._parked)

    def join(self, parent: ParentRequest) -> None:
        """Puts a parent behind all that have come so far."""
        parent.arrival = next(self._arrivals)
        self.update(parent)

    def update(self, parent: ParentRequest) -> None:
        """Must follow every change to a parent's choices. A thousand may change in a row."""
        self._changed[parent] = None
        if parent.queued and not (parent.is_paused or parent.placed):
            self.unserved.add(parent)
        else:
            self.unserved.discard(parent)

    def park(self, parent: ParentRequest) -> None:
        """Sets aside a parent that waits for something other than room, until `unpark`."""
        self._parked[parent] = None
        self.update(parent)

    def unpark(self) -> None:
        parked, self._parked = self._parked, {}
        for parent in parked:
            self.update(parent)

    def candidates(self) -> list[Request]:
        """Returns the head of the queue, and then those that may go if it has no room."""
        self._sort()
        firsts = dict.fromkeys(order[0][1] for order in self._orders if order)
        return [parent.next_choice for parent in firsts]

    def claim_free_room(self, request: Request) -> bool:
        """Returns whether a candidate may take room that is free, and charges it if so.

        The head lets others pass only up to a multiple of its own size, so it cannot starve.
        """
        head = self._orders[0][0][1].next_choice
        if request is head:
            return True
        if head.overtaken_tokens >= PATIENCE * head.tokens * head.parent.live:
            return False
        output_tokens = min(request.record.params.max_tokens, _CHARGED_OUTPUT_TOKENS)
        head.overtaken_tokens += request.tokens + output_tokens
        return True

    def _sort(self) -> None:
        for parent in self._changed:
            for order, key in zip(self._orders, self._keys.pop(parent, ()), strict=False):
                del order[bisect.bisect_left(order, (key,))]
            if parent.is_paused or not parent.queued:
                self._parked.pop(parent, None)
            elif parent not in self._parked:
                keys = self._keys[parent] = _sort_keys(parent)
                for order, key in zip(self._orders, keys, strict=True):
                    bisect.insort(order, (key, parent))
        self._changed.clear()


def yielding_to(
    parent: ParentRequest, preemptible: Iterable[ParentRequest], placed: int
) -> list[Request]:
    """Returns the choices that `parent` may preempt, in the order in which to take them.

    A parent gives up a choice only if it keeps as many as the other then has, so the two never take
    room back and forth. In the same way, all bulk requests together yield to all others together.
    Those others never yield to a bulk request. `placed` counts every choice on a worker.
    """
    bulk_placed = sum(len(other.placed) for other in preemptible if other.is_bulk)
    bulk_excess = 0 if parent.is_bulk else bulk_placed - (placed - bulk_placed + 1)
    share = len(parent.placed) + 1
    ranked: list[tuple[int, Request]] = []
    for other in preemptible:
        has_excess = len(other.placed) > share or (other.is_bulk and bulk_excess > 0)
        if has_excess and (other.is_bulk or not parent.is_bulk):
            # The choice with the least to compute again gets the highest rank, and goes first.
            ranked += enumerate(sorted(other.placed, key=lambda r: -r.tokens), 1)
    ranked.sort(key=lambda pair: (not pair[1].parent.is_bulk, -pair[0], pair[1].tokens))
    return [r for index, (rank, r) in enumerate(ranked) if rank > share or index < bulk_excess]
