"""How a process lets others on its host map its memory, and how they learn that it has gone.

The owner answers on a Unix socket that has no file, and only processes of its own user. It passes
a region's descriptor, and the reading end of a pipe. That pipe ends when the owner closes or dies.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
from dataclasses import dataclass
from typing import BinaryIO

from torch import Tensor

from engine.backends.sharing import MemorySharing
from engine.worker.loop_queue import LoopQueue

_DESCRIPTION = struct.Struct("q?")  # It has a region's size, and whether that is on a device.
_CREDENTIALS = struct.Struct("iII")


def _require_own_user(connection: socket.socket) -> None:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    if user != os.geteuid():
        raise PermissionError(f"the other process belongs to user {user}")


class OwnRegion:
    """Memory that is offered under `name` until `close`."""

    def __init__(
        self, sharing: MemorySharing, on_device: bool, size_bytes: int, loop_queue: LoopQueue
    ) -> None:
        self.name = f"kvbaton-{secrets.token_hex(8)}"
        self.memory, descriptor = sharing.create(size_bytes)
        self._description = _DESCRIPTION.pack(size_bytes, on_device)
        self._descriptors = descriptor, *os.pipe()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(socket.SOMAXCONN)
        self._is_open = True
        self._thread = loop_queue.start_thread("ipc", self._serve)

    def close(self) -> None:
        self._is_open = False
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _serve(self) -> None:
        while self._is_open:
            with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
                _require_own_user(connection)
                socket.send_fds(connection, [self._description], self._descriptors[:2])


@dataclass(frozen=True)
class PeerRegion:
    """Another process's memory. It stays readable for as long as a tensor refers to it."""

    memory: Tensor
    owner_pipe: BinaryIO

    @classmethod
    def attach(
        cls, name: str, sharing: MemorySharing, on_device: bool, timeout_s: float
    ) -> "PeerRegion":
        """Waits for the owner, and raises OSError if it does not answer in time."""
        with socket.socket(socket.AF_UNIX) as connection, contextlib.ExitStack() as stack:
            connection.settimeout(timeout_s)
            connection.connect(f"\0{name}")
            _require_own_user(connection)
            description, descriptors, _, _ = socket.recv_fds(connection, _DESCRIPTION.size, 2)
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            if len(descriptors) != 2:
                raise ConnectionError("its owner passed no memory")
            size_bytes, is_on_device = _DESCRIPTION.unpack(description)
            if is_on_device != on_device:
                raise OSError("only one of the two workers can share its device's memory")
            memory = sharing.map(descriptors[0], size_bytes)
            return cls(memory, open(os.dup(descriptors[1]), "rb", buffering=0))

    def has_lost_owner(self) -> bool:
        poller = select.poll()
        poller.register(self.owner_pipe, select.POLLHUP)
        return bool(poller.poll(0))
