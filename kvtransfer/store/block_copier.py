"""Copies between a rank's cache and the values in its landing buffer.

The cache copies many blocks at once, layer by layer, as for a frame. A value holds all layers of
one block. Reordering the bytes saves a call for each layer of each block.
"""

import mmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.config import EngineSettings
from engine.models.spec import KVSpec
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation
from kvtransfer.store.layout import StoreLayout


class BlockCopier:
    """Each call returns when its copy is done. With a GPU it works on the side stream."""

    def __init__(
        self, runner: ModelRunner, engine: EngineSettings, layout: StoreLayout, buffer: mmap.mmap
    ) -> None:
        self._cache, self._runtime, self._layout = runner.cache, runner.backend.runtime, layout
        specs = engine.model.cache_specs
        self._layers, self._block_size = range(len(specs)), engine.capacity.block_size
        planes = sum(2 if isinstance(spec, KVSpec) else 1 for spec in specs)
        values = np.frombuffer(buffer, np.uint8).reshape(layout.piece_blocks, layout.value_bytes)
        # The view is [plane][block][bytes], where a plane is one layer's keys, values or latents.
        self._values = (
            values[:, : layout.part_bytes].reshape(len(values), planes, -1).swapaxes(0, 1)
        )
        self._host = self._runtime.host_tensor((self._values.size,), torch.uint8)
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
        np.copyto(self._values[:, : len(blocks)], self._planes(host, blocks))

    def copy_in(self, blocks: tuple[int, ...]) -> None:
        host, device = self._frames(blocks)
        np.copyto(self._planes(host, blocks), self._values[:, : len(blocks)])
        with self._runtime.side_stream():
            if self._runtime.is_async:
                self._runtime.copy(device, host)
            self._cache.unpack(device, *self._where(blocks))
            self._runtime.record_event()()

    def _frames(self, blocks: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        size_bytes = len(blocks) * self._layout.part_bytes
        return self._host[:size_bytes], self._device[:size_bytes]

    def _planes(self, host: Tensor, blocks: tuple[int, ...]) -> NDArray[np.uint8]:
        return host.numpy().reshape(len(self._values), len(blocks), -1)

    def _where(self, blocks: tuple[int, ...]) -> tuple[KVLocation, range, range, range]:
        return (
            KVLocation(blocks),
            self._layers,
            range(len(blocks) * self._block_size),
            self._layout.heads,
        )
