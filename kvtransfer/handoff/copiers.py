"""Copies between a worker's KV cache and frames, and takes checksums where the bytes are."""

from collections.abc import Callable, Collection
from typing import TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.backends.runtime import FrameKernel, Runtime, Wait
from engine.config import WorkerSettings
from engine.models.spec import CacheSpec
from engine.runner.kv_cache import KVCache
from engine.runner.model_runner import ModelRunner
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import KVLocation
from kvtransfer.handoff.layout import Extent, Layout
from kvtransfer.handoff.links import CREDITS_PER_PEER, Links
from kvtransfer.handoff.slots import FrameBytes, Place, device_bytes

T = TypeVar("T")
# It waits until a copy is done, and returns its result. Any thread may call it, once.
Pending = Callable[[], T]


class Copier:
    """Serves a runtime whose work is done at once. One thread at a time may start copies."""

    checksum_name = "xxh3"

    def __init__(self, cache: KVCache, layout: Layout) -> None:
        self._cache, self.layout = cache, layout

    def pack(self, out: FrameBytes, location: KVLocation, extent: Extent) -> Pending[int]:
        """Fills a part of a slot, and gives its checksum."""
        self._cache.pack(out.data, location, *self._where(extent))
        checksum = xxhash.xxh3_64_intdigest(out.data.numpy().data)
        return lambda: checksum

    def unpack(self, frame: FrameBytes, location: KVLocation, extent: Extent) -> Pending[int]:
        """Writes a frame into the cache, and gives its checksum.

        The caller compares that afterwards, so a device needs no wait in between. A damaged frame
        reaches only its own sequence's blocks, which nothing reads unless the handoff succeeds.
        """
        checksum = xxhash.xxh3_64_intdigest(frame.data.numpy().data)
        self._cache.unpack(frame.data, location, *self._where(extent))
        return lambda: checksum

    def copy(self, out: FrameBytes, frame: FrameBytes) -> Pending[None]:
        # Unlike torch, numpy wakes no thread pool for the copy.
        np.copyto(out.data.numpy(), frame.data.numpy())
        return lambda: None

    def warm_up(self, places: Collection[Place]) -> None:
        """Does what the first frames in these places would otherwise have to wait for."""

    def _where(self, extent: Extent) -> tuple[list[int], range, range]:
        return self.layout.layers(extent), extent.tokens, extent.heads


class DeviceCopier(Copier):
    """Queues its copies on the side stream, whose order lets them all use one frame's memory."""

    checksum_name = "splitmix"

    def __init__(self, cache: KVCache, runtime: Runtime, settings: WorkerSettings) -> None:
        super().__init__(cache, Layout.of(settings))
        self._runtime = runtime
        self._frame = device_bytes(runtime, max(Links.of(settings).frame_bytes.values()))
        runtime.record_event()()  # The cache's first fill is on the steps' stream.
        rank, sends = settings.engine.shard.rank, settings.role == "prefill"
        lanes = (
            x for x in self.layout.lanes if (x.sender == rank if sends else rank in x.receivers)
        )
        with runtime.side_stream():
            self._kernels = {lane: self._kernel_for(lane) for lane in lanes}

    def pack(self, out: FrameBytes, location: KVLocation, extent: Extent) -> Pending[int]:
        with self._runtime.side_stream():
            frame = out.data if out.place == "device" else self._frame[: len(out.data)]
            total = self._copy_frame(frame, location, extent, into_cache=False)
            return _after(self._store(out, frame), total)

    def unpack(self, frame: FrameBytes, location: KVLocation, extent: Extent) -> Pending[int]:
        with self._runtime.side_stream():
            total = self._copy_frame(
                self._load(frame, self._frame), location, extent, into_cache=True
            )
            return _after(self._runtime.record_event(), total)

    def copy(self, out: FrameBytes, frame: FrameBytes) -> Pending[None]:
        with self._runtime.side_stream():
            if out.place == "device" and frame.place != "device":
                self._load(frame, out.data)
                return self._runtime.record_event()
            return self._store(out, self._load(frame, self._frame))

    def warm_up(self, places: Collection[Place]) -> None:
        """Takes a frame of each kind out of scratch and back, so that none waits for Triton."""
        if "host" in places:  # torch keeps pinned memory that has been freed, for its next use.
            held = [self._pinned(len(self._frame)) for _ in range(CREDITS_PER_PEER)]
            held.clear()
        location = KVLocation((SCRATCH_BLOCK,), window_blocks=(SCRATCH_BLOCK,))
        for lane in {self._kind(lane): lane for lane in self._kernels}.values():
            extent = self.layout.next_extent(lane, 0, 1)
            frame = FrameBytes(self._frame[: self.layout.size_bytes(extent)], "device")
            if self.pack(frame, location, extent)() != self.unpack(frame, location, extent)():
                raise RuntimeError("a frame failed its checksum without leaving this worker")

    def _kernel_for(self, lane: Extent) -> FrameKernel | None:
        planes = self._cache.planes(self.layout.layers(lane), lane.heads)
        return self._runtime.frame_kernel(planes) if planes else None

    def _kind(self, lane: Extent) -> tuple[frozenset[CacheSpec], int]:
        specs = (self._cache.layers[layer].spec for layer in self.layout.layers(lane))
        return frozenset(specs), len(lane.heads)

    def _copy_frame(
        self, frame: Tensor, location: KVLocation, extent: Extent, into_cache: bool
    ) -> Tensor:
        """Returns the host's tensor that will hold the checksum."""
        layers, tokens, heads = self._where(extent)
        total = self._runtime.upload([0], torch.int64)
        if kernel := self._kernels[extent.lane]:
            kernel(total, frame, self._cache.slots(location, layers, tokens), into_cache)
        else:
            copy = self._cache.unpack if into_cache else self._cache.pack
            copy(frame, location, layers, tokens, heads)
            self._runtime.checksum(total, frame)
        return self._runtime.download(total)

    def _load(self, frame: FrameBytes, room: Tensor) -> Tensor:
        """Returns the frame's bytes on the device. They go to `room` unless they are there."""
        data = frame.data
        if frame.place == "device":
            return data
        if frame.place == "host":
            data = self._pinned(len(data))
            np.copyto(data.numpy(), frame.data.numpy())
        self._runtime.copy(loaded := room[: len(data)], data)
        return loaded

    def _store(self, out: FrameBytes, data: Tensor) -> Wait:
        """Brings bytes from the device to `out`, unless they are there already."""
        if out.place == "device":
            if out.data is not data:
                out.data.copy_(data)
            return self._runtime.record_event()
        pinned = out.data if out.place == "pinned" else self._pinned(len(data))
        self._runtime.copy(pinned, data)
        copied = self._runtime.record_event()

        def wait() -> None:
            copied()
            if pinned is not out.data:
                np.copyto(out.data.numpy(), pinned.numpy())

        return wait

    def _pinned(self, size_bytes: int) -> Tensor:
        """Always asks for the same size, which torch's allocator has at hand after the warm-up."""
        return self._runtime.host_tensor((len(self._frame),), torch.uint8)[:size_bytes]


def _after(wait: Wait, total: Tensor) -> Pending[int]:
    def checksum() -> int:
        wait()
        return int(total) % 2**64

    return checksum


def make_copier(runner: ModelRunner, settings: WorkerSettings) -> Copier:
    if runner.runtime.is_async:
        return DeviceCopier(runner.cache, runner.runtime, settings)
    return Copier(runner.cache, Layout.of(settings))
