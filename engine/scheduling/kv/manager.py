"""Gives sequences their blocks in each of a worker's pools, and keeps the prefix cache."""

import functools
import itertools
import math
from collections.abc import Iterable

from engine.config import EngineSettings
from engine.protocol.messages import CacheChanges
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.kv.cache_group import CacheGroup, Poison
from engine.scheduling.kv.checkpoints import last_checkpoint
from engine.scheduling.kv.state_checkpoints import StateCheckpoints
from engine.scheduling.kv.window_blocks import WindowBlocks
from engine.scheduling.output import Row
from engine.scheduling.sequence import Sequence


class KVCacheManager:
    """`pool` has a block for every position. Only it can run out: see cache_group.py."""

    def __init__(self, settings: EngineSettings, pool: BlockPool, poison: Poison | None) -> None:
        self.pool, self._capacity = pool, settings.capacity
        self.groups: list[CacheGroup] = []
        if settings.cache_sizes.window:
            self.groups.append(WindowBlocks(settings, pool.size, poison))
        if settings.state_checkpoints:
            self.groups.append(StateCheckpoints(settings, poison))

    @property
    def draft_room(self) -> float:
        """Returns how many draft tokens the next step could take back."""
        pools = (group.pool for group in self.groups if group.name == "state")
        return min((pool.size - pool.held for pool in pools), default=math.inf)

    def contents(self) -> CacheChanges:
        stored = b"".join(pool.contents().stored for pool in self._pools())
        return CacheChanges(stored, is_whole=True)

    def changes(self) -> CacheChanges | None:
        if not self.groups:
            return self.pool.changes()
        if not (each := [changes for pool in self._pools() if (changes := pool.changes())]):
            return None
        return CacheChanges(b"".join(c.stored for c in each), b"".join(c.evicted for c in each))

    def reusable(self, sequence: Sequence, prefix: Iterable[bytes], is_remote: bool) -> int:
        """Returns how many of the blocks in `prefix` the sequence can skip."""
        blocks = len(self.pool.find(prefix))
        if is_remote:
            for group in self.groups:
                blocks = group.reusable_in_handoff(sequence, blocks)
            return blocks
        needs = [(group.lookback, functools.partial(group.has, sequence)) for group in self.groups]
        return last_checkpoint(blocks, needs)

    def allocate(
        self, sequence: Sequence, tokens: int, prefix: Iterable[bytes], is_remote: bool
    ) -> bool:
        """Gives a sequence its first blocks, for so many tokens, or else none."""
        if self.groups:
            prefix = list(prefix)
            shared, hits = len(self.pool.find(prefix)), self.reusable(sequence, prefix, is_remote)
            sequence.checkpoints.likely |= {shared, hits}
            prefix = itertools.islice(prefix, hits)
        if (allocated := self.pool.allocate(self._capacity.blocks_for(tokens), prefix)) is None:
            return False
        blocks, sequence.cached_blocks = allocated
        sequence.add_blocks(blocks)
        self.start_at(sequence, sequence.cached_blocks, is_remote)
        return True

    def start_at(self, sequence: Sequence, blocks: int, is_remote: bool = False) -> None:
        for group in self.groups:
            group.start_at(sequence, blocks, is_remote)

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        missing = self._capacity.blocks_for(tokens) - len(sequence.blocks)
        if missing <= 0:
            return True
        if allocated := self.pool.allocate(missing):
            sequence.add_blocks(allocated[0])
        return allocated is not None

    def plan(self, step: list[tuple[Sequence, int]]) -> None:
        for group in self.groups:
            group.plan(step)

    def record(self, sequence: Sequence, row: Row, is_running: bool) -> None:
        for group in self.groups:
            group.record(sequence, row, is_running)

    def cache_blocks(self, sequence: Sequence, computed_tokens: int) -> None:
        if not sequence.caches_prefix:
            return
        size = self._capacity.block_size
        for index in range(sequence.cached_blocks, computed_tokens // size):
            is_new = self.pool.cache_block(sequence.blocks[index], sequence.block_hash(index, size))
            sequence.cached_blocks = index + 1
            for group in self.groups:
                group.on_block_cached(sequence, index, is_new)

    def keep_tokens(self, sequence: Sequence, tokens: int) -> None:
        """Frees the blocks that lie wholly after so many tokens."""
        count = self._capacity.blocks_for(tokens)
        self.pool.free(sequence.keep_blocks(count))
        for group in self.groups:
            group.keep_blocks(sequence, count)

    def free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.blocks)
        for group in self.groups:
            group.free(sequence)

    def _pools(self) -> list[BlockPool]:
        return [self.pool, *(group.pool for group in self.groups)]
