"""What a transport does. Control messages always travel over ZMQ; this is only about the bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from kvtransfer.protocol import Remote

# Called on the worker's loop with the bytes, which are valid only during the call; or with None.
Landed = Callable[[np.ndarray | None], None]


class Transport(ABC):
    """Both roles have `slots`: staging on the prefill side, landing on the decode side."""

    name: str

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self.slots = np.empty((slots, slot_bytes), np.uint8)

    @abstractmethod
    def expose(self, data: np.ndarray) -> Remote | None:
        """Where the peer can read a part of `slots`. None: send the bytes behind the header."""

    @abstractmethod
    def fetch(
        self, remote: Remote | None, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        """Gets a frame's bytes without blocking, and calls `landed` once."""

    def close(self) -> None:
        """Stops whatever runs in the background."""
        return
