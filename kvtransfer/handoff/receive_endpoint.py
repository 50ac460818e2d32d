"""The handoff's endpoint on a decode rank: it fetches frames, and copies them into the cache."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.protocol.address import Address
from engine.scheduling.events import Received
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.ops import FetchFrame, ReleaseFrame, UnpackFrame
from kvtransfer.handoff.protocol import Bytes, Fingerprint, Frame, Read
from kvtransfer.transports.interface import open_transport


@dataclass(frozen=True)
class _PendingRead:
    finish: Callable[[memoryview | None], None]
    deadline: float


@dataclass(frozen=True)
class _Fetched:
    frame: Frame
    data: Tensor | None
    release: Callable[[], None]


class ReceiveEndpoint(Endpoint):
    def __init__(self, rank: Rank) -> None:
        self._messenger, self._copies = rank.messenger, rank.copies
        self._timeout_s = rank.settings.transfer.timeout_s
        self._copier = make_copier(rank.runner, rank.settings)
        self._transport = open_transport(rank.settings, self._copier.slots, rank.loop_queue)
        names = self._transport.name, self._copier.checksum_name
        self.fingerprint = Fingerprint.of(rank.settings, *names)
        self._epochs: dict[Address, str] = {}  # Each prefill worker's last frame had this epoch.
        self._reads: dict[int, _PendingRead] = {}
        self._fetched: dict[int, _Fetched] = {}

    @property
    def operations(self) -> Operations:
        return {FetchFrame: self._fetch, UnpackFrame: self._unpack, ReleaseFrame: self._release}

    def intercept(self, received: Received) -> bool:
        if not isinstance(received.message, Bytes):
            return False
        if read := self._reads.pop(received.message.serial, None):
            read.finish(received.payload)
        return True

    def on_tick(self, now: float) -> None:
        for serial in [serial for serial, read in self._reads.items() if read.deadline <= now]:
            self._reads.pop(serial).finish(None)

    def close(self) -> None:
        self._transport.close()

    def _fetch(self, op: FetchFrame, reply: Reply) -> None:
        frame, size_bytes = op.frame, self._copier.layout.size_bytes(op.frame.extent)
        if self._epochs.setdefault(op.source, frame.epoch) != frame.epoch:
            self._epochs[op.source] = frame.epoch
            self._transport.lose_peer()

        def landed(data: Tensor | None, release: Callable[[], None]) -> None:
            self._fetched[op.fetch_id] = _Fetched(frame, data, release)
            reply(data is not None)

        def finish(inline: memoryview | None) -> None:
            self._transport.fetch(frame, inline, size_bytes, landed)

        if frame.remote or frame.is_inline:
            return finish(op.inline)
        self._reads[op.fetch_id] = _PendingRead(finish, time.monotonic() + self._timeout_s)
        sender = frame.holder or op.source.shifted(frame.extent.sender)
        self._messenger.send(sender, Read(op.fetch_id, frame.slot, size_bytes))

    def _unpack(self, op: UnpackFrame, reply: Reply) -> None:
        fetched = self._fetched[op.fetch_id]
        assert fetched.data is not None
        arguments = fetched.data, fetched.frame.checksum, op.location, fetched.frame.extent
        self._copies.submit(functools.partial(self._copier.unpack, *arguments), reply)

    def _release(self, op: ReleaseFrame, reply: Reply) -> None:
        self._fetched.pop(op.fetch_id).release()
