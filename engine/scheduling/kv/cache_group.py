"""The interface of a group of layers that need only the end of a sequence.

The scheduler's own pool has a block for every position of a sequence. A group has a pool beside it,
whose blocks are cached under the same hashes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from engine.models.spec.cache import Group
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.kv.checkpoints import KEY_MASKS
from engine.scheduling.output import Row
from engine.scheduling.sequence import Sequence

# It is told of each block whose contents nobody may rely on any longer.
Poison = Callable[[int, Group], None]


class CacheGroup(ABC):
    name: Group
    lookback: int  # To go on from a place, a sequence needs this many blocks before it.

    def __init__(self, blocks: int, block_size: int, poison: Poison | None) -> None:
        on_discard = (lambda block: poison(block, self.name)) if poison else None
        self.pool = BlockPool(blocks, on_discard, KEY_MASKS[self.name])
        self._block_size = block_size

    def has(self, sequence: Sequence, index: int) -> bool:
        return sequence.block_hash(index, self._block_size) in self.pool

    def reusable_in_handoff(self, sequence: Sequence, blocks: int) -> int:
        """Of so many cached blocks, returns how many a handoff may leave out."""
        return blocks

    @abstractmethod
    def start_at(self, sequence: Sequence, blocks: int, is_remote: bool) -> None:
        """Gives a sequence what it needs to go on from this place, in place of what it had.

        If its KV `is_remote`, the handoff brings the rest of its prompt.
        """

    @abstractmethod
    def plan(self, step: list[tuple[Sequence, int]]) -> None:
        """Prepares each sequence for its next row, of so many tokens and its draft."""

    @abstractmethod
    def on_block_cached(self, sequence: Sequence, index: int, is_new: bool) -> None:
        """Hears that a block is final. If it `is_new`, the cache had no other with its hash."""

    @abstractmethod
    def record(self, sequence: Sequence, row: Row, is_running: bool) -> None:
        """Comes once for every row, after the sequence has gained that row's tokens."""

    @abstractmethod
    def keep_blocks(self, sequence: Sequence, count: int) -> None:
        """Frees what only rejected draft tokens needed."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds. Its rows hold their own until `record`."""

    def _hold(self, sequence: Sequence, indices: range) -> list[int]:
        """Takes the cached blocks at these indices."""
        hashes = [sequence.block_hash(index, self._block_size) for index in indices]
        allocated = self.pool.allocate(len(hashes), hashes)
        assert allocated and allocated[1] == len(hashes), "a checkpoint was evicted before its use"
        return allocated[0]
