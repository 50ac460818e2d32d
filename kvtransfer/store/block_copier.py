"""Copies between a rank's cache and the values in its landing buffer.

The cache copies many blocks at once, layer by layer, as for a frame. A value holds all layers of
one block. Reordering the bytes saves a call for each layer of each block.
"""

import itertools
import mmap
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.config import EngineSettings
from engine.models.spec import KVSpec, StateSpec
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation
from kvtransfer.store.layout import StoreLayout


def _plane_bytes(engine: EngineSettings) -> Iterator[int]:
    """Yields the size of each plane in one block of this rank's."""
    for spec in engine.own_model.cache_specs:
        assert not isinstance(spec, StateSpec), "the store holds no recurrent states"
        size_bytes = spec.token_bytes * engine.capacity.block_size
        yield from [size_bytes // 2] * 2 if isinstance(spec, KVSpec) else [size_bytes]


class BlockCopier:
    """Each call returns when its copy is done. With a GPU it works on the side stream."""

    def __init__(
        self, runner: ModelRunner, engine: EngineSettings, layout: StoreLayout, buffer: mmap.mmap
    ) -> None:
        self._cache, self._runtime, self._layout = runner.cache, runner.backend.runtime, layout
        specs = engine.model.cache_specs
        self._layers, self._block_size = range(len(specs)), engine.capacity.block_size
        values = np.frombuffer(buffer, np.uint8).reshape(layout.piece_blocks, layout.value_bytes)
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

    def copy_out(self, blocks: tuple[int, ...]) -> None:
        host, device = self._frames(blocks)
        with self._runtime.side_stream():
            self._cache.pack(device, *self._where(blocks))
            if self._runtime.is_async:
                self._runtime.copy(host, device)
            self._runtime.record_event()()
        # Unlike torch, numpy wakes no thread pool for the copy.
        for in_values, in_frame in self._views(host, len(blocks)):
            np.copyto(in_values, in_frame)

    def copy_in(self, blocks: tuple[int, ...]) -> None:
        host, device = self._frames(blocks)
        for in_values, in_frame in self._views(host, len(blocks)):
            np.copyto(in_frame, in_values)
        with self._runtime.side_stream():
            if self._runtime.is_async:
                self._runtime.copy(device, host)
            self._cache.unpack(device, *self._where(blocks))
            self._runtime.record_event()()

    def _frames(self, blocks: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        size_bytes = len(blocks) * self._layout.part_bytes
        return self._host[:size_bytes], self._device[:size_bytes]

    def _views(self, host: Tensor, blocks: int) -> Iterator[tuple[NDArray[np.uint8], ...]]:
        """Pairs each run of planes in the values with the same run in the frame."""
        frame = host.numpy()
        for run in self._runs:
            planes = run[:, :blocks]
            yield planes, frame[: planes.size].reshape(planes.shape)
            frame = frame[planes.size :]

    def _where(self, blocks: tuple[int, ...]) -> tuple[KVLocation, range, range, range]:
        return (
            KVLocation(blocks),
            self._layers,
            range(len(blocks) * self._block_size),
            self._layout.heads,
        )
