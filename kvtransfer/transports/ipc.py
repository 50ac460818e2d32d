"""The `ipc` transport: a decode rank maps a prefill rank's staging slots, and reads frames there.

The slots are in the device's memory if the runtime can share that, and otherwise in the host's.
"""

import functools
import logging
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.backends.sharing import HostMemorySharing
from engine.config import WorkerSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.handoff.slots import FrameSlots
from kvtransfer.transports.interface import Landed, Transport
from kvtransfer.transports.shared_regions import OwnRegion, PeerRegion

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # A kernel would be compiled anew for a frame at another address, or fault.


class IpcTransport(Transport):
    def __init__(
        self, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape, timeout_s: float
    ) -> None:
        self._loop_queue, self._timeout_s = loop_queue, timeout_s
        on_device = runtime.memory_sharing()
        self._sharing, self._is_on_device = on_device or HostMemorySharing(), bool(on_device)
        if runtime.is_async and shape.planned and not on_device:
            log.warning("this host's devices cannot read each other, so frames go through its RAM")
        self._own: list[OwnRegion] = []
        self._peers: dict[str, PeerRegion] = {}
        self._attaching: dict[str, list[Callable[[], None]]] = {}  # These fetches wait for it.
        self.slots = FrameSlots(shape, "device" if on_device else "host", self._allocate)

    @classmethod
    def open(
        cls, settings: WorkerSettings, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape
    ) -> Self:
        return cls(runtime, loop_queue, shape, settings.transfer.timeout_s)

    def expose(self, data: Tensor) -> Remote:
        offsets = ((each, data.data_ptr() - each.memory.data_ptr()) for each in self._own)
        return next(Remote(each.name, at) for each, at in offsets if 0 <= at < len(each.memory))

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if (remote := frame.remote) is None:
            return landed(None, lambda: None)
        name = remote.segment

        def finish() -> None:
            landed(self._view(remote, size_bytes), lambda: None)

        if name in self._peers:
            return finish()
        if name not in self._attaching:  # The owner may be frozen, so the loop must not wait.
            self._loop_queue.start_thread("attach", functools.partial(self._attach, name))
        self._attaching.setdefault(name, []).append(finish)

    def on_tick(self) -> None:
        """Unmaps the slots of workers that have gone, once no frame of theirs is being read."""
        for name in [name for name, region in self._peers.items() if region.has_lost_owner()]:
            self._peers.pop(name).owner_pipe.close()

    def close(self) -> None:
        for own in self._own:
            own.close()
        while self._peers:
            self._peers.popitem()[1].owner_pipe.close()

    def _allocate(self, size_bytes: int) -> Tensor:
        self._own.append(OwnRegion(self._sharing, self._is_on_device, size_bytes, self._loop_queue))
        return self._own[-1].memory

    def _attach(self, name: str) -> None:
        region = None
        try:
            region = PeerRegion.attach(name, self._sharing, self._is_on_device, self._timeout_s)
        except (OSError, torch.OutOfMemoryError) as error:
            log.warning("cannot map another worker's frames: %s", error)
        self._loop_queue.post(functools.partial(self._attached, name, region))

    def _attached(self, name: str, region: PeerRegion | None) -> None:
        if region:
            self._peers[name] = region
        for finish in self._attaching.pop(name):
            finish()

    def _view(self, remote: Remote, size_bytes: int) -> Tensor | None:
        region, start = self._peers.get(remote.segment), remote.address
        if region and start % _ALIGNMENT == 0 and 0 <= start <= len(region.memory) - size_bytes:
            return region.memory[start : start + size_bytes]
        return None
