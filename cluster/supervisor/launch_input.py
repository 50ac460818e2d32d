"""What a command tells the process that it starts, one JSON line each, on that process's input.

A supervisor gets the ResourcePlan and then the DeploymentPlan. With `--detach`, DETACH follows.
If the input ends without DETACH, the launcher has gone, and everything stops.
"""

import queue
import sys
import threading
from typing import TypeVar

import msgspec

DETACH = b"detach\n"

T = TypeVar("T")


class LaunchInput:
    def __init__(self) -> None:
        self.is_abandoned = False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def has_next(self) -> bool:
        return not self._lines.empty()

    def take(self, kind: type[T]) -> T:
        return msgspec.json.decode(self._lines.get(), type=kind)

    def _read(self) -> None:
        for line in sys.stdin.buffer:
            if line == DETACH:
                return
            self._lines.put(line)
        self.is_abandoned = True
        self._lines.put(b"")  # This makes `take` fail instead of waiting.
