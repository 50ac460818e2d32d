"""Copies between a rank's cache and the values in its landing buffer.

The cache copies many blocks at once, layer by layer, as for a frame. A value holds all layers of
one block. Reordering the bytes saves a call for each layer of each block. A slice of a checkpoint
is copied as the backend holds it, since the store's namespace names the backend.
"""

import functools
import itertools
import mmap
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.config import EngineSettings
from engine.models.spec import KVSpec, StateSpec
from engine.models.spec.cache import group_of
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation
from kvtransfer.store.layout import Place, Slice, StoreLayout


def _plane_bytes(engine: EngineSettings) -> Iterator[int]:
    """Yields the size of each plane in one block of this rank's."""
    for spec in engine.own_model.cache_specs:
        if not isinstance(spec, StateSpec) and group_of(spec) == "kv":
            size_bytes = spec.token_bytes * engine.capacity.block_size
            yield from [size_bytes // 2] * 2 if isinstance(spec, KVSpec) else [size_bytes]


class BlockCopier:
    """Each call returns when its copy is done. With a GPU it works on the side stream."""

    def __init__(
        self, runner: ModelRunner, engine: EngineSettings, layout: StoreLayout, buffer: mmap.mmap
    ) -> None:
        self._cache, self._runtime, self._layout = runner.cache, runner.backend.runtime, layout
        specs = engine.model.cache_specs
        self._layers = [layer for layer, spec in enumerate(specs) if group_of(spec) == "kv"]
        self._block_size = engine.capacity.block_size
        values = np.frombuffer(buffer, np.uint8).reshape(layout.piece_blocks, layout.value_bytes)
        self._values = values[:, : layout.part_bytes]
        # A plane is one cache's keys, values or latents. Each run of planes of one size has a
        # [plane][block][bytes] view of the values.
        self._runs: list[NDArray[np.uint8]] = []
        for size_bytes, run in itertools.groupby(_plane_bytes(engine)):
            width = len(list(run)) * size_bytes
            planes, values = values[:, :width], values[:, width:]
            self._runs.append(planes.reshape(len(planes), -1, size_bytes).swapaxes(0, 1))
        self._host = self._runtime.host_tensor(
            (layout.piece_blocks * layout.part_bytes,), torch.uint8
        )
        self._device = self._host
        if self._runtime.is_async:
            self._device = torch.empty(
                len(self._host), dtype=torch.uint8, device=runner.backend.device
            )

    def copy_out(self, places: tuple[Place, ...]) -> None:
        blocks, size = _blocks(places), len(places) * self._layout.part_bytes
        with self._runtime.side_stream():
            if blocks:
                self._cache.pack(self._device, *self._where(blocks))
            for in_frame, in_cache in self._slices(places):
                in_frame.copy_(in_cache)
            if self._runtime.is_async:
                self._runtime.copy(self._host[:size], self._device[:size])
            self._runtime.record_event()()
        # Unlike torch, numpy wakes no thread pool for the copy.
        for in_values, in_host in self._views(len(blocks), len(places)):
            np.copyto(in_values, in_host)

    def copy_in(self, places: tuple[Place, ...]) -> None:
        blocks, size = _blocks(places), len(places) * self._layout.part_bytes
        for in_values, in_host in self._views(len(blocks), len(places)):
            np.copyto(in_host, in_values)
        with self._runtime.side_stream():
            if self._runtime.is_async:
                self._runtime.copy(self._device[:size], self._host[:size])
            if blocks:
                self._cache.unpack(self._device, *self._where(blocks))
            for in_frame, in_cache in self._slices(places):
                in_cache.copy_(in_frame)
            self._runtime.record_event()()

    def _slices(self, places: tuple[Place, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs the bytes of each slice in the frame with those in the cache, tensor by tensor."""
        size = self._layout.part_bytes
        tensors_of = functools.cache(self._cache.block_tensors)
        for frame, place in zip(self._device.split(size), places, strict=False):
            if isinstance(place, Slice):
                start = -place.index * size  # Each tensor starts here, counted from the slice.
                for tensor in tensors_of(place.block, place.group):
                    first, end = max(start, 0), min(start + tensor.nbytes, size)
                    if first < end:
                        data = tensor.view(-1).view(torch.uint8)
                        yield frame[first:end], data[first - start : end - start]
                    start += tensor.nbytes

    def _views(self, blocks: int, places: int) -> Iterator[tuple[NDArray[np.uint8], ...]]:
        """Pairs each run of planes in the values with the same run in the frame, and the slices."""
        frame = self._host.numpy()
        for part in (*(run[:, :blocks] for run in self._runs), self._values[blocks:places]):
            yield part, frame[: part.size].reshape(part.shape)
            frame = frame[part.size :]

    def _where(self, blocks: tuple[int, ...]) -> tuple[KVLocation, list[int], range]:
        return KVLocation(blocks), self._layers, range(len(blocks) * self._block_size)


def _blocks(places: tuple[Place, ...]) -> tuple[int, ...]:
    return tuple(place for place in places if isinstance(place, int))
