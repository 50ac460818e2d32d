"""A rank's part of the cache, addressed from outside by layer, head and absolute position."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import Cache, LatentCache, LayerCache, StateCache
from engine.backends.base import Backend
from engine.config import EngineSettings
from engine.models.spec import CacheSpec, KVSpec, LatentSpec, divisions, part_of
from engine.models.spec.cache import Group, group_of
from engine.runner.page_faults import populate_in_background
from engine.scheduling.output import KVLocation


class KVCache:
    """A frame's bytes hold its layers one after another, each as:

    keys and values   [2][token][head][head_size]
    latents           [token][rank + rotary_size]
    a state           [taps - 1][group][channel], then [group][head][key][value]
    """

    def __init__(self, backend: Backend, settings: EngineSettings, blocks: int | None) -> None:
        """With `blocks` None, it has only the scratch block and the scratch state."""
        shard, capacity = settings.shard, settings.capacity
        self._backend, self._block_size = backend, capacity.block_size
        self._request_rows = capacity.max_num_seqs  # Saved states follow theirs.
        counts = dict.fromkeys(get_args(Group), 0)
        if blocks is not None:
            counts["kv"], counts["window"] = blocks, settings.window_blocks(blocks)
            counts["state"] = capacity.max_num_seqs + settings.state_checkpoints
        # Padding rows have one more block and one more state as their scratch.
        specs = settings.own_model.cache_specs
        self.layers = [self._allocate(spec, counts[group_of(spec)] + 1) for spec in specs]
        # For each layer, these are the rank's heads or groups among the whole model's.
        self._heads = [
            part_of(divisions(spec), shard.rank, shard.ranks) for spec in settings.model.cache_specs
        ]

    def pack(
        self,
        out: Tensor,
        location: KVLocation,
        layers: Sequence[int],
        tokens: range,
        heads: range | None = None,
    ) -> None:
        """The layers are of one group. By default, it copies all of this rank's heads.

        `heads` counts among the whole model's, and for a state it counts groups.
        """
        slots = self.slots(location, layers, tokens)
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
        self,
        data: Tensor,
        location: KVLocation,
        layers: Sequence[int],
        tokens: range,
        heads: range | None = None,
    ) -> None:
        slots = self.slots(location, layers, tokens)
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

    def slots(self, location: KVLocation, layers: Sequence[int], tokens: range) -> Tensor:
        """Queues an upload of where these tokens are. A state has one slot for all of them."""
        group, size = group_of(self.layers[layers[0]].spec), self._block_size
        if group == "state":
            return self._backend.runtime.upload([location.state], torch.int32)
        table = location.window_blocks if group == "window" else location.blocks
        first, offset = divmod(tokens.start, size)
        blocks = np.array(table[first : -(-tokens.stop // size)], np.int32)
        slots = (blocks[:, None] * size + np.arange(size, dtype=np.int32)).ravel()
        return self._backend.runtime.upload(slots[offset : offset + len(tokens)], torch.int32)

    def planes(self, layers: Sequence[int], heads: range) -> list[Tensor] | None:
        """Returns views of the cache as [slots, int64 words], in the order of a frame's bytes.

        It returns None if the backend has a layout of its own, or rows are not whole words.
        """
        planes: list[Tensor] = []
        for layer in layers:
            cache, own = self.layers[layer], self._own_heads(layer, heads)
            if isinstance(cache, StateCache):
                inputs, memories = _by_group(cache)
                planes += [*inputs[:, :, own].unbind(1), memories[:, own]]
            elif isinstance(cache, LatentCache):
                planes.append(cache.latents.flatten(0, 1))
            elif cache.is_token_major:
                planes += [each.flatten(0, 1)[:, own] for each in (cache.keys, cache.values)]
            else:
                return None
        planes = [plane.view(len(plane), -1).view(torch.uint8) for plane in planes if plane.numel()]
        if any(n % 8 for p in planes for n in (p.shape[1], p.stride(0), p.storage_offset())):
            return None
        return [plane.view(torch.int64) for plane in planes]

    def block_tensors(self, block: int, group: Group) -> list[Tensor]:
        """Returns all that one of a pool's blocks holds, in the backend's own layout."""
        index = block + self._request_rows if group == "state" else block
        caches = (cache for cache in self.layers if group_of(cache.spec) == group)
        return [tensor[index] for cache in caches for tensor in cache.tensors]

    def fill(self, value: float) -> None:
        for cache in self.layers:
            for tensor in cache.tensors:
                tensor.fill_(value)

    def populate(self) -> None:
        """Touches every page, since a first touch would stall a step or a frame."""
        if not populate_in_background([each for cache in self.layers for each in cache.tensors]):
            self.fill(0)

    def poison(self, block: int, group: Group = "kv") -> None:
        """Serves tests: whatever reads this block before writing it gets NaN."""
        runtime = self._backend.runtime
        # Behind the queued steps, the fill could land on the next owner's frames.
        with runtime.side_stream():
            for tensor in self.block_tensors(block, group):
                tensor.fill_(torch.nan)
            runtime.record_event()()

    def _allocate(self, spec: CacheSpec, blocks: int) -> Cache:
        backend = self._backend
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
            *(torch.empty(blocks, *s, dtype=torch.float32, device=backend.device) for s in shapes),
        )

    def _all_heads(self, cache: LayerCache, slots: Tensor, like: Tensor) -> Tensor:
        whole = like.new_empty(2, len(slots), cache.spec.heads, cache.spec.head_size)
        self._backend.attention.read_cache(whole, cache, slots)
        return whole

    def _parts(
        self, data: Tensor, layers: Sequence[int], tokens: int, wanted: range | None
    ) -> Iterator[tuple[Cache, Tensor, slice]]:
        """Yields each layer's cache, its typed part of `data`, and its heads within this rank."""
        for layer in layers:
            cache, heads = self.layers[layer], wanted or self._heads[layer]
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
            yield cache, part.view(dtype).view(shape), self._own_heads(layer, heads)

    def _own_heads(self, layer: int, heads: range) -> slice:
        first = self._heads[layer].start
        return slice(heads.start - first, heads.stop - first)


def _latent_words(cache: LatentCache) -> Tensor:
    """Returns a row for each slot, in a type that torch can index on every device, unlike FP8."""
    return cache.latents.flatten(0, 1).view(torch.int64)


def _by_group(cache: StateCache) -> tuple[Tensor, Tensor]:
    """Returns the inputs as [state][tap][group]..., and the memories as [state][group]..."""
    groups = (cache.spec.groups, -1)
    return cache.inputs.unflatten(2, groups), cache.memories.unflatten(1, groups)


def _state_pieces(
    cache: StateCache, part: Tensor, location: KVLocation, own: slice
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each piece of a frame with its place in the cache."""
    all_inputs, all_memories = _by_group(cache)
    inputs, memories = all_inputs[location.state, :, own], all_memories[location.state, own]
    for piece, stored in zip(part.tensor_split([inputs.numel()]), (inputs, memories), strict=True):
        yield piece.view(stored.shape), stored
