"""A rank's handle on its store client process: it starts, calls and kills that process."""

import mmap
import os
import socket

import msgspec

from engine.child_process import ChildProcess
from engine.config import WorkerSettings
from engine.models.spec import part_of
from kvtransfer.store.client_process import ClientProcessSettings
from kvtransfer.store.layout import StoreLayout
from kvtransfer.store.mooncake import StoreSettings
from kvtransfer.store.ops import OUTAGES, Outcome, StoreCall
from kvtransfer.store.spawn import spawn

_START_S = 5.0


class ClientHandle:
    """Calls block, and must come from one thread, since the process dies with that thread."""

    def __init__(self, settings: WorkerSettings, layout: StoreLayout) -> None:
        assert settings.kv_pool is not None
        access, shard = settings.kv_pool, settings.engine.shard
        self._file = os.memfd_create("kvbaton-landing")
        os.ftruncate(self._file, layout.buffer_bytes)
        self.buffer = mmap.mmap(self._file, 0)
        own = part_of(access.last_port + 1 - access.first_port, shard.rank, shard.ranks)
        # The client only makes connections, so no other host needs its address.
        host = "::1" if access.master.is_ipv6 else "127.0.0.1"
        ports = access.first_port + own[0], access.first_port + own[-1]
        self._settings = ClientProcessSettings(
            store=StoreSettings(access.master, host, *ports),
            buffer_file=self._file,
            part_bytes=layout.part_bytes,
            value_bytes=layout.value_bytes,
            namespace=layout.namespace,
            secret=settings.secret,
        )
        self._timeout_s = access.timeout_s
        self._child: ChildProcess | None = None

    def call(self, call: StoreCall) -> Outcome:
        """Once this has returned, nothing reads or writes the buffer."""
        try:
            outcome = self._exchange(call)
        except (OSError, EOFError, msgspec.DecodeError) as error:
            outcome = Outcome((), "error", f"its client process or the master is gone: {error!r}")
        # After an error too: Mooncake cannot reach a new segment server on an old one's port.
        if outcome.error_kind in OUTAGES:
            self._kill()
        return outcome

    def close(self) -> None:
        self._kill()
        os.close(self._file)

    def _exchange(self, call: StoreCall) -> Outcome:
        if not self._child:
            # Starting a process takes CPU time from the steps, so none is spent on a dead master.
            master = self._settings.store.master
            socket.create_connection((master.host, master.port), self._timeout_s).close()
            self._child = spawn(
                "kvtransfer.store.client_process",
                self._settings,
                files=(self._file,),
                stall_timeout_s=self._timeout_s,  # A long prompt's hashes overfill the socket.
            )
            if (started := _outcome(self._child, _START_S)).error_kind:
                return started
        self._child.connection.send_bytes(msgspec.msgpack.encode(call))
        return _outcome(self._child, self._timeout_s)

    def _kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


def _outcome(child: ChildProcess, timeout_s: float) -> Outcome:
    try:
        return msgspec.msgpack.decode(child.receive(timeout_s), type=Outcome)
    except TimeoutError as error:
        return Outcome((), "timeout", str(error))
