"""What a decode worker decides: it joins its scheduler to the receiving end of the handoff."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from decode.scheduler import DecodeScheduler
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Decode, Message, Report, Returned, Source, Token
from engine.scheduling.core import EngineCore, Process
from engine.scheduling.output import KVLocation
from kvtransfer.handoff.protocol import Abort, Commit, Ended, Fingerprint, Frame, KeepAlive
from kvtransfer.handoff.receiver import Receiver, Send

log = logging.getLogger(__name__)


class DecodeProcess(Process, Protocol):
    """A frame's bytes pass through the role unopened."""

    def send_to(self, source: Address, message: Message) -> None: ...

    def fetch(
        self,
        source: Address,
        frame: Frame,
        inline: Any,
        size_bytes: int,
        landed: Callable[[Any, Callable[[], None]], None],
    ) -> None:
        """See Transport.fetch. It may call back at once."""

    def unpack(
        self, data: Any, frame: Frame, room: KVLocation, then: Callable[[bool], None]
    ) -> None:
        """Copies a frame into the pool if its checksum holds, and says whether it did."""


class DecodeCore(EngineCore[DecodeScheduler]):
    _process: DecodeProcess

    def __init__(self, process: DecodeProcess, fingerprint: Fingerprint, graphs: int = 0) -> None:
        super().__init__(process, DecodeScheduler)
        self._graphs = graphs
        self._receiver = Receiver(fingerprint, self._settings.transfer.timeout_s)
        self._sources: dict[AttemptId, Source] = {}  # Of the sequences that wait for blocks.

    def report(self) -> Report:
        return msgspec.structs.replace(
            super().report(), transfers_open=len(self._receiver), graphs=self._graphs
        )

    def take_from(self, source: Address, message: Message, inline: Any, now: float) -> None:
        """Takes a prefill worker's message, with any bytes that came behind it."""
        match message:
            case Frame() if self._receiver.offered(source, message, now):
                size_bytes = self._receiver.layout.size_bytes(message.extent)
                landed = functools.partial(self._unpack, source, message, size_bytes)
                self._process.fetch(source, message, inline, size_bytes, landed)
            case KeepAlive() | Commit() | Abort():
                self._receiver.receive(source, message, now)

    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        assert isinstance(message, Decode)
        self._add(message.key, message.record, message.source is not None)
        if message.source:
            self._sources[message.key] = message.source
        else:
            log.info("%s received, to be prefilled here", message.key)

    def _cancel(self, key: AttemptId, now: float) -> None:
        self._close_transfer(key)
        self.scheduler.end(key)

    def _told(self, news: Token | Returned, now: float) -> None:
        if isinstance(news, Returned):
            self._close_transfer(news.key)

    def _close_transfer(self, key: AttemptId) -> None:
        self._sources.pop(key, None)
        self._receiver.cancel(key)

    def _hand_off(self, now: float) -> None:
        for sequence in self.scheduler.admit():
            if source := self._sources.pop(sequence.key, None):
                start, end = sequence.cached, sequence.prefill_end
                log.info("%s asked for the KV of tokens %d to %d", sequence.key, start, end)
                self._receiver.open(sequence.key, source, start, end, now)
        for action in self._receiver.poll(now):
            match action:
                case Send(peer, message):
                    self._process.send_to(peer, message)
                case Ended(key, first=Token() as first):
                    self._join(key, first)
                case Ended(key, str(failure)):
                    self._handoff_failed(key, failure)

    def _join(self, key: AttemptId, first: Token) -> None:
        # The next step uses it as an index, and a wrong one would end every answer on this worker.
        if 0 <= first.token_id < self._settings.engine.model.vocab_size:
            log.info("%s has its KV, and decodes", key)
            self.scheduler.join(key, first)
        else:
            self._handoff_failed(
                key, f"its first token, {first.token_id}, is not in the vocabulary"
            )

    def _unpack(
        self, source: Address, frame: Frame, size_bytes: int, data: Any, release: Callable[[], None]
    ) -> None:
        if data is None or frame.key not in self._receiver:
            release()
            self._receiver.landed(source, frame, "a frame's bytes did not arrive")
            return
        sequence = self.scheduler.hold(frame.key)

        def unpacked(is_intact: bool) -> None:
            release()
            self.scheduler.unpin(sequence)
            failure = None if is_intact else "a frame failed its checksum"
            self._receiver.landed(source, frame, failure)
            if is_intact:
                landed = self.counters.transfer_bytes_from
                landed[str(source)] = landed.get(str(source), 0) + size_bytes

        self._process.unpack(data, frame, sequence.room, unpacked)
