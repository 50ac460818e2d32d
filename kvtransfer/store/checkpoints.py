"""How a prompt is looked up in the KV store, and how its checkpoint is fetched from there.

engine/scheduling/kv/checkpoints.py says what a checkpoint is. A model whose layers all keep every
token has no cache groups, so any stored prefix serves it.
"""

import functools
import itertools
from collections.abc import Sequence as Items

from engine.scheduling.kv.cache_group import CacheGroup
from engine.scheduling.kv.checkpoints import last_checkpoint
from engine.scheduling.sequence import Sequence
from kvtransfer.store.layout import Slice, StoreLayout, slice_name


def _needed(hashes: list[bytes], group: CacheGroup) -> list[bytes]:
    return hashes[max(0, len(hashes) - group.lookback) :]


def checkpoint_names(
    hashes: list[bytes], groups: Items[CacheGroup], layout: StoreLayout
) -> list[bytes]:
    """Returns the names of the values of the checkpoint that follows these blocks."""
    return [name for group in groups for name in layout.names(group.name, _needed(hashes, group))]


class Lookup:
    """Asks for the blocks after those that a worker has cached, and for any checkpoint there.

    A group's block is asked for by its last value, which is stored last.
    """

    def __init__(
        self,
        sequence: Sequence,
        prefix: list[bytes],
        cached: int,
        groups: Items[CacheGroup],
        layout: StoreLayout,
    ) -> None:
        self._sequence, self._cached, self._end = sequence, cached, len(prefix)
        self.names = prefix[cached:] if layout.has_kv else []
        self._blocks = len(self.names)
        self._groups: list[tuple[CacheGroup, int]] = []  # Each has the index of its block `cached`.
        for group in groups:
            self._groups.append((group, len(self.names)))
            last = layout.slices(group.name)[-1]
            self.names += [slice_name(each, group.name, last) for each in prefix[cached:]]

    def finish(self, missing: Items[int]) -> int:
        """Returns where the prompt can go on after a fetch, or 0 if a fetch gains nothing."""
        gaps = itertools.takewhile(lambda index: index < self._blocks, missing)
        shared, absent = next((self._cached + index for index in gaps), self._end), set(missing)
        if self._blocks:  # The prompt parts from a stored one here, so another may do so too.
            self._sequence.checkpoints.likely.add(shared)

        def has(first: int, index: int) -> bool:
            # The worker has the earlier blocks that are needed, as a part of its own checkpoint.
            return index < self._cached or first + index - self._cached not in absent

        needs = [(group.lookback, functools.partial(has, first)) for group, first in self._groups]
        end = last_checkpoint(shared, needs)
        return end if end > self._cached else 0


class CheckpointLanding:
    """Holds the blocks that a checkpoint is fetched into, and those of it that are cached."""

    def __init__(self, groups: Items[CacheGroup], layout: StoreLayout) -> None:
        self._groups, self._layout = groups, layout
        self._held: list[tuple[CacheGroup, bytes, int]] = []
        self.names: list[bytes] = []
        self.places: list[Slice] = []

    def reserve(self, hashes: list[bytes]) -> bool:
        """Takes room for the checkpoint that follows these blocks. Returns whether all fit."""
        for group in self._groups:
            # The cached ones come first, or making room for the others could evict them.
            for block_hash in sorted(_needed(hashes, group), key=lambda h: h not in group.pool):
                if (allocated := group.pool.allocate(1, [block_hash])) is None:
                    return False
                (block,), is_cached = allocated
                self._held.append((group, block_hash, block))
                if not is_cached:
                    self.names += self._layout.names(group.name, [block_hash])
                    slices = self._layout.slices(group.name)
                    self.places += [Slice(group.name, block, index) for index in slices]
        return True

    def cache(self) -> None:
        """Notes that every value has landed."""
        for group, block_hash, block in self._held:
            group.pool.cache_block(block, block_hash)

    def release(self) -> None:
        while self._held:
            group, _, block = self._held.pop()
            group.pool.free([block])
