"""What a prefill worker decides: it joins its scheduler to the sending end of the handoff."""

import functools
import logging
from collections.abc import Callable
from typing import Protocol

import msgspec

from engine.protocol.messages import AttemptId, Message, Prefill, Report, Returned, Token
from engine.scheduling.core import EngineCore, Process
from engine.scheduling.output import KVLocation, SchedulerOutput
from kvtransfer.handoff.layout import slot_shape
from kvtransfer.handoff.protocol import Ended, Fingerprint
from kvtransfer.handoff.sender import Pack, Send, Sender
from prefill.scheduler import PrefillScheduler

log = logging.getLogger(__name__)


class PrefillProcess(Process, Protocol):
    """While a step runs, it calls the role's `announce` for each layer group that is written."""

    def offer(self, pack: Pack, room: KVLocation, packed: Callable[[], None]) -> None:
        """Packs a frame, calls `packed`, and sends it."""

    def send_after_frames(self, peer: bytes, message: Message) -> None: ...


class PrefillCore(EngineCore[PrefillScheduler]):
    _process: PrefillProcess

    def __init__(self, process: PrefillProcess, fingerprint: Fingerprint) -> None:
        super().__init__(process, PrefillScheduler)
        (slots, _), timeout_s = slot_shape(self._settings), self._settings.transfer.timeout_s
        self._sender = Sender(fingerprint, process.epoch, slots, timeout_s)
        self.layout = self._sender.layout

    def report(self) -> Report:
        return msgspec.structs.replace(super().report(), transfers_open=len(self._sender))

    def announce(self, plan: SchedulerOutput, group: int) -> None:
        for row in plan.rows:
            self._sender.advance(row.key, group, row.end)

    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, Prefill):
            sequence = self._add(message.key, message.record, message.hand_off)
            log.info("%s received, with %d tokens to prefill", message.key, sequence.prefill_end)
            if message.hand_off:
                self._sender.open(message.key, sequence.prefill_end, now)
        else:
            self._sender.receive(peer, message, now)

    def _cancel(self, key: AttemptId, now: float) -> None:
        self._sender.cancel(key, now)
        self.scheduler.end(key)

    def _told(self, news: Token | Returned, now: float) -> None:
        if isinstance(news, Token):
            log.info("%s prefilled, with %d tokens cached", news.key, news.cached_tokens)
        if isinstance(news, Returned) or news.finish_reason:
            self._sender.cancel(news.key, now)
        else:
            self._sender.finish(news)

    def _hand_off(self, now: float) -> None:
        for action in self._sender.poll(now):
            match action:
                case Pack():
                    sequence = self.scheduler.hold(action.key)
                    packed = functools.partial(self.scheduler.unpin, sequence)
                    self._process.offer(action, sequence.room, packed)
                case Send(peer, message):
                    self._process.send_after_frames(peer, message)
                case Ended(key, None):
                    self.scheduler.end(key)
                case Ended(key, str(failure)):
                    self._handoff_failed(key, failure)
