"""The parent of the KV store's processes. It runs as an actor, so they outlive a supervisor."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from cluster.host.log_files import pipe_to
from engine.child_process import ChildProcess
from kvtransfer.store.spawn import spawn


class StoreProcesses:
    def __init__(self) -> None:
        self._children: dict[str, ChildProcess] = {}
        self._parent_thread = ThreadPoolExecutor(1)  # A child dies with the thread that made it.

    def spawn(self, name: str, module: str, settings: msgspec.Struct, log_path: str) -> int:
        """Returns the process id."""
        with pipe_to(Path(log_path)) as log:
            child = self._parent_thread.submit(spawn, module, settings, log).result()
        self._children[name] = child
        return child.process.pid

    def exit_statuses(self) -> dict[str, int]:
        """Returns those of the processes that have ended."""
        statuses = {name: child.process.poll() for name, child in list(self._children.items())}
        return {name: status for name, status in statuses.items() if status is not None}

    def has_written(self, name: str) -> bool:
        """Whether a segment server wrote since the last call. It answers each call's ping."""
        link = self._children[name].connection
        with contextlib.suppress(OSError, EOFError):
            if link.poll():
                link.recv_bytes()
                link.send_bytes(b"")
                return True
        return False

    def end(self) -> None:
        for child in self._children.values():
            child.kill()
