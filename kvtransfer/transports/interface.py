"""What a transport does, and how a worker opens one.

A transport moves only the bytes of frames. Control messages always travel over ZMQ.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from torch import Tensor

from engine.config import WorkerSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.handoff.slots import FrameSlots
from kvtransfer.transports.registry import transport_info

# The worker's loop calls this with a frame's bytes, or None if they were lost, and with a function
# to call on that loop once the bytes have been used.
Landed = Callable[[Tensor | None, Callable[[], None]], None]


class Transport(ABC):
    name: str

    @classmethod
    def open(cls, settings: WorkerSettings, slots: FrameSlots, loop_queue: LoopQueue) -> Self:
        """`slots` may gain regions while the transport is open."""
        return cls()

    @abstractmethod
    def expose(self, data: Tensor) -> Remote | None:
        """Returns where the peer can read `data`, or None if it must be sent after the header."""

    @abstractmethod
    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        """Gets a frame's bytes without blocking, and calls `landed` once."""

    def lose_peer(self) -> None:
        """Notes that a worker that sent frames has been replaced."""
        return

    def close(self) -> None:
        """Stops whatever runs in the background."""
        return


def open_transport(settings: WorkerSettings, slots: FrameSlots, loop_queue: LoopQueue) -> Transport:
    info = transport_info(settings.transfer.transport.name)
    kind: type[Transport] = pkgutil.resolve_name(info.implementation)
    return kind.open(settings, slots, loop_queue)
