"""What each worker is loaded with, and which of those that have room gets the next request."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.messages import Capacity

# A decode worker holds slots for tokens that the router has not seen yet: up to two steps' worth.
_UNSEEN_TOKENS = 2


@dataclass
class Load:
    """Summed anew from the live requests for each round of dispatch, so that it cannot drift."""

    engine_id: str
    capacity: Capacity
    decodes: bool
    requests: int = 0
    blocks: int = 0

    def add(self, tokens: int) -> None:
        self.requests += 1
        self.blocks += self._blocks_for(tokens)

    def has_room(self, tokens: int) -> bool:
        return (
            self.requests < self.capacity.max_num_seqs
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
