"""The `mooncake` transport: the decode worker reads each frame from the prefill worker's slot."""

import contextlib
import functools
import itertools
import logging
import os
import queue
import socket
import time
from dataclasses import dataclass, field
from typing import Any, Self

import psutil
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.config import TransportSettings, WorkerSettings
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import CREDITS_PER_PEER, SlotShape
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.handoff.slots import FrameSlots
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
    slot: int
    data: Tensor  # The bytes land in this part of the slot.
    landed: Landed
    tries: int = 0
    started_at: float = 0.0


@dataclass
class _Engine:
    native: Any
    address: Address
    # These are registered. They come after `native`, so that they outlive whatever it still reads.
    regions: list[Tensor] = field(default_factory=list)
    epochs: dict[str, str] = field(default_factory=dict)  # Each peer's epoch, by segment.
    answered: set[str] = field(default_factory=set)  # These segments have answered a probe.

    def register(self, slots: FrameSlots) -> None:
        """Registers the regions that are new. An RDMA peer looks up an address that it lacks."""
        for region in slots.regions[len(self.regions) :]:
            if self.native.register_memory(region.data_ptr(), region.nbytes):
                fix = "For RDMA, raise `ulimit -l`" if region.is_cpu else GPU_DIRECT_FIX
                raise ConfigError(f"kv_transfer: Mooncake could not register memory. {fix}")
            self.regions.append(region)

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
    def __init__(
        self, slots: FrameSlots, host: str, settings: TransportSettings, loop_queue: LoopQueue
    ) -> None:
        self.slots, self._host, self._settings = slots, host, settings
        for region in slots.regions:
            if region.is_cpu:
                region.zero_()  # Reads into untouched pages are several times slower.
        self._start_engine()
        self._loop_queue = loop_queue
        self._reads: dict[int, _Read] = {}  # The keys are the slots that are taken.
        self._submitted: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        loop_queue.start_thread("mooncake", self._run_reads)

    @classmethod
    def open(
        cls, settings: WorkerSettings, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape
    ) -> Self:
        slots = FrameSlots.private(shape, runtime, on_device=settings.transfer.uses_rdma)
        return cls(slots, settings.address.host, settings.transfer.transport, loop_queue)

    def _start_engine(self) -> None:
        engine = _Engine(*start_engine(self._host, self._settings))
        engine.register(self.slots)
        self._engine, self._has_lost_peer = engine, False

    def expose(self, data: Tensor) -> Remote | None:
        self._engine.register(self.slots)
        return Remote(str(self._engine.address), data.data_ptr())

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        # A peer exceeds its credits only after it has given up on reads that have not ended. More
        # reads would hang too, and take ever more slots.
        held = sum(read.epoch == frame.epoch for read in self._reads.values())
        if frame.remote is None or held >= CREDITS_PER_PEER:
            return landed(None, lambda: None)
        slot = next(slot for slot in itertools.count() if slot not in self._reads)
        data = self.slots.take(slot, size_bytes).data
        self._reads[slot] = read = _Read(frame.remote, frame.epoch, slot, data, landed)
        self._submitted.put(read)

    def lose_peer(self) -> None:
        self._has_lost_peer = True

    def close(self) -> None:
        self._submitted.put(None)

    def _finish(self, read: _Read, succeeded: bool) -> None:
        is_recent = time.monotonic() - read.started_at < _RETRY_WITHIN_S
        if not succeeded and is_recent and read.tries < _TRIES:
            return self._submitted.put(read)
        read.landed(read.data if succeeded else None, functools.partial(self._release, read.slot))

    def _release(self, slot: int) -> None:
        del self._reads[slot]

    def _report(self, read: _Read, succeeded: bool) -> None:
        self._loop_queue.post(functools.partial(self._finish, read, succeeded))

    def _run_reads(self) -> None:
        """A read cannot be cancelled, so its slot stays taken until Mooncake says it has ended."""
        # The keys are Mooncake's batch ids. Each read keeps alive the engine that it began on.
        active: dict[int, tuple[_Engine, _Read]] = {}
        started, is_open = 0.0, True
        while is_open or active:  # The process may go on in another role, and reuse the memory.
            pause_s = _POLL_S if time.monotonic() < started + 1 else _STALLED_POLL_S
            try:
                read = self._submitted.get(timeout=pause_s if active else None)
            except queue.Empty:
                pass
            else:
                started, is_open = time.monotonic(), is_open and read is not None
                if read and is_open and (batch := self._start(read)):
                    active[batch] = self._engine, read
            for batch in list(active):
                status = active[batch][0].native.transfer_check_status(batch)
                if status in (_DONE, _FAILED):
                    self._report(active.pop(batch)[1], status == _DONE)

    def _start(self, read: _Read) -> int:
        """Returns the batch id, or 0 if the read has failed or will be submitted again."""
        source = read.remote
        read.tries, read.started_at = read.tries + 1, time.monotonic()
        if not self._prepare_engine(source.segment, read.epoch):
            self._report(read, False)
            return 0
        engine = self._engine
        if source.segment not in engine.answered:
            self._loop_queue.start_thread("probe", functools.partial(self._probe, engine, read))
            return 0
        engine.register(self.slots)
        places = [read.data.data_ptr()], [source.address], [len(read.data)]
        if not (batch := int(engine.native.batch_transfer_async_read(source.segment, *places))):
            engine.answered.discard(source.segment)
            self._report(read, False)
        return batch

    def _probe(self, engine: _Engine, read: _Read) -> None:
        """Waits for a new peer to answer, on a thread of its own and without a lock.

        The first read from a peer holds the whole engine's lock until that peer answers, which
        takes a minute if it is frozen.
        """
        if engine.native.send_probe(read.remote.segment):
            return self._report(read, False)
        engine.answered.add(read.remote.segment)
        read.tries -= 1
        self._submitted.put(read)

    def _prepare_engine(self, segment: str, epoch: str) -> bool:
        """Starts a new engine if a peer has been replaced. Returns whether it can reach this one.

        An engine never forgets a peer. It keeps the sockets to one that has died, and cannot reach
        a new one on the same port.
        """
        is_reused = self._engine.epochs.get(segment, epoch) != epoch
        if is_reused or self._has_lost_peer:
            log.info("a prefill worker has been replaced, so Mooncake starts anew")
            self._has_lost_peer = False
            try:
                self._start_engine()
            except ConfigError as error:  # The old engine's ports come free within a minute.
                log.warning("%s", error)
                if is_reused:
                    return False
        self._engine.epochs[segment] = epoch
        return True
