"""What a transport does, and how a worker opens one.

A transport moves only the bytes of frames. Control messages always travel over ZMQ.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

from torch import Tensor

from engine.backends.runtime import Runtime
from engine.config import WorkerSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.handoff.slots import FrameSlots, Place
from kvtransfer.transports.registry import transport_info

# The worker's loop calls this with a frame's bytes, or None if they were lost, and with a function
# to call on that loop once the bytes have been used.
Landed = Callable[[Tensor | None, Callable[[], None]], None]


class Transport(ABC):
    slots: FrameSlots

    @classmethod
    @abstractmethod
    def open(
        cls, settings: WorkerSettings, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape
    ) -> Self:
        """Allocates its slots, which may gain regions while the transport is open."""

    @property
    def place(self) -> Place:
        """Returns where the bytes that `fetch` gives are."""
        return self.slots.place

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

    def on_tick(self) -> None:
        """Comes once a second."""
        return

    def close(self) -> None:
        """Stops whatever runs in the background."""
        return


def open_transport(
    name: str, settings: WorkerSettings, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape
) -> Transport:
    kind: type[Transport] = pkgutil.resolve_name(transport_info(name).implementation)
    return kind.open(settings, runtime, loop_queue, shape)
