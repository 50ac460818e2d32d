"""Where frames reach a decode rank: its links to prefill ranks, its transport, and its copier."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq
from torch import Tensor

from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Message
from engine.protocol.sockets import dial
from engine.scheduling.output import KVLocation
from engine.worker.rank import Rank
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.protocol import Bytes, Fingerprint, Frame, Read, ToReceiver
from kvtransfer.transports.interface import Landed
from kvtransfer.transports.registry import open_transport

# In handoff timeouts. A link that is unused for so long may lead to a worker that is gone for good.
_IDLE_TIMEOUTS = 40


@dataclass
class _Link:
    socket: "zmq.Socket[bytes]"
    used_at: float = 0.0


@dataclass(frozen=True)
class _Pull:
    finish: Callable[[memoryview | None], None]
    deadline: float


class ReceiveEndpoint:
    def __init__(
        self, rank: Rank, on_message: Callable[[Address, Message, memoryview | None], None]
    ) -> None:
        """`on_message` gets what prefill workers say of handoffs, with any bytes behind it."""
        self._rank, self._on_message = rank, on_message
        self._copier = make_copier(rank.runner, rank.settings)
        self._transport = open_transport(rank.settings, self._copier.slots, rank.loop_queue)
        names = self._transport.name, self._copier.checksum_name
        self.fingerprint = Fingerprint.of(rank.settings, *names)
        self._decoder = wire.Decoder(ToReceiver | Bytes, rank.settings.secret)
        self._links: dict[Address, _Link] = {}
        self._epochs: dict[Address, str] = {}  # Of each prefill worker's last frame.
        self._pulls: dict[int, _Pull] = {}
        self._serials = itertools.count()

    def send_to(self, address: Address, message: Message) -> None:
        """Over the one connection to that prefill rank."""
        if address not in self._links:
            # Named, so that the other end still knows us after a reconnect.
            self._links[address] = _Link(dial(self._rank.context, address, self._rank.epoch))
            self._rank.watch(self._links[address].socket, functools.partial(self._take, address))
        link = self._links[address]
        link.used_at = time.monotonic()
        link.socket.send(wire.encode(message, self._rank.settings.secret))

    def fetch(
        self,
        source: Address,
        frame: Frame,
        inline: memoryview | None,
        size_bytes: int,
        landed: Landed,
    ) -> None:
        """`source` is the first rank of the frame's worker."""
        if self._epochs.setdefault(source, frame.epoch) != frame.epoch:
            self._epochs[source] = frame.epoch
            self._transport.lose_peer()

        def finish(data: memoryview | None) -> None:
            self._transport.fetch(frame, data, size_bytes, landed)

        if frame.remote or frame.is_inline:
            return finish(inline)
        deadline = time.monotonic() + self._rank.settings.transfer.timeout_s
        self._pulls[serial := next(self._serials)] = _Pull(finish, deadline)
        self.send_to(source.shifted(frame.extent.sender), Read(serial, frame.slot, size_bytes))

    def unpack(
        self, data: Tensor, frame: Frame, room: KVLocation, then: Callable[[bool], None]
    ) -> None:
        arguments = (data, frame.checksum, room, frame.extent)
        self._rank.copies.submit(functools.partial(self._copier.unpack, *arguments), then)

    def tend(self, now: float) -> None:
        for serial in [serial for serial, pull in self._pulls.items() if pull.deadline <= now]:
            self._pulls.pop(serial).finish(None)
        for address, link in list(self._links.items()):
            if now - link.used_at > _IDLE_TIMEOUTS * self._rank.settings.transfer.timeout_s:
                self._rank.forget(self._links.pop(address).socket)

    def close(self) -> None:
        self._transport.close()

    def _take(self, address: Address, parts: list[zmq.Frame]) -> None:
        self._links[address].used_at = time.monotonic()
        message = self._rank.read(self._decoder, parts[0].bytes, None)
        data = parts[1].buffer if len(parts) > 1 else None
        if isinstance(message, Bytes):
            if pull := self._pulls.pop(message.serial, None):
                pull.finish(data)
        elif message:
            self._on_message(address, message, data)
