"""The decode worker: joins its scheduler and its graphs to the receiving end of the handoff."""

import functools
import time
from collections.abc import Callable

import msgspec
import zmq
from torch import Tensor

from decode.graphs import GraphRunner
from decode.scheduler import DecodeScheduler
from engine import wire
from engine.address import Address
from engine.messages import AttemptId, Decode, Message, Report, Returned, Source, Token
from engine.plan import StepPlan
from engine.runner import Sampled
from engine.settings import WorkerSettings
from engine.sockets import open_socket
from engine.worker import Worker
from kvtransfer.copiers import make_copier
from kvtransfer.protocol import Abort, Commit, Ended, Fingerprint, Frame, KeepAlive, ToReceiver
from kvtransfer.receiver import Receiver, Send
from kvtransfer.transports.factory import open_transport


class DecodeWorker(Worker[DecodeScheduler]):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, DecodeScheduler, Decode)
        # Before the transport: nothing else may touch the device during a capture.
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._copier = make_copier(self.runner, settings)
        self._transport = open_transport(settings, self._copier.slots, self.mailbox)
        names = self._transport.name, self._copier.checksum_name
        fingerprint = Fingerprint.of(settings.engine.model, *names)
        self._receiver = Receiver(fingerprint, settings.transfer.timeout_s)
        self._sources: dict[AttemptId, Source] = {}  # Of the sequences that wait for blocks.
        self._links: dict[Address, zmq.Socket[bytes]] = {}
        self._link_decoder = wire.Decoder(ToReceiver)

    def report(self) -> Report:
        return msgspec.structs.replace(
            super().report(), transfers_open=len(self._receiver), graphs=len(self._graphs)
        )

    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        assert isinstance(message, Decode)
        self.scheduler.add(message.key, message.record, message.source is not None)
        if message.source:
            self._sources[message.key] = message.source

    def _cancel(self, key: AttemptId, now: float) -> None:
        self._close_transfer(key)
        self.scheduler.end(key)

    def _told(self, news: Token | Returned, now: float) -> None:
        if isinstance(news, Returned):
            self._close_transfer(news.key)

    def _close_transfer(self, key: AttemptId) -> None:
        self._sources.pop(key, None)
        self._receiver.cancel(key)

    def _step(self, plan: StepPlan) -> Sampled:
        return self._graphs.start(plan)

    def _hand_off(self, now: float) -> None:
        for sequence in self.scheduler.admit():
            if source := self._sources.pop(sequence.key, None):
                self._receiver.open(
                    sequence.key, source, sequence.cached, sequence.prefill_end, now
                )
        for action in self._receiver.poll(now):
            match action:
                case Send(peer, message):
                    self._link(peer).send(wire.encode(message))
                case Ended(key, first=Token() as first):
                    self.scheduler.join(key, first)
                case Ended(key, str(failure)):
                    self._handoff_failed(key, failure)

    def _link(self, peer: Address) -> "zmq.Socket[bytes]":
        """The one connection to a prefill worker."""
        if peer not in self._links:
            socket = self._links[peer] = open_socket(self.context, zmq.DEALER, peer)
            # Named, so that the prefill worker still knows us after a reconnect.
            socket.setsockopt(zmq.ROUTING_ID, self.epoch.encode())
            socket.connect(f"tcp://{peer}")
            self.watch(socket, functools.partial(self._take_from, peer))
        return self._links[peer]

    def _take_from(self, peer: Address, parts: list[zmq.Frame]) -> None:
        message = self._link_decoder.decode(parts[0].bytes)
        now = time.monotonic()
        match message:
            case Frame() if self._receiver.offered(peer, message, now):
                inline = parts[1].buffer if len(parts) > 1 else None
                size_bytes = self._receiver.layout.size_bytes(message.extent)
                landed = functools.partial(self._unpack, peer, message)
                self._transport.fetch(message.remote, inline, size_bytes, landed)
            case KeepAlive() | Commit() | Abort():
                self._receiver.receive(peer, message, now)

    def _unpack(
        self, peer: Address, frame: Frame, data: Tensor | None, release: Callable[[], None]
    ) -> None:
        if data is None or frame.key not in self._receiver:
            release()
            self._receiver.landed(peer, frame, "a frame's bytes did not arrive")
            return
        sequence = self.scheduler.hold(frame.key)

        def unpacked(is_intact: bool) -> None:
            release()
            self.scheduler.let_go(sequence)
            self._receiver.landed(peer, frame, None if is_intact else "a frame failed its checksum")
            self.counters.transfer_bytes += len(data) if is_intact else 0

        arguments = (data, frame.checksum, sequence.blocks, frame.extent)
        self.copies.submit(functools.partial(self._copier.unpack, *arguments), unpacked)

    def close(self) -> None:
        self._transport.close()
        super().close()
