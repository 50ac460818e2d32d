"""What a command tells the process that it starts, one JSON line each, on that process's input.

A cluster's first supervisor gets the ResourcePlan and then the DeploymentPlan, and later ones
inherit the input. If it ends, the launcher has gone, and everything stops unless it has detached.
"""

import queue
import sys
import threading
from typing import TypeVar

import msgspec

from cluster.supervisor.state import StateFolder

T = TypeVar("T")


class LaunchInput:
    def __init__(self, folder: StateFolder) -> None:
        self._folder, self.is_abandoned = folder, False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def has_next(self) -> bool:
        return not self._lines.empty()

    def take(self, kind: type[T]) -> T:
        return msgspec.json.decode(self._lines.get(), type=kind)

    def _read(self) -> None:
        for line in sys.stdin.buffer:
            self._lines.put(line)
        self.is_abandoned = not self._folder.detach_marker.exists()
        self._lines.put(b"")  # This makes `take` fail instead of waiting.
