"""What a transport does. Control messages always travel over ZMQ; this is only about the bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from kvtransfer.handoff.protocol import Frame, Remote

# Called on the worker's loop with the bytes, or None, and with what to call there once they have
# been used.
Landed = Callable[[Tensor | None, Callable[[], None]], None]


class Transport(ABC):
    name: str

    @abstractmethod
    def expose(self, data: Tensor) -> Remote | None:
        """Where the peer can read a part of a slot. None: send the bytes behind the header."""

    @abstractmethod
    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        """Gets a frame's bytes without blocking, and calls `landed` once."""

    def lose_peer(self) -> None:
        """A worker that frames came from has been replaced."""
        return

    def close(self) -> None:
        """Stops whatever runs in the background."""
        return
