"""A helper process for work that may crash or hang: its parent can kill it, and it dies with it."""

import contextlib
import ctypes
import math
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO, NamedTuple, TypeVar

import msgspec

_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


class ChildProcess(NamedTuple):
    """The parent's handle on a helper process."""

    process: "subprocess.Popen[bytes]"
    connection: Connection

    def receive(self, timeout_s: float) -> bytes:
        if not self.connection.poll(timeout_s):
            raise TimeoutError(f"it did not answer in {timeout_s:g} s")
        return self.connection.recv_bytes()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def start_child(
    module: str,
    settings: msgspec.Struct,
    *,
    stall_timeout_s: float | None = None,
    environment: Mapping[str, str] | None = None,
    log: IO[bytes] | None = None,
    files: tuple[int, ...] = (),
) -> ChildProcess:
    """Runs a module that begins with `join_parent`. The child dies with the calling thread.

    With `stall_timeout_s`, a frozen child cannot block a large message for longer than that.
    """
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=(theirs.fileno(), *files),
        )
    if stall_timeout_s is not None:
        _limit_stalls(ours, stall_timeout_s)
    # The settings may hold a secret, so they stay off the command line. If the child is already
    # dead or frozen, the caller learns that from its first exchange.
    with contextlib.suppress(OSError):
        ours.send_bytes(msgspec.msgpack.encode(settings))
    return ChildProcess(process, ours)


def join_parent(settings_type: type[T]) -> tuple[T, Connection]:
    """Returns a child's settings. From now on, Linux ends it with its parent, even if frozen."""
    parent_pid, descriptor = map(int, sys.argv[1:])
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent_pid:
        sys.exit("its parent has ended")
    connection = Connection(descriptor)
    return msgspec.msgpack.decode(connection.recv_bytes(), type=settings_type), connection


def _limit_stalls(connection: Connection, timeout_s: float) -> None:
    timeval = struct.pack("ll", math.ceil(timeout_s), 0)
    with socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            duplicate.setsockopt(socket.SOL_SOCKET, option, timeval)
