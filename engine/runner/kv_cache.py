"""A rank's part of the cache, addressed from outside by layer, head and absolute position."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import Cache, LatentCache, LayerCache, StateCache
from engine.backends.base import Backend
from engine.config import Shard
from engine.models.spec import CacheSpec, KVSpec, LatentSpec, ModelSpec, divisions, part_of
from engine.protocol.messages import Capacity
from engine.runner.page_faults import populate_in_background
from engine.scheduling.output import KVLocation


class KVCache:
    """A frame's bytes hold its layers one after another, each as:

    keys and values   [2][token][head][head_size]
    latents           [token][rank + rotary_size]
    a state           [taps - 1][group][channel], then [group][head][key][value]
    """

    def __init__(
        self, backend: Backend, model: ModelSpec, shard: Shard, capacity: Capacity
    ) -> None:
        self._backend, self._block_size = backend, capacity.block_size
        specs = model.shard(shard.rank, shard.ranks).cache_specs
        self.layers = [self._allocate(spec, capacity) for spec in specs]
        # For each layer, this is where the rank's heads or groups start among the whole model's.
        self._firsts = [
            part_of(divisions(spec), shard.rank, shard.ranks).start for spec in model.cache_specs
        ]

    def pack(
        self, out: Tensor, location: KVLocation, layers: Sequence[int], tokens: range, heads: range
    ) -> None:
        """`heads` counts among the whole model's, and for a state it counts groups."""
        slots = self._slots(location, tokens)
        for cache, part, own in self._parts(out, layers, len(tokens), heads):
            if isinstance(cache, StateCache):
                for piece, stored in _state_pieces(cache, part, location, own):
                    piece.copy_(stored)
            elif isinstance(cache, LatentCache):
                torch.index_select(_latent_words(cache), 0, slots, out=part.view(torch.int64))
            elif part.shape[2] == cache.spec.heads:
                self._backend.attention.read_cache(part, cache, slots)
            else:
                part.copy_(self._all_heads(cache, slots, part)[:, :, own])

    def unpack(
        self, data: Tensor, location: KVLocation, layers: Sequence[int], tokens: range, heads: range
    ) -> None:
        slots = self._slots(location, tokens)
        for cache, part, own in self._parts(data, layers, len(tokens), heads):
            if isinstance(cache, StateCache):
                for piece, stored in _state_pieces(cache, part, location, own):
                    stored.copy_(piece)
            elif isinstance(cache, LatentCache):
                _latent_words(cache).index_copy_(0, slots.long(), part.view(torch.int64))
            elif part.shape[2] == cache.spec.heads:
                self._backend.attention.write_cache(cache, slots, part)
            else:  # A backend writes whole tokens. No step reads these slots yet.
                whole = self._all_heads(cache, slots, part)
                whole[:, :, own] = part
                self._backend.attention.write_cache(cache, slots, whole)

    def fill(self, value: float, block: int | None = None) -> None:
        """Fills one block, or else every block and every state."""
        for cache in self.layers:
            if block is None or not isinstance(cache, StateCache):
                for tensor in cache.tensors:
                    (tensor if block is None else tensor[block]).fill_(value)

    def populate(self) -> None:
        """Touches every page, since a first touch would stall a step or a frame."""
        if not populate_in_background([each for cache in self.layers for each in cache.tensors]):
            self.fill(0)

    def poison(self, block: int) -> None:
        """Serves tests: whatever reads this block before writing it gets NaN."""
        runtime = self._backend.runtime
        # Behind the queued steps, the fill could land on the next owner's frames.
        with runtime.side_stream():
            self.fill(torch.nan, block)
            runtime.record_event()()

    def _allocate(self, spec: CacheSpec, capacity: Capacity) -> Cache:
        # Padding rows have one more block and one more state as their scratch.
        backend, blocks, states = self._backend, capacity.blocks + 1, capacity.max_num_seqs + 1
        if isinstance(spec, KVSpec):
            return backend.attention.allocate_cache(spec, blocks, self._block_size)
        if isinstance(spec, LatentSpec):
            shape = (blocks, self._block_size, spec.rank + spec.rotary_size)
            return LatentCache(
                spec, torch.empty(shape, dtype=getattr(torch, spec.dtype), device=backend.device)
            )
        shapes = (spec.taps - 1, spec.channels), (spec.heads, spec.key_size, spec.value_size)
        return StateCache(
            spec,
            *(torch.empty(states, *s, dtype=torch.float32, device=backend.device) for s in shapes),
        )

    def _slots(self, location: KVLocation, tokens: range) -> Tensor:
        blocks, offsets = np.divmod(np.arange(tokens.start, tokens.stop), self._block_size)
        slots = np.array(location.blocks)[blocks] * self._block_size + offsets
        return torch.from_numpy(slots).to(self._backend.device, torch.int32)

    def _all_heads(self, cache: LayerCache, slots: Tensor, like: Tensor) -> Tensor:
        whole = like.new_empty(2, len(slots), cache.spec.heads, cache.spec.head_size)
        self._backend.attention.read_cache(whole, cache, slots)
        return whole

    def _parts(
        self, data: Tensor, layers: Sequence[int], tokens: int, heads: range
    ) -> Iterator[tuple[Cache, Tensor, slice]]:
        """Yields each layer's cache, its typed part of `data`, and its heads within this rank."""
        for layer in layers:
            cache, first = self.layers[layer], self._firsts[layer]
            shape: tuple[int, ...]
            if isinstance(cache, StateCache):
                dtype, group_bytes = torch.float32, cache.spec.size_bytes // cache.spec.groups
                shape = (len(heads) * group_bytes // dtype.itemsize,)
            elif isinstance(cache, LatentCache):
                dtype, shape = cache.latents.dtype, (tokens, cache.latents.shape[2])
            else:
                dtype = getattr(torch, cache.spec.dtype)
                shape = (2, tokens, len(heads), cache.spec.head_size)
            part, data = data.tensor_split([math.prod(shape) * dtype.itemsize])
            yield (
                cache,
                part.view(dtype).view(shape),
                slice(heads.start - first, heads.stop - first),
            )


def _latent_words(cache: LatentCache) -> Tensor:
    """Returns a row for each slot, in a type that torch can index on every device, unlike FP8."""
    return cache.latents.flatten(0, 1).view(torch.int64)


def _state_pieces(
    cache: StateCache, part: Tensor, location: KVLocation, own: slice
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each piece of a frame with its place in the cache."""
    inputs = cache.inputs[location.state].unflatten(1, (cache.spec.groups, -1))[:, own]
    memories = cache.memories[location.state].unflatten(0, (cache.spec.groups, -1))[own]
    for piece, stored in zip(part.tensor_split([inputs.numel()]), (inputs, memories), strict=True):
        yield piece.view(stored.shape), stored
