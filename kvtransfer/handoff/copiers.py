"""Copies between a worker's KV cache and frames, and takes checksums where the bytes are."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.config import WorkerSettings
from engine.models.spec import CacheSpec
from engine.runner.kv_cache import KVCache
from engine.runner.model_runner import ModelRunner
from engine.scheduling.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import KVLocation
from kvtransfer.handoff.layout import Extent, Layout
from kvtransfer.handoff.slots import FrameSlots


class Copier:
    """Each call returns when its copy is done. One thread at a time may use it."""

    checksum_name = "xxh3"

    def __init__(self, cache: KVCache, slots: FrameSlots, layout: Layout) -> None:
        self._cache, self.slots, self.layout = cache, slots, layout

    def pack(self, out: Tensor, location: KVLocation, extent: Extent) -> int:
        """Fills a part of a slot, and returns its checksum."""
        self._cache.pack(out, location, *self._where(extent))
        return xxhash.xxh3_64_intdigest(out.numpy().data)

    def unpack(self, data: Tensor, checksum: int, location: KVLocation, extent: Extent) -> bool:
        """Writes nothing, and returns False, if the checksum is wrong."""
        if xxhash.xxh3_64_intdigest(data.numpy().data) != checksum:
            return False
        self._cache.unpack(data, location, *self._where(extent))
        return True

    def _where(self, extent: Extent) -> tuple[list[int], range, range]:
        return self.layout.layers(extent), extent.tokens, extent.heads


class DeviceCopier(Copier):
    """Works on the side stream. With RDMA the slots are on the device, and otherwise pinned."""

    checksum_name = "splitmix"

    def __init__(self, cache: KVCache, runtime: Runtime, settings: WorkerSettings) -> None:
        self._runtime = runtime
        self._direct = settings.transfer.uses_rdma
        slots = FrameSlots.of(settings, self._slots_on_device if self._direct else self._pinned)
        frame_bytes = slots.frame_bytes
        super().__init__(cache, slots, Layout.of(settings))
        self._frame, self._pinned_frame = self._on_device(frame_bytes), self._pinned(frame_bytes)
        self._sum = self._on_device(8).view(torch.int64)
        self._pinned_sum = self._pinned(8).view(torch.int64)
        self._runtime.record_event()()  # The cache's first fill is on the steps' stream.
        if settings.transfer.peers:
            self._compile(settings)

    def pack(self, out: Tensor, location: KVLocation, extent: Extent) -> int:
        with self._runtime.side_stream():
            frame = out if self._direct else self._frame[: len(out)]
            self._cache.pack(frame, location, *self._where(extent))
            if not self._direct:
                self._runtime.copy(out, frame)
            return self._checksum(frame)

    def unpack(self, data: Tensor, checksum: int, location: KVLocation, extent: Extent) -> bool:
        with self._runtime.side_stream():
            frame = data if self._direct else self._upload(data)
            if self._checksum(frame) != checksum:
                return False
            self._cache.unpack(frame, location, *self._where(extent))
            self._runtime.record_event()()
            return True

    def _upload(self, data: Tensor) -> Tensor:
        if not self.slots.holds(data):
            # The data is in the transport's own buffer.
            # Unlike torch, numpy wakes no thread pool for the copy.
            pinned = self._pinned_frame[: len(data)]
            np.copyto(pinned.numpy(), data.numpy())
            data = pinned
        frame = self._frame[: len(data)]
        self._runtime.copy(frame, data)
        return frame

    def _checksum(self, frame: Tensor) -> int:
        """Takes the checksum, and waits for all that is queued on the side stream."""
        self._runtime.checksum(self._sum, frame)
        self._runtime.copy(self._pinned_sum, self._sum)
        self._runtime.record_event()()
        return int(self._pinned_sum) % 2**64

    def _compile(self, settings: WorkerSettings) -> None:
        """Takes a frame of each kind out of scratch and back, so that none waits for Triton."""
        rank = settings.engine.shard.rank
        location = KVLocation((SCRATCH_BLOCK,), window_blocks=(SCRATCH_BLOCK,))
        sends = settings.role == "prefill"
        own = (x for x in self.layout.lanes if (x.sender if sends else x.receiver) == rank)
        for lane in {self._shapes(lane): lane for lane in own}.values():
            extent = self.layout.next_extent(lane, 0, 1)
            frame = self._frame if self._direct else self._pinned_frame
            data = frame[: self.layout.size_bytes(extent)]
            if not self.unpack(data, self.pack(data, location, extent), location, extent):
                raise RuntimeError("a frame failed its checksum without leaving this worker")

    def _shapes(self, lane: Extent) -> frozenset[CacheSpec]:
        return frozenset(self._cache.layers[layer].spec for layer in self.layout.layers(lane))

    def _slots_on_device(self, *shape: int) -> Tensor:
        """The allocator reuses a stream's memory while queued kernels may still write to it."""
        with self._runtime.side_stream():
            slots = self._on_device(*shape)
            self._runtime.record_event()()
            return slots

    def _on_device(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._runtime.device)

    def _pinned(self, *shape: int) -> Tensor:
        return self._runtime.host_tensor(shape, torch.uint8)


def make_copier(runner: ModelRunner, settings: WorkerSettings) -> Copier:
    if runner.backend.runtime.is_async:
        return DeviceCopier(runner.cache, runner.backend.runtime, settings)
    slots = FrameSlots.of(settings, lambda *shape: torch.empty(shape, dtype=torch.uint8))
    return Copier(runner.cache, slots, Layout.of(settings))
