"""Between a worker's pool and a frame's bytes, with the checksum taken where the bytes are."""

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.backends.streams import StreamedBackend
from engine.config import WorkerSettings
from engine.runner.kv_cache import KVCache
from engine.runner.model_runner import ModelRunner
from engine.scheduling.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import KVLocation
from kvtransfer.handoff.layout import Extent, Layout, slot_shape


class Copier:
    """Each call returns when its copy is done. One thread at a time may use it."""

    checksum_name = "xxh3"

    def __init__(self, cache: KVCache, slots: Tensor, layout: Layout) -> None:
        self._cache, self.layout = cache, layout
        self.slots = slots  # [slots, bytes]: prefill stages frames here, and decode lands them.

    def pack(self, out: Tensor, room: KVLocation, extent: Extent) -> int:
        """Fills a part of a slot, and returns its checksum."""
        self._cache.pack(out, room, *self._where(extent))
        return xxhash.xxh3_64_intdigest(out.numpy().data)

    def unpack(self, data: Tensor, checksum: int, room: KVLocation, extent: Extent) -> bool:
        """Writes nothing, and returns False, if the checksum is wrong."""
        if xxhash.xxh3_64_intdigest(data.numpy().data) != checksum:
            return False
        self._cache.unpack(data, room, *self._where(extent))
        return True

    def _where(self, extent: Extent) -> tuple[list[int], range, range]:
        return self.layout.layers(extent), extent.tokens, extent.heads


class DeviceCopier(Copier):
    """Works on the side stream. With RDMA the slots are on the device, and otherwise pinned."""

    checksum_name = "splitmix"

    def __init__(self, cache: KVCache, backend: StreamedBackend, settings: WorkerSettings) -> None:
        self._backend, self._streams = backend, backend.streams
        self._direct = settings.transfer.uses_rdma
        _, frame_bytes = shape = slot_shape(settings)
        slots = self._on_device(*shape) if self._direct else self._pinned(*shape)
        super().__init__(cache, slots, Layout.of(settings))
        self._frame, self._pinned_frame = self._on_device(frame_bytes), self._pinned(frame_bytes)
        self._sum = self._on_device(8).view(torch.int64)
        self._pinned_sum = self._pinned(8).view(torch.int64)
        self._streams.mark()()  # The pool's first fill is on the steps' stream.
        if settings.transfer.peers:
            self._compile(settings)

    def pack(self, out: Tensor, room: KVLocation, extent: Extent) -> int:
        with self._streams.aside():
            frame = out if self._direct else self._frame[: len(out)]
            self._cache.pack(frame, room, *self._where(extent))
            if not self._direct:
                self._streams.copy(out, frame)
            return self._checksum(frame)

    def unpack(self, data: Tensor, checksum: int, room: KVLocation, extent: Extent) -> bool:
        with self._streams.aside():
            frame = data if self._direct else self._upload(data)
            if self._checksum(frame) != checksum:
                return False
            self._cache.unpack(frame, room, *self._where(extent))
            self._streams.mark()()
            return True

    def _upload(self, data: Tensor) -> Tensor:
        if not 0 <= data.data_ptr() - self.slots.data_ptr() < self.slots.numel():
            # ZMQ's own buffer. Unlike torch, numpy wakes no thread pool for the copy.
            pinned = self._pinned_frame[: len(data)]
            np.copyto(pinned.numpy(), data.numpy())
            data = pinned
        frame = self._frame[: len(data)]
        self._streams.copy(frame, data)
        return frame

    def _checksum(self, frame: Tensor) -> int:
        """Also waits for all that is queued on the side stream."""
        self._backend.checksum(self._sum, frame)
        self._streams.copy(self._pinned_sum, self._sum)
        self._streams.mark()()
        return int(self._pinned_sum) % 2**64

    def _compile(self, settings: WorkerSettings) -> None:
        """Takes a frame of each kind out of scratch and back, so that none waits for Triton."""
        side, room = (
            "sender" if settings.role == "prefill" else "receiver",
            KVLocation((SCRATCH_BLOCK,)),
        )
        own = (
            lane for lane in self.layout.lanes if getattr(lane, side) == settings.engine.shard.rank
        )
        for lane in {lane.kind: lane for lane in own}.values():
            extent = self.layout.next_extent(lane, 0, 1)
            frame = self._frame if self._direct else self._pinned_frame
            data = frame[: self.layout.size_bytes(extent)]
            if not self.unpack(data, self.pack(data, room, extent), room, extent):
                raise RuntimeError("a frame failed its checksum without leaving this worker")

    def _on_device(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._backend.device)

    def _pinned(self, *shape: int) -> Tensor:
        return self._streams.host_tensor(shape, torch.uint8)


def make_copier(runner: ModelRunner, settings: WorkerSettings) -> Copier:
    if isinstance(runner.backend, StreamedBackend):
        return DeviceCopier(runner.cache, runner.backend, settings)
    slots = torch.empty(slot_shape(settings), dtype=torch.uint8)
    return Copier(runner.cache, slots, Layout.of(settings))
