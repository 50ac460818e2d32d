"""What each worker is loaded with, and which of those that have room gets the next request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.messages import Capacity

# A decode worker holds slots for tokens that the router has not seen yet: up to two steps' worth.
_UNSEEN_TOKENS = 2
POLICIES = ("cache_aware", "least_loaded", "round_robin")


@dataclass(eq=False)
class Load:
    """Summed from an entry for each live request, so that a repeated update cannot skew it."""

    engine_id: str
    capacity: Capacity
    decodes: bool
    heard_at: int = 0  # The roster's count of reports at its last one.
    # By request id: the reports until one that it was relieved of can no longer harm it.
    unsettled: dict[str, int] = field(default_factory=dict)
    _held: dict[str, int] = field(default_factory=dict)  # Blocks, by request id.

    @property
    def blocks(self) -> int:
        return sum(self._held.values())

    @property
    def requests(self) -> int:
        return len(self._held)

    def hold(self, request_id: str, tokens: int) -> int:
        """Returns how many tokens the request can gain before it has to be held anew."""
        blocks = self._held[request_id] = self._blocks_for(tokens)
        return blocks * self.capacity.block_size - tokens - (_UNSEEN_TOKENS if self.decodes else 0)

    def release(self, request_id: str) -> None:
        self._held.pop(request_id, None)

    def has_room(self, tokens: int) -> bool:
        return (
            len(self._held) < self.capacity.max_num_seqs
            and self.blocks + self._blocks_for(tokens) <= self.capacity.blocks
        )

    def _blocks_for(self, tokens: int) -> int:
        if self.decodes:
            tokens = min(tokens + _UNSEEN_TOKENS, self.capacity.tokens)
        return self.capacity.blocks_for(tokens)


class LeastLoaded:
    """Among equals, the one that has waited longest for a request."""

    def __init__(self) -> None:
        self._picks = 0
        self._last_pick: dict[str, int] = {}

    def pick(self, candidates: Sequence[Load]) -> Load:
        choice = min(candidates, key=lambda c: (c.blocks, self._last_pick.get(c.engine_id, 0)))
        self._picks += 1
        self._last_pick[choice.engine_id] = self._picks
        return choice
