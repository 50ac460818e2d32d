"""A rank's part of the cache, addressed from outside by layer, head and absolute position."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.backends.interface import Backend, LayerCache
from engine.backends.ops import LatentCache, StateCache
from engine.backends.streams import streams_of
from engine.config import Shard
from engine.models.spec import CacheSpec, KVSpec, LatentSpec, ModelSpec, divisions, part_of
from engine.protocol.messages import Capacity
from engine.runner.input_batch import slots_of
from engine.scheduling.output import KVLocation

Cache = LayerCache | LatentCache | StateCache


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
        # Each layer's first head or group here, among the whole model's.
        self._firsts = [
            part_of(divisions(spec), shard.rank, shard.ranks).start for spec in model.cache_specs
        ]

    def pack(
        self, out: Tensor, room: KVLocation, layers: Sequence[int], tokens: range, heads: range
    ) -> None:
        """`heads` counts among the whole model's, and for a state it counts groups."""
        slots = self._slots(room, tokens)
        for cache, part, own in self._parts(out, layers, len(tokens), heads):
            if isinstance(cache, StateCache):
                for piece, stored in _state_pieces(cache, part, room, own):
                    piece.copy_(stored)
            elif isinstance(cache, LatentCache):
                torch.index_select(cache.latents.flatten(0, 1), 0, slots, out=part)
            elif part.shape[2] == cache.spec.heads:
                self._backend.read_cache(part, cache, slots)
            else:
                part.copy_(self._all_heads(cache, slots, part)[:, :, own])

    def unpack(
        self, data: Tensor, room: KVLocation, layers: Sequence[int], tokens: range, heads: range
    ) -> None:
        slots = self._slots(room, tokens)
        for cache, part, own in self._parts(data, layers, len(tokens), heads):
            if isinstance(cache, StateCache):
                for piece, stored in _state_pieces(cache, part, room, own):
                    stored.copy_(piece)
            elif isinstance(cache, LatentCache):
                cache.latents.flatten(0, 1).index_copy_(0, slots.long(), part)
            elif part.shape[2] == cache.spec.heads:
                self._backend.write_cache(cache, slots, part)
            else:  # A backend writes whole tokens. No step reads these slots yet.
                whole = self._all_heads(cache, slots, part)
                whole[:, :, own] = part
                self._backend.write_cache(cache, slots, whole)

    def fill(self, value: float, block: int | None = None) -> None:
        """One block, or everything."""
        for cache in self.layers:
            if isinstance(cache, StateCache):
                pools = [cache.inputs, cache.memories] if block is None else []
            elif isinstance(cache, LatentCache):
                pools = [cache.latents]
            else:
                pools = [cache.keys, cache.values]
            for pool in pools:
                (pool if block is None else pool[block]).fill_(value)

    def poison(self, block: int) -> None:
        """A test mode: whatever reads this block before writing it gets NaN."""
        streams = streams_of(self._backend)
        with streams.aside():  # Behind the queued steps, it could land on the next owner's frames.
            self.fill(torch.nan, block)
            streams.mark()()

    def _allocate(self, spec: CacheSpec, capacity: Capacity) -> Cache:
        # With the scratch block and the scratch state.
        backend, blocks, states = self._backend, capacity.blocks + 1, capacity.max_num_seqs + 1
        if isinstance(spec, KVSpec):
            return backend.allocate_cache(spec, blocks, self._block_size)
        if isinstance(spec, LatentSpec):
            shape = (blocks, self._block_size, spec.rank + spec.rotary_size)
            return LatentCache(
                spec, torch.empty(shape, dtype=backend.options.dtype, device=backend.device)
            )
        shapes = (spec.taps - 1, spec.channels), (spec.heads, spec.key_size, spec.value_size)
        return StateCache(
            spec,
            *(torch.empty(states, *s, dtype=torch.float32, device=backend.device) for s in shapes),
        )

    def _slots(self, room: KVLocation, tokens: range) -> Tensor:
        positions = np.arange(tokens.start, tokens.stop)
        slots = slots_of(np.array(room.blocks), positions, self._block_size)
        return torch.from_numpy(slots).to(self._backend.device, torch.int32)

    def _all_heads(self, cache: LayerCache, slots: Tensor, like: Tensor) -> Tensor:
        whole = like.new_empty(2, len(slots), cache.spec.heads, cache.spec.head_size)
        self._backend.read_cache(whole, cache, slots)
        return whole

    def _parts(
        self, data: Tensor, layers: Sequence[int], tokens: int, heads: range
    ) -> Iterator[tuple[Cache, Tensor, slice]]:
        """Each layer's bytes in their own type and shape, with the heads as this rank counts."""
        for layer in layers:
            cache, first, dtype = (
                self.layers[layer],
                self._firsts[layer],
                self._backend.options.dtype,
            )
            shape: tuple[int, ...]
            if isinstance(cache, StateCache):
                dtype, shape = (
                    torch.float32,
                    (cache.spec.size_bytes // 4 // cache.spec.groups * len(heads),),
                )
            elif isinstance(cache, LatentCache):
                shape = tokens, cache.latents.shape[2]
            else:
                shape = 2, tokens, len(heads), cache.spec.head_size
            part, data = data.tensor_split([math.prod(shape) * dtype.itemsize])
            yield (
                cache,
                part.view(dtype).view(shape),
                slice(heads.start - first, heads.stop - first),
            )


def _state_pieces(
    cache: StateCache, part: Tensor, room: KVLocation, own: slice
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each piece of a frame with its place in the pool."""
    inputs = cache.inputs[room.state].unflatten(1, (cache.spec.groups, -1))[:, own]
    memories = cache.memories[room.state].unflatten(0, (cache.spec.groups, -1))[own]
    for piece, stored in zip(part.tensor_split([inputs.numel()]), (inputs, memories), strict=True):
        yield piece.view(stored.shape), stored
