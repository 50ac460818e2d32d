"""The `mooncake` transport: the decode worker reads each frame from the prefill worker's slot."""

import contextlib
import functools
import logging
import os
import queue
import socket
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Self

import psutil
from torch import Tensor

from engine.config import TransportSettings, WorkerSettings
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.layout import CREDITS_PER_PEER
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.transports.interface import Landed, Transport
from kvtransfer.transports.mooncake_setup import GPU_DIRECT_FIX, start_engine

log = logging.getLogger(__name__)

_DONE, _FAILED = 1, -1
_POLL_S, _STALLED_POLL_S = 0.0002, 0.01
# Pooled connections outlive their peer, and each fails one read from the next peer on that port.
_TRIES, _RETRY_WITHIN_S = 2 + CREDITS_PER_PEER, 1.0


@dataclass
class _Read:
    remote: Remote
    epoch: str
    size_bytes: int
    landed: Landed
    tries: int = 0
    started_at: float = 0.0


@dataclass
class _Engine:
    native: Any
    address: Address

    def __del__(self) -> None:
        """Mooncake's destructor holds the GIL until its listener wakes, for up to a second."""
        with contextlib.suppress(OSError, psutil.Error):
            for listener in psutil.Process().net_connections("tcp"):
                if listener.status == psutil.CONN_LISTEN and listener.laddr[1:] == (
                    self.address.port,
                ):
                    with socket.socket(fileno=os.dup(listener.fd)) as duplicate:
                        duplicate.shutdown(socket.SHUT_RDWR)


class MooncakeTransport(Transport):
    name = "mooncake"

    def __init__(
        self, slots: Tensor, host: str, settings: TransportSettings, loop_queue: LoopQueue
    ) -> None:
        self._slots, self._host, self._settings = slots, host, settings
        if slots.is_cpu:
            slots.zero_()  # Reads into untouched pages are several times slower.
        self._start_engine()
        self._loop_queue = loop_queue
        self._free_slots = list(range(len(slots)))
        self._backlog: deque[_Read] = deque()
        self._submitted: queue.SimpleQueue[tuple[_Read, int] | None] = queue.SimpleQueue()
        # First contact with a peer blocks, for a minute if that peer is frozen.
        loop_queue.start_thread("mooncake", self._run_reads)

    @classmethod
    def open(cls, settings: WorkerSettings, slots: Tensor, loop_queue: LoopQueue) -> Self:
        return cls(slots, settings.address.host, settings.transfer.transport, loop_queue)

    def _start_engine(self) -> None:
        engine, address = start_engine(self._host, self._settings)
        if engine.register_memory(self._slots.data_ptr(), self._slots.nbytes):
            fix = "For RDMA, raise `ulimit -l`" if self._slots.is_cpu else GPU_DIRECT_FIX
            raise ConfigError(f"kv_transfer: Mooncake could not register memory. {fix}")
        self._engine, self._has_lost_peer = _Engine(engine, address), False
        self._epochs: dict[str, str] = {}  # The epoch of each peer it has met, by segment.

    def expose(self, data: Tensor) -> Remote | None:
        return Remote(str(self._engine.address), data.data_ptr())

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if frame.remote is None:
            landed(None, lambda: None)
        else:
            self._backlog.append(_Read(frame.remote, frame.epoch, size_bytes, landed))
            self._submit()

    def lose_peer(self) -> None:
        self._has_lost_peer = True

    def close(self) -> None:
        self._submitted.put(None)

    def _submit(self) -> None:
        while self._backlog and self._free_slots:
            self._submitted.put((self._backlog.popleft(), self._free_slots.pop()))

    def _finish(self, read: _Read, slot: int, succeeded: bool) -> None:
        is_recent = time.monotonic() - read.started_at < _RETRY_WITHIN_S
        if not succeeded and is_recent and read.tries < _TRIES:
            return self._submitted.put((read, slot))
        data = self._slots[slot, : read.size_bytes] if succeeded else None
        read.landed(data, functools.partial(self._release, slot))

    def _release(self, slot: int) -> None:
        self._free_slots.append(slot)
        self._submit()

    def _run_reads(self) -> None:
        """A read cannot be cancelled, so its slot stays taken until Mooncake says it has ended."""
        # The keys are Mooncake's batch ids. Each read keeps alive the engine that it began on.
        active: dict[int, tuple[_Engine, _Read, int]] = {}
        started = 0.0
        while True:
            pause_s = _POLL_S if time.monotonic() < started + 1 else _STALLED_POLL_S
            try:
                if (job := self._submitted.get(timeout=pause_s if active else None)) is None:
                    return
            except queue.Empty:
                pass
            else:
                started = time.monotonic()
                if batch := self._start(*job):
                    active[batch] = (self._engine, *job)
                else:
                    self._loop_queue.post(functools.partial(self._finish, *job, False))
            for batch in list(active):
                status = active[batch][0].native.transfer_check_status(batch)
                if status in (_DONE, _FAILED):
                    done = functools.partial(self._finish, *active.pop(batch)[1:], status == _DONE)
                    self._loop_queue.post(done)

    def _start(self, read: _Read, slot: int) -> int:
        """Returns the batch id, or 0 if the read could not start."""
        to, source = self._slots[slot].data_ptr(), read.remote
        read.tries, read.started_at = read.tries + 1, time.monotonic()
        # An engine never forgets a peer. It keeps the sockets to one that has died, and cannot
        # reach a new one on the same port.
        is_reused = self._epochs.get(source.segment, read.epoch) != read.epoch
        if is_reused or self._has_lost_peer:
            log.info("a prefill worker has been replaced, so Mooncake starts anew")
            self._has_lost_peer = False
            try:
                self._start_engine()
            except ConfigError as error:  # The old engine's ports come free within a minute.
                log.warning("%s", error)
                if is_reused:
                    return 0
        self._epochs[source.segment] = read.epoch
        return int(
            self._engine.native.batch_transfer_async_read(
                source.segment, [to], [source.address], [read.size_bytes]
            )
        )
