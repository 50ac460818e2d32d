"""The `mooncake` transport: the decode worker reads a frame out of the prefill worker's arena."""

import functools
import queue
import time
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from engine.errors import ConfigError
from engine.mailbox import Mailbox
from engine.settings import MooncakeSettings
from kvtransfer.protocol import Remote
from kvtransfer.transports.interface import Landed, Transport
from kvtransfer.transports.mooncake_setup import GPU_DIRECT_FIX, start_engine

_DONE, _FAILED = 1, -1
_POLL_S, _STALLED_POLL_S = 0.0002, 0.01


@dataclass(frozen=True)
class _Read:
    remote: Remote
    size_bytes: int
    landed: Landed


class MooncakeTransport(Transport):
    name = "mooncake"

    def __init__(
        self, slots: Tensor, host: str, settings: MooncakeSettings, mailbox: Mailbox
    ) -> None:
        self._slots = slots
        if slots.is_cpu:
            slots.zero_()  # Reads into untouched pages are several times slower.
        self._engine, self._address = start_engine(host, settings)
        if self._engine.register_memory(slots.data_ptr(), slots.nbytes):
            fix = "For RDMA, raise `ulimit -l`" if slots.is_cpu else GPU_DIRECT_FIX
            raise ConfigError(f"kv_transfer: Mooncake could not register memory. {fix}")
        self._mailbox = mailbox
        self._free_slots = list(range(len(slots)))
        self._backlog: deque[_Read] = deque()
        self._submitted: queue.SimpleQueue[tuple[_Read, int] | None] = queue.SimpleQueue()
        # First contact with a peer blocks, for a minute if that peer is frozen.
        mailbox.start_thread("mooncake", self._run_reads)

    def expose(self, data: Tensor) -> Remote | None:
        return Remote(str(self._address), data.data_ptr())

    def fetch(
        self, remote: Remote | None, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if remote is None:
            landed(None, lambda: None)
        else:
            self._backlog.append(_Read(remote, size_bytes, landed))
            self._submit()

    def close(self) -> None:
        self._submitted.put(None)

    def _submit(self) -> None:
        while self._backlog and self._free_slots:
            self._submitted.put((self._backlog.popleft(), self._free_slots.pop()))

    def _finish(self, read: _Read, slot: int, succeeded: bool) -> None:
        data = self._slots[slot, : read.size_bytes] if succeeded else None
        read.landed(data, functools.partial(self._release, slot))

    def _release(self, slot: int) -> None:
        self._free_slots.append(slot)
        self._submit()

    def _run_reads(self) -> None:
        """A read cannot be cancelled, so its slot stays taken until Mooncake says it has ended."""
        active: dict[int, tuple[_Read, int]] = {}  # By Mooncake's batch id.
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
                    active[batch] = job
                else:
                    self._mailbox.post(functools.partial(self._finish, *job, False))
            for batch in list(active):
                if (status := self._engine.transfer_check_status(batch)) in (_DONE, _FAILED):
                    done = functools.partial(self._finish, *active.pop(batch), status == _DONE)
                    self._mailbox.post(done)

    def _start(self, read: _Read, slot: int) -> int:
        """The batch id, or 0 if the read could not start."""
        to, source = self._slots[slot].data_ptr(), read.remote
        return int(
            self._engine.batch_transfer_async_read(
                source.segment, [to], [source.address], [read.size_bytes]
            )
        )
