"""Prefill with a shared pool: a prompt pauses for its lookup, and then for its fetch.

The lookup needs no blocks, so a prompt that the pool lacks is still admitted as late as possible.
"""

from engine.config import WorkerSettings
from engine.protocol.kv_store import StoreCounters
from engine.protocol.messages import AttemptId, Counters
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.scheduler import PATIENCE, Sequence
from kvtransfer.store.client import FetchEnded, Found, Landed, StoreClient
from prefill.scheduler import PrefillScheduler


class PoolScheduler(PrefillScheduler):
    def __init__(self, settings: WorkerSettings, pool: BlockPool, counters: Counters) -> None:
        super().__init__(settings.engine, pool, counters)
        self._pool_counters = counters.pool = StoreCounters()
        self.client = StoreClient(settings, pool, self._pool_counters)
        self._looking: dict[AttemptId, int] = {}  # With the block that each lookup starts at.
        self._pooled: dict[AttemptId, range] = {}  # The blocks that the pool had, until admission.
        self._fetching: Sequence | None = None
        self._offered: dict[AttemptId, int] = {}  # Leading blocks.

    def look_up(self, sequence: Sequence, now: float) -> None:
        prefix = list(self._prefix(sequence))
        cached = len(self._pool.find(prefix))
        if cached < len(prefix) and self.client.look_up(sequence.key, prefix[cached:], now):
            self._looking[sequence.key] = cached

    def hear(self, news: Found | Landed | FetchEnded) -> None:
        if isinstance(news, Found):
            if (first := self._looking.pop(news.key, None)) is not None:
                self._pooled[news.key] = pooled = range(first, first + news.blocks)
                self.waiting[news.key].arrived -= self._head_start(pooled)
            return
        assert self._fetching is not None
        sequence = self._fetching
        if isinstance(news, FetchEnded):
            self._fetching = None
            self.unpin(sequence)
        elif self.running.get(sequence.key) is sequence:
            tokens = news.blocks * self._capacity.block_size
            sequence.cached = sequence.planned = sequence.planned + tokens
            self._pool_counters.hit_tokens += tokens
            super()._publish(sequence, sequence.planned)

    def end(self, key: AttemptId) -> None:
        self.client.cancel_lookup(key)
        if self._fetching and self._fetching.key == key:
            self.client.end_fetch()
        for table in (self._looking, self._pooled, self._offered):
            table.pop(key, None)
        super().end(key)

    def _is_paused(self, sequence: Sequence) -> bool:
        if sequence.key in self._looking or sequence is self._fetching:
            return True
        # Fetches take turns, and this one may find in the cache what the one before has brought.
        if self._fetching and (pooled := self._pooled.get(sequence.key)):
            return len(self._pool.find(self._prefix(sequence))) < pooled.stop
        return False

    def _admit(self, sequence: Sequence, tokens: int) -> bool:
        if not super()._admit(sequence, tokens):
            return False
        if pooled := self._pooled.pop(sequence.key, None):
            sequence.arrived += self._head_start(pooled)
            if wanted := range(sequence.published, pooled.stop):
                self._fetching = self.hold(sequence.key)
                hashes = [self._hash(sequence, index) for index in wanted]
                self.client.fetch(hashes, sequence.blocks[wanted.start : wanted.stop])
        return True

    def _publish(self, sequence: Sequence, computed: int) -> None:
        super()._publish(sequence, computed)
        first, shape = self._offered.get(sequence.key, 0), self.client.shape
        # A longer prompt would push its own head out of the pool.
        fresh = range(first, min(sequence.published, shape.pool_blocks))
        # After the first token, which then pays nothing. But in a crowded cache, the next prompt
        # would evict the blocks by then.
        is_crowded = 2 * self._pool.held > self._capacity.blocks
        is_due = computed >= sequence.prefill_end or (
            is_crowded and len(fresh) >= shape.piece_blocks
        )
        if fresh and is_due:
            self._offered[sequence.key] = fresh.stop
            self.client.offer([self._hash(sequence, index) for index in fresh])

    def _head_start(self, pooled: range) -> int:
        """In the order of prompts, what the pool has counts as cached."""
        return PATIENCE * len(pooled) * self._capacity.block_size
