"""The decode worker's process: its graphs, its links to prefill, and the unpacking of frames."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import zmq
from torch import Tensor

from decode.graphs import GraphRunner
from decode.role import DecodeRole
from engine import wire
from engine.address import Address
from engine.messages import Decode, Message
from engine.plan import StepPlan
from engine.runner import Sampled
from engine.settings import WorkerSettings
from engine.sockets import dial
from engine.worker import Worker
from kvtransfer.copiers import make_copier
from kvtransfer.protocol import Fingerprint, Frame, ToReceiver
from kvtransfer.transports.factory import open_transport
from kvtransfer.transports.interface import Landed

# In handoff timeouts. A link that is unused for so long may lead to a worker that is gone for good.
_IDLE_TIMEOUTS = 40


@dataclass
class _Link:
    socket: "zmq.Socket[bytes]"
    used_at: float = 0.0
    epoch: str | None = None  # Of its last frame.


class DecodeWorker(Worker):
    role: DecodeRole

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, Decode)
        # Before the transport: nothing else may touch the device during a capture.
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._copier = make_copier(self.runner, settings)
        self._transport = open_transport(settings, self._copier.slots, self.mailbox)
        names = self._transport.name, self._copier.checksum_name
        fingerprint = Fingerprint.of(settings.engine.model, *names)
        self.role = DecodeRole(self, fingerprint, len(self._graphs))
        self._links: dict[Address, _Link] = {}
        self._link_decoder = wire.Decoder(ToReceiver, settings.secret)

    def send_to(self, source: Address, message: Message) -> None:
        """Over the one connection to that prefill worker."""
        if source not in self._links:
            # Named, so that the prefill worker still knows us after a reconnect.
            self._links[source] = _Link(dial(self.context, source, self.epoch))
            self.watch(self._links[source].socket, functools.partial(self._take_from, source))
        link = self._links[source]
        link.used_at = time.monotonic()
        link.socket.send(wire.encode(message, self.settings.secret))

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        self._transport.fetch(frame, inline, size_bytes, landed)

    def unpack(
        self, data: Tensor, frame: Frame, blocks: Sequence[int], then: Callable[[bool], None]
    ) -> None:
        arguments = (data, frame.checksum, blocks, frame.extent)
        self.copies.submit(functools.partial(self._copier.unpack, *arguments), then)

    def _step(self, plan: StepPlan) -> Sampled:
        return self._graphs.start(plan)

    def _take_from(self, source: Address, parts: list[zmq.Frame]) -> None:
        link = self._links[source]
        now = link.used_at = time.monotonic()
        if message := self.read(self._link_decoder, parts[0].bytes, None):
            if isinstance(message, Frame):
                if link.epoch not in (None, message.epoch):
                    self._transport.lose_peer()
                link.epoch = message.epoch
            self.role.take_from(source, message, parts[1].buffer if len(parts) > 1 else None, now)

    def _tend(self, now: float) -> None:
        super()._tend(now)
        for source, link in list(self._links.items()):
            if now - link.used_at > _IDLE_TIMEOUTS * self.settings.transfer.timeout_s:
                self.forget(self._links.pop(source).socket)

    def close(self) -> None:
        self._transport.close()
        super().close()
