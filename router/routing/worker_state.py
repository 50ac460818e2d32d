"""One worker as routing sees it: the room that it has, the prompts ahead, and what it caches."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.protocol.messages import CacheChanges, Capacity

# A decode worker holds slots for tokens that the router has not seen yet: up to two steps' worth.
_UNSEEN_TOKENS = 2


class Prompt(NamedTuple):
    cost_s: float
    earliest_end: float  # If it has had the worker to itself.
    keys: list[int]


class Backlog:
    """The prompts that a worker has yet to finish, and when it should be through with them."""

    def __init__(self) -> None:
        self.prompts: dict[str, Prompt] = {}  # By request id.
        self._free_at = self._least_s = self.total_s = 0.0

    def wait_s(self, now: float, own_s: float, chunk_s: float) -> float:
        """For a new prompt. Workers let it pass one that has more left, after the current chunk."""
        ahead_s = passed_s = 0.0
        for cost_s, earliest_end, _ in self.prompts.values():
            if earliest_end <= now + own_s:
                ahead_s += cost_s
            else:
                passed_s = chunk_s
        wait_s = ahead_s + passed_s
        return wait_s if wait_s <= self._least_s else min(self._left_s(now), wait_s)

    def add(self, request_id: str, cost_s: float, keys: list[int], now: float) -> None:
        self._free_at = now + self._left_s(now) + cost_s
        self.prompts[request_id] = Prompt(cost_s, now + cost_s, keys)
        self._bound()

    def remove(self, request_id: str) -> None:
        if self.prompts.pop(request_id, None):
            self._bound()

    def _left_s(self, now: float) -> float:
        """Held between bounds, so that the errors of prompts that are gone do not add up."""
        return min(max(self._free_at - now, self._least_s), self.total_s)

    def _bound(self) -> None:
        costs_s = [prompt.cost_s for prompt in self.prompts.values()]
        self.total_s = sum(costs_s)
        self._least_s = self.total_s - 0.9 * max(costs_s, default=0)  # One may be nearly done.


@dataclass(eq=False, slots=True)
class WorkerState:
    """It has an entry for each live request, so that a repeated update cannot skew it."""

    engine_id: str
    capacity: Capacity
    decodes: bool
    chunk_tokens: int  # The most that it prefills in a step.
    heard_at: int = 0  # The roster's count of reports at its last one.
    # By request id: the reports until one that is no longer watched can no longer harm it.
    unsettled: dict[str, int] = field(default_factory=dict)
    blocks: int = 0
    # Its blocks' keys, or None if it reuses none. A set would be walked by every full collection.
    cached: dict[int, None] | None = None
    backlog: Backlog = field(default_factory=Backlog)
    # Its recent prefill steps: the time that they took, and what the others would have taken.
    taken_s: float = 0.0
    usual_s: float = 0.0
    slowness: float = 1.0  # From those two.
    given_tokens: float = 0.0  # To prefill, recently.
    _held: dict[str, int] = field(default_factory=dict)  # Blocks, by request id.

    @property
    def requests(self) -> int:
        return len(self._held)

    def hold(self, request_id: str, tokens: int) -> int:
        """Returns how many tokens the request can gain before it has to be held anew."""
        blocks = self._blocks_for(tokens)
        self.blocks += blocks - self._held.get(request_id, 0)
        self._held[request_id] = blocks
        return blocks * self.capacity.block_size - tokens - (_UNSEEN_TOKENS if self.decodes else 0)

    def release(self, request_id: str) -> None:
        self.blocks -= self._held.pop(request_id, 0)
        self.backlog.remove(request_id)

    def has_room(self, tokens: int) -> bool:
        """A prefill worker gives a prompt its blocks only when its turn comes, and soon has them
        back. Sending the prompt elsewhere for lack of them would waste what is cached here.
        """
        return len(self._held) < self.capacity.max_num_seqs and (
            not self.decodes or self.has_blocks(tokens)
        )

    def has_blocks(self, tokens: int) -> bool:
        free = self.capacity.blocks - self.blocks
        is_plain = tokens + _UNSEEN_TOKENS <= free * self.capacity.block_size  # Quicker to tell.
        return is_plain or self._blocks_for(tokens) <= free

    def follow(self, changes: CacheChanges) -> None:
        if changes.is_whole:
            self.cached = {}
        if self.cached is not None:
            for key in array("Q", changes.evicted):
                self.cached.pop(key, None)
            self.cached |= dict.fromkeys(array("Q", changes.stored))

    def _blocks_for(self, tokens: int) -> int:
        blocks = self.capacity.blocks_for(tokens + _UNSEEN_TOKENS * self.decodes)
        return min(blocks, self.capacity.blocks) if self.decodes else blocks
