"""The blocks of layers with a sliding window. A sequence frees those behind its window.

The pool is large enough for whatever the scheduler's own pool admits: see
`EngineSettings.window_blocks`. So nothing waits for these blocks, or is preempted for them.
"""

from array import array

from engine.config import EngineSettings
from engine.models.spec.cache import window_start
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.scheduling.kv.cache_group import CacheGroup, Poison
from engine.scheduling.kv.checkpoints import first_window_block, window_lookback
from engine.scheduling.output import Row
from engine.scheduling.sequence import Sequence


class WindowBlocks(CacheGroup):
    name = "window"

    def __init__(self, settings: EngineSettings, kv_blocks: int, poison: Poison | None) -> None:
        self._capacity, self._window = settings.capacity, settings.cache_sizes.window
        super().__init__(settings.window_blocks(kv_blocks), self._capacity.block_size, poison)
        self.lookback = window_lookback(self._window, self._block_size)

    def reusable_in_handoff(self, sequence: Sequence, blocks: int) -> int:
        needed = range(self._first_block(sequence.prefill_end), blocks)
        return next((index for index in needed if not self.has(sequence, index)), blocks)

    def start_at(self, sequence: Sequence, blocks: int, is_remote: bool) -> None:
        position = sequence.prefill_end if is_remote else blocks * self._block_size
        first = self._first_block(position)
        held = self._hold(sequence, range(first, blocks))
        self.free(sequence)
        sequence.window_blocks = array("i", [SCRATCH_BLOCK] * first + held)
        sequence.first_window_block = first
        # A handoff may begin in the middle of a block, which no other sequence could then use.
        whole = self._capacity.blocks_for(window_start(position, self._window))
        sequence.first_own_window_block = max(blocks, whole)
        self._extend(sequence, position)

    def plan(self, step: list[tuple[Sequence, int]]) -> None:
        for sequence, count in step:
            self._extend(sequence, sequence.num_computed_tokens + count + len(sequence.draft))

    def on_block_cached(self, sequence: Sequence, index: int, is_new: bool) -> None:
        if index >= sequence.first_own_window_block:
            # Whoever shares a block of KV then shares this one, which keeps the pool's bound.
            block_hash = sequence.block_hash(index, self._block_size)
            self.pool.cache_block(sequence.window_blocks[index], block_hash, replaces=is_new)

    def record(self, sequence: Sequence, row: Row, is_running: bool) -> None:
        first = self._first_block(row.end if row.is_prefill else len(sequence.tokens) - 1)
        for index in range(sequence.first_window_block, min(first, len(sequence.window_blocks))):
            self.pool.free([sequence.window_blocks[index]])
            # Otherwise one long prompt would push every other sequence's end out of the cache.
            is_wanted = sequence.checkpoints.any_within(index + 1, index + self.lookback)
            if index < sequence.cached_blocks and not is_wanted:
                self.pool.demote(sequence.block_hash(index, self._block_size))
            sequence.first_window_block = index + 1

    def keep_blocks(self, sequence: Sequence, count: int) -> None:
        self.pool.free(sequence.keep_window_blocks(count))

    def free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.keep_window_blocks(0)[sequence.first_window_block :])

    def _first_block(self, position: int) -> int:
        return first_window_block(position, self._window, self._block_size)

    def _extend(self, sequence: Sequence, tokens: int) -> None:
        if (missing := self._capacity.blocks_for(tokens) - len(sequence.window_blocks)) > 0:
            allocated = self.pool.allocate(missing)
            assert allocated, "the pool of window blocks is smaller than its bound"
            sequence.window_blocks = sequence.window_blocks + array("i", allocated[0])
