"""The order in which one tenant's requests get workers.

The queue holds parents, so a request takes one place however many choices it has. No operation
looks through the queue.
"""

import bisect

from engine.scheduling.policy import PATIENCE
from router.dispatch.request import ParentRequest, Request

# A request with more choices than this is a bulk request.
MAX_INTERACTIVE_CHOICES = 8
# A request is expected to add at most this much to its answer, since `max_tokens` is often just the
# rest of the context.
_EXPECTED_OUTPUT_TOKENS = 128

_Key = tuple[int, ...]


def expected_output_tokens(request: Request, so_far: int = 0) -> int:
    return min(request.record.params.max_tokens - so_far, _EXPECTED_OUTPUT_TOKENS)


def _sort_keys(parent: ParentRequest) -> tuple[_Key, _Key, _Key]:
    """Returns a parent's place in each of three orders.

    The first order says whose turn it is. If that request has no room, the second finds the one
    with the best claim to another's room, and the third finds the one that needs the least room.
    In all of them, `priority` comes first.
    """
    placed, tokens, arrival = len(parent.placed), parent.next_choice.tokens, parent.arrival
    return (
        (parent.priority, placed, arrival),
        (parent.priority, parent.is_bulk, placed, tokens, arrival),
        (parent.priority, tokens, placed, arrival),
    )


class FairQueue:
    def __init__(self) -> None:
        # These wait with no choice on a worker, so they count toward the queue's limit.
        self.unserved: set[ParentRequest] = set()
        self._orders: tuple[list[tuple[_Key, ParentRequest]], ...] = ([], [], [])
        self._keys: dict[ParentRequest, tuple[_Key, ...]] = {}
        self._parked: dict[ParentRequest, None] = {}
        self._changed: dict[ParentRequest, None] = {}  # Their places are out of date.

    def __len__(self) -> int:
        self._sort()
        return len(self._keys) + len(self._parked)

    @property
    def head(self) -> Request | None:
        self._sort()
        return self._orders[0][0][1].next_choice if self._keys else None

    @property
    def is_head_overdue(self) -> bool:
        """The head lets others pass only up to a multiple of its own size, so it cannot starve."""
        head = self.head
        return bool(head and head.overtaken_tokens >= PATIENCE * head.tokens * head.parent.live)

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
        for parent in [each for each in self._parked if not each.awaits_slot]:
            del self._parked[parent]
            self.update(parent)

    def candidates(self) -> list[Request]:
        """Returns the head of the queue, and then those that may go if it has no room."""
        self._sort()
        firsts = dict.fromkeys(order[0][1] for order in self._orders if order)
        return [parent.next_choice for parent in firsts]

    def claim_free_room(self, request: Request) -> bool:
        """Returns whether a candidate may take room that is free, and charges it if so."""
        if not (head := self.head) or request is head:
            return True
        if self.is_head_overdue:
            return False
        head.overtaken_tokens += request.tokens + expected_output_tokens(request)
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
