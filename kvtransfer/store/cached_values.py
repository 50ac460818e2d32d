"""Finds the store's values in a worker's own prefix cache."""

from collections.abc import Iterable

from engine.scheduling.kv.manager import KVCacheManager
from kvtransfer.store.layout import Place, Slice, StoreLayout, parse_name


class CachedValues:
    def __init__(self, kv: KVCacheManager, layout: StoreLayout) -> None:
        self._pool, self._groups = kv.pool, {str(group.name): group for group in kv.groups}
        sliced = sum(group.pool.size * len(layout.slices(group.name)) for group in kv.groups)
        self.size = kv.pool.size + sliced  # The cache holds at most so many.

    def find(self, names: Iterable[bytes]) -> list[Place]:
        """Returns the places of the cached values that `names` starts with."""
        places: list[Place] = []
        for block_hash, name, index in map(parse_name, names):
            group = self._groups.get(name)
            if not (found := (group.pool if group else self._pool).find([block_hash])):
                break
            places.append(Slice(group.name, found[0], index) if group else found[0])
        return places
