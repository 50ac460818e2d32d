"""The saved states of recurrent layers: for the prefix cache, and to take draft tokens back.

A sequence's current state is in its request row. A scan can start from a saved state instead, and
save others on its way. So a block of this pool is one state, and it is cached under the hash of the
block of tokens that it follows.
"""

from collections.abc import Iterator

from engine.config import EngineSettings
from engine.scheduling.kv.cache_group import CacheGroup, Poison
from engine.scheduling.output import Row
from engine.scheduling.sequence import Sequence


class StateCheckpoints(CacheGroup):
    name, lookback = "state", 1

    def __init__(self, settings: EngineSettings, poison: Poison | None) -> None:
        super().__init__(settings.state_checkpoints, settings.capacity.block_size, poison)

    def start_at(self, sequence: Sequence, blocks: int, is_remote: bool) -> None:
        held = self._hold(sequence, range(blocks - 1, blocks)) if blocks and not is_remote else [0]
        self.free(sequence)
        (sequence.first_state,) = held

    def plan(self, step: list[tuple[Sequence, int]]) -> None:
        # Drafts come first. The policy has left room for them, and the rest are optional.
        for sequence, count in step:
            first = sequence.num_computed_tokens + count
            for end in range(first, first + len(sequence.draft)):
                is_saved = self._save(sequence, end)
                assert is_saved, "a draft token has no state to be taken back to"
        for sequence, count in step:
            for end in self._wanted_ends(sequence, count + len(sequence.draft)):
                self._save(sequence, end)

    def on_block_cached(self, sequence: Sequence, index: int, is_new: bool) -> None:
        """Does nothing, since `record` has the states."""

    def record(self, sequence: Sequence, row: Row, is_running: bool) -> None:
        size, done = self._block_size, [row.first_state] if row.first_state else []
        for end, state in sorted(row.saved_states):
            # A block that the cache has been offered is final, and so is the state after it.
            if end % size == 0 and end // size <= sequence.cached_blocks:
                self.pool.cache_block(state, sequence.block_hash(end // size - 1, size))
                if not row.is_prefill and end - size >= sequence.prefill_end:
                    # Of an answer, only the last checkpoint is likely to be used.
                    self.pool.demote(sequence.block_hash(end // size - 2, size))
            if is_running and row.drafted and end == len(sequence.tokens) - 1 < row.end:
                sequence.first_state = state  # The rest of the draft was rejected.
            else:
                done.append(state)
        self.pool.free(done[::-1])

    def keep_blocks(self, sequence: Sequence, count: int) -> None:
        """Does nothing, since `record` has freed the states of rejected draft tokens."""

    def free(self, sequence: Sequence) -> None:
        if state := sequence.first_state:
            sequence.first_state = 0
            self.pool.free([state])

    def _wanted_ends(self, sequence: Sequence, tokens: int) -> Iterator[int]:
        """Yields the ends of blocks within the next row whose state the cache wants and lacks."""
        size, start = self._block_size, sequence.num_computed_tokens
        if not sequence.caches_prefix:
            return
        for place in range((start + tokens) // size, start // size, -1):
            if start >= sequence.prefill_end or (
                sequence.checkpoints.any_within(place, place) and not self.has(sequence, place - 1)
            ):
                yield place * size

    def _save(self, sequence: Sequence, end: int) -> bool:
        if end not in sequence.saved_states and (allocated := self.pool.allocate(1)):
            (sequence.saved_states[end],) = allocated[0]
        return end in sequence.saved_states
