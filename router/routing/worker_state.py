"""One worker as routing sees it: its free capacity, its unfinished prompts and its cache."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.models.spec.cache import Group
from engine.protocol.messages import DEFAULT_TENANT, Adapter, CacheChanges, Capacity, Headroom
from router.routing.image_index import ImageIndex

# A decode worker holds slots for up to two steps of tokens that the dispatcher has not seen yet.
_UNSEEN_TOKENS = 2


class PromptCost(NamedTuple):
    """A policy's prediction of the work that a prompt adds to a worker."""

    time_s: float
    tokens: int
    block_keys: list[int]  # Later prompts can expect these blocks in the worker's cache.


class _PendingPrompt(NamedTuple):
    cost_s: float
    earliest_end: float  # The prompt ends then if it has the worker to itself.
    block_keys: list[int]
    tenant: str


class Backlog:
    """The prompts that a worker has yet to finish, and when it should have finished them."""

    def __init__(self) -> None:
        self.prompts: dict[str, _PendingPrompt] = {}  # The keys are request ids.
        self._free_at = self._least_s = self.total_s = 0.0

    def wait_s(
        self, now: float, own_s: float, chunk_s: float, tenant: str = DEFAULT_TENANT
    ) -> float:
        """Predicts the wait of a new prompt that takes `own_s`.

        A worker lets it overtake a prompt that has more left, after the current chunk. If its
        tenant has no prompt there, it overtakes them all.
        """
        ahead_s, overtaken_s, is_newcomer = 0.0, 0.0, True
        for cost_s, earliest_end, _, other in self.prompts.values():
            is_newcomer = is_newcomer and other != tenant
            if earliest_end <= now + own_s:
                ahead_s += cost_s
            else:
                overtaken_s = chunk_s
        wait_s = min(chunk_s, self.total_s) if is_newcomer else ahead_s + overtaken_s
        return wait_s if wait_s <= self._least_s else min(self._left_s(now), wait_s)

    def add(
        self, request_id: str, cost: PromptCost, now: float, tenant: str = DEFAULT_TENANT
    ) -> None:
        self._free_at = now + self._left_s(now) + cost.time_s
        self.prompts[request_id] = _PendingPrompt(
            cost.time_s, now + cost.time_s, cost.block_keys, tenant
        )
        self._update_bounds()

    def remove(self, request_id: str) -> None:
        if self.prompts.pop(request_id, None):
            self._update_bounds()

    def _left_s(self, now: float) -> float:
        """The bounds keep the prediction errors of finished prompts from adding up."""
        return min(max(self._free_at - now, self._least_s), self.total_s)

    def _update_bounds(self) -> None:
        costs_s = [prompt.cost_s for prompt in self.prompts.values()]
        self.total_s = sum(costs_s)
        # One of the prompts may be nearly done.
        self._least_s = self.total_s - 0.9 * max(costs_s, default=0)


@dataclass(eq=False, slots=True)
class WorkerState:
    """Blocks are counted for each request, so a repeated update cannot skew the total."""

    engine_id: str
    capacity: Capacity
    decodes: bool
    chunk_tokens: int  # The worker prefills at most this many tokens in a step.
    lookbacks: dict[Group, int] = field(default_factory=dict)  # See Report.
    generation: int = 0  # See WorkerEntry for these two.
    model_version: int = 0
    encodes_images: bool = False
    blocks: int = 0
    # This holds the keys of the cached blocks, and is None without prefix caching. It is a dict
    # because every full garbage collection would walk a set.
    cached: dict[int, None] | None = None
    backlog: Backlog = field(default_factory=Backlog)
    headroom: Headroom = field(default_factory=Headroom)
    last_decision: int = 0  # This is the serial number of the last decision that chose the worker.
    recent_prefill_tokens: float = 0.0
    # The slowdown compares the time that the worker's recent prefill steps took with the time that
    # the cluster's step-time model predicts for them.
    slowdown: float = 1.0
    measured_s: float = 0.0
    predicted_s: float = 0.0
    # Adapters go by their digests. Its requests hold those that are counted, and others may still
    # lie in its slots.
    adapter_slots: int = 0
    held_adapters: Counter[str] = field(default_factory=Counter)
    loaded_adapters: set[str] = field(default_factory=set)
    images: ImageIndex = field(default_factory=ImageIndex)
    _adapter_by_request: dict[str, str] = field(default_factory=dict)
    _blocks_by_request: dict[str, int] = field(default_factory=dict)

    @property
    def requests(self) -> int:
        return len(self._blocks_by_request)

    def hold(self, request_id: str, tokens: int) -> int:
        """Counts a request's blocks, and returns how many tokens it can gain within them."""
        blocks = self._blocks_for(tokens)
        self.blocks += blocks - self._blocks_by_request.get(request_id, 0)
        self._blocks_by_request[request_id] = blocks
        return blocks * self.capacity.block_size - tokens - (_UNSEEN_TOKENS if self.decodes else 0)

    def release(self, request_id: str) -> None:
        self.blocks -= self._blocks_by_request.pop(request_id, 0)
        self.backlog.remove(request_id)
        if digest := self._adapter_by_request.pop(request_id, None):
            self.held_adapters -= Counter([digest])

    def hold_adapter(self, request_id: str, adapter: Adapter) -> None:
        self._adapter_by_request[request_id] = adapter.digest
        self.held_adapters[adapter.digest] += 1
        self.loaded_adapters.add(adapter.digest)

    def must_load(self, adapter: Adapter | None) -> bool:
        if adapter is None:
            return False
        return (
            adapter.digest not in self.loaded_adapters and adapter.digest not in self.held_adapters
        )

    def has_slot(self, adapter: Adapter) -> bool:
        """As with blocks, a prefill worker soon has its slots back, so its prompts wait there."""
        held = self.held_adapters
        return not self.decodes or adapter.digest in held or len(held) < self.adapter_slots

    def has_capacity(self, tokens: int) -> bool:
        """Only a decode worker needs free blocks to take a request.

        A prefill worker gives a prompt its blocks when its turn comes, and soon has them back.
        Sending the prompt elsewhere for lack of them would waste what the worker has cached.
        """
        return len(self._blocks_by_request) < self.capacity.max_num_seqs and (
            not self.decodes or self.has_blocks(tokens)
        )

    def shortfall(self, tokens: int) -> tuple[int, int]:
        """Returns the rows and the blocks that must come free before `has_capacity` holds."""
        blocks = self.blocks + self._blocks_for(tokens) - self.capacity.blocks
        return self.requests + 1 - self.capacity.max_num_seqs, blocks if self.decodes else 0

    def blocks_of(self, request_id: str) -> int:
        return self._blocks_by_request[request_id]

    def has_blocks(self, tokens: int) -> bool:
        free = self.capacity.blocks - self.blocks
        # The first comparison is quicker, and settles most cases.
        fits_easily = tokens + _UNSEEN_TOKENS <= free * self.capacity.block_size
        return fits_easily or self._blocks_for(tokens) <= free

    def update_cache(self, changes: CacheChanges) -> None:
        if changes.is_whole:
            self.cached = {}
        if self.cached is not None:
            for key in array("Q", changes.evicted):
                self.cached.pop(key, None)
            self.cached |= dict.fromkeys(array("Q", changes.stored))

    def _blocks_for(self, tokens: int) -> int:
        if not self.decodes:
            return self.capacity.blocks_for(tokens)
        return min(self.capacity.blocks_for(tokens + _UNSEEN_TOKENS), self.capacity.blocks)
