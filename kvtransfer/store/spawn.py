"""Starting one of the pool's processes so that it cannot outlive its parent, from both ends."""

import ctypes
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import IO, TypeVar

import msgspec

_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


def spawn(
    module: str, settings: msgspec.Struct, log: IO[bytes] | None = None, files: tuple[int, ...] = ()
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """The child dies with the calling thread. Its settings go by the link: one is a secret."""
    ours, theirs = Pipe()
    # Mooncake takes hundreds of variables, and some would open ports that are in no plan.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MC_", "MOONCAKE_"))}
    with theirs:
        ours.send_bytes(msgspec.msgpack.encode(settings))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment | {"MC_LOG_LEVEL": "WARNING"},
            pass_fds=(theirs.fileno(), *files),
        )
    return process, ours


def join_parent(kind: type[T]) -> tuple[T, Connection]:
    """The child's first call. The kernel then ends it with its parent, even if it is frozen."""
    parent, link = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        sys.exit("its parent has ended")
    connection = Connection(link)
    return msgspec.msgpack.decode(connection.recv_bytes(), type=kind), connection
