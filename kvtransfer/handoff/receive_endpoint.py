"""The handoff's endpoint on a decode rank: it fetches frames, and copies them into the cache."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engine.protocol.address import Address
from engine.scheduling.events import Received
from engine.worker.rank import Operations, Rank, Reply
from kvtransfer.handoff.endpoint import HandoffEndpoint
from kvtransfer.handoff.links import forwarding_shape, slot_shapes
from kvtransfer.handoff.ops import FetchFrame, ForwardFrame, ReleaseFrame, UnpackFrame
from kvtransfer.handoff.protocol import Bytes, Frame, Read
from kvtransfer.handoff.slots import FrameBytes
from kvtransfer.transports.registry import WITHIN_HOST


@dataclass(frozen=True)
class _PendingRead:
    finish: Callable[[memoryview | None], None]
    deadline: float


@dataclass
class _Fetched:
    frame: Frame
    content: FrameBytes | None
    release: Callable[[], None]
    forwarding_slot: int | None = None


class ReceiveEndpoint(HandoffEndpoint):
    def __init__(self, rank: Rank) -> None:
        settings = rank.settings
        shapes = slot_shapes(settings)
        if (forwarding := forwarding_shape(settings)).planned:
            shapes[WITHIN_HOST.name] = forwarding
        super().__init__(rank, shapes)
        self._timeout_s = settings.transfer.timeout_s
        self._epochs: dict[Address, str] = {}  # Each prefill worker's last frame had this epoch.
        self._reads: dict[int, _PendingRead] = {}
        self._fetched: dict[int, _Fetched] = {}

    @property
    def operations(self) -> Operations:
        return {
            FetchFrame: self._fetch,
            ForwardFrame: self._forward,
            UnpackFrame: self._unpack,
            ReleaseFrame: self._release,
        }

    def intercept(self, received: Received) -> bool:
        if not isinstance(received.message, Bytes):
            return False
        if read := self._reads.pop(received.message.serial, None):
            read.finish(received.payload)
        return True

    def on_tick(self, now: float) -> None:
        super().on_tick(now)
        for serial in [serial for serial, read in self._reads.items() if read.deadline <= now]:
            self._reads.pop(serial).finish(None)

    def _fetch(self, op: FetchFrame, reply: Reply) -> None:
        frame, size_bytes = op.frame, self._copier.layout.size_bytes(op.frame.extent)
        transport = self._transports[frame.transport]
        if self._epochs.setdefault(op.source, frame.epoch) != frame.epoch:
            self._epochs[op.source] = frame.epoch
            for each in self._transports.values():
                each.lose_peer()

        def landed(data: Tensor | None, release: Callable[[], None]) -> None:
            content = None if data is None else FrameBytes(data, transport.place)
            self._fetched[op.fetch_id] = _Fetched(frame, content, release)
            reply(content is not None)

        def finish(inline: memoryview | None) -> None:
            transport.fetch(frame, inline, size_bytes, landed)

        if frame.remote or op.inline is not None:
            return finish(op.inline)
        self._reads[op.fetch_id] = _PendingRead(finish, time.monotonic() + self._timeout_s)
        sender = frame.holder or op.source.shifted(frame.extent.sender)
        self._messenger.send(sender, Read(op.fetch_id, frame.slot, size_bytes))

    def _forward(self, op: ForwardFrame, reply: Reply) -> None:
        fetched, transport = self._fetched[op.fetch_id], self._transports[WITHIN_HOST.name]
        content = fetched.content
        assert content is not None
        taken = {each.forwarding_slot for each in self._fetched.values()}
        fetched.forwarding_slot = next(slot for slot in itertools.count() if slot not in taken)
        out = transport.slots.take(fetched.forwarding_slot, len(content.data))

        def copied(_: None) -> None:
            fetched.content = out  # On a GPU, this spares the unpack a second upload.
            reply(transport.expose(out.data))

        self._submit(lambda: self._copier.copy(out, content), copied)

    def _unpack(self, op: UnpackFrame, reply: Reply) -> None:
        fetched = self._fetched[op.fetch_id]
        content, frame = fetched.content, fetched.frame
        assert content is not None
        self._submit(
            lambda: self._copier.unpack(content, op.location, frame.extent),
            lambda checksum: reply(checksum == frame.checksum),
        )

    def _release(self, op: ReleaseFrame, reply: Reply) -> None:
        self._fetched.pop(op.fetch_id).release()
