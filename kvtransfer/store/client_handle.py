"""A rank's end of its courier: starting it, calling it with a deadline, and killing it."""

import math
import mmap
import os
import socket
import struct
import subprocess
from multiprocessing.connection import Connection

import msgspec

from engine.config import WorkerSettings
from engine.models.spec import part_of
from kvtransfer.store.client_process import ClientProcessSettings
from kvtransfer.store.layout import StoreLayout
from kvtransfer.store.mooncake import StoreSettings
from kvtransfer.store.ops import OUTAGES, Outcome, StoreCall
from kvtransfer.store.spawn import spawn

_START_S = 5.0


class ClientHandle:
    """Its calls block. All must come from one thread, since the courier dies with that thread."""

    def __init__(self, settings: WorkerSettings, shape: StoreLayout) -> None:
        assert settings.kv_pool is not None
        access, shard = settings.kv_pool, settings.engine.shard
        self._file = os.memfd_create("kvbaton-landing")
        os.ftruncate(self._file, shape.buffer_bytes)
        self.buffer = mmap.mmap(self._file, 0)
        own = part_of(access.last_port + 1 - access.first_port, shard.rank, shard.ranks)
        host = "::1" if access.master.is_ipv6 else "127.0.0.1"  # It dials, and is never dialled.
        ports = access.first_port + own[0], access.first_port + own[-1]
        self._settings = ClientProcessSettings(
            StoreSettings(access.master, host, *ports),
            *(self._file, shape.part_bytes, shape.value_bytes, shape.namespace, settings.secret),
        )
        self._timeout_s = access.timeout_s
        self._courier: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, call: StoreCall) -> Outcome:
        """When it returns, nothing reads or writes the buffer."""
        try:
            outcome = self._exchange(call)
        except (OSError, EOFError, msgspec.DecodeError) as error:
            outcome = Outcome((), "error", f"its courier or the master is gone: {error!r}")
        # Also after an error: Mooncake cannot reach a new holder on the port of one that it knew.
        if outcome.trouble in OUTAGES:
            self._kill()
        return outcome

    def close(self) -> None:
        self._kill()
        os.close(self._file)

    def _exchange(self, call: StoreCall) -> Outcome:
        if not self._courier:
            # A courier's start takes CPU time from the steps, so none is spent on a dead master.
            master = self._settings.store.master
            socket.create_connection((master.host, master.port), self._timeout_s).close()
            self._courier = spawn(
                "kvtransfer.store.client_process", self._settings, files=(self._file,)
            )
            _limit_stalls(self._courier[1], self._timeout_s)
            if (started := _answer(self._courier[1], _START_S)).trouble:
                return started
        self._courier[1].send_bytes(msgspec.msgpack.encode(call))
        return _answer(self._courier[1], self._timeout_s)

    def _kill(self) -> None:
        if self._courier:
            (process, link), self._courier = self._courier, None
            process.kill()
            process.wait()
            link.close()


def _limit_stalls(link: Connection, timeout_s: float) -> None:
    """A long prompt's hashes overfill the socket, so a frozen courier would block a send."""
    with socket.socket(fileno=os.dup(link.fileno())) as duplicate:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            duplicate.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout_s), 0)
            )


def _answer(link: Connection, timeout_s: float) -> Outcome:
    if not link.poll(timeout_s):
        return Outcome((), "timeout", f"it did not answer in {timeout_s:g} s")
    return msgspec.msgpack.decode(link.recv_bytes(), type=Outcome)
