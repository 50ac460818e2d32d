"""A worker's KV pool, addressed from outside by layer and absolute position."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from engine.backends.interface import Backend, LayerCache
from engine.backends.streams import streams_of
from engine.inputs import slots_of
from engine.messages import Capacity
from engine.models.spec import KVSpec


class KVCache:
    def __init__(self, backend: Backend, specs: Sequence[KVSpec], capacity: Capacity) -> None:
        self._backend = backend
        self._block_size = capacity.block_size
        blocks = capacity.blocks + 1  # With the scratch block.
        self.layers = [backend.allocate_cache(spec, blocks, self._block_size) for spec in specs]

    def pack(self, out: torch.Tensor, blocks: Sequence[int], layers: range, tokens: range) -> None:
        """Fills the bytes of `out` with [layer][keys, values][token][head][head_size]."""
        slots = self._slots(blocks, tokens)
        for cache, part in self._parts(out, layers, len(tokens)):
            self._backend.read_cache(part, cache, slots)

    def unpack(
        self, data: torch.Tensor, blocks: Sequence[int], layers: range, tokens: range
    ) -> None:
        slots = self._slots(blocks, tokens)
        for cache, part in self._parts(data, layers, len(tokens)):
            self._backend.write_cache(cache, slots, part)

    def fill(self, value: float, blocks: int | slice = slice(None)) -> None:
        for cache in self.layers:
            cache.keys[blocks].fill_(value)
            cache.values[blocks].fill_(value)

    def poison(self, block: int) -> None:
        """A test mode: whatever reads this block before writing it gets NaN."""
        streams = streams_of(self._backend)
        with streams.aside():  # Behind the queued steps, it could land on the next owner's frames.
            self.fill(torch.nan, block)
            streams.mark()()

    def _slots(self, blocks: Sequence[int], tokens: range) -> torch.Tensor:
        slots = slots_of(np.array(blocks), np.arange(tokens.start, tokens.stop), self._block_size)
        return torch.from_numpy(slots).to(self._backend.device, torch.int32)

    def _parts(
        self, data: torch.Tensor, layers: range, tokens: int
    ) -> Iterator[tuple[LayerCache, torch.Tensor]]:
        caches = [self.layers[layer] for layer in layers]
        parts = data.split([cache.spec.token_bytes * tokens for cache in caches])
        for cache, part in zip(caches, parts, strict=True):
            shape = (2, tokens, cache.spec.heads, cache.spec.head_size)
            yield cache, part.view(self._backend.options.dtype).view(shape)
