"""The prefill worker: joins its scheduler and its model to the sending end of the handoff."""

import functools

import msgspec
import xxhash

from engine.messages import AttemptId, Message, Prefill, Report, Returned, Token
from engine.plan import StepPlan
from engine.settings import WorkerSettings
from engine.worker import Worker
from kvtransfer.protocol import Ended, Fingerprint, Frame, ToSender
from kvtransfer.sender import Pack, Send, Sender
from kvtransfer.transports.factory import open_transport
from prefill.scheduler import PrefillScheduler


class PrefillWorker(Worker[PrefillScheduler]):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, PrefillScheduler, Prefill | ToSender)
        self._transport = open_transport(settings, self.mailbox)
        fingerprint = Fingerprint.of(settings.engine.model, self._transport.name)
        slots = len(self._transport.slots)
        self._sender = Sender(fingerprint, self.epoch, slots, settings.transfer.timeout_s)
        self._group_ending_at = {g[-1]: index for index, g in enumerate(self._sender.layout.groups)}

    def report(self) -> Report:
        return msgspec.structs.replace(super().report(), transfers_open=len(self._sender))

    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, Prefill):
            sequence = self.scheduler.add(message.key, message.record, message.hand_off)
            if message.hand_off:
                self._sender.open(message.key, sequence.prefill_end, now)
        else:
            self._sender.receive(peer, message, now)

    def _cancel(self, key: AttemptId, now: float) -> None:
        self._sender.cancel(key, now)
        self.scheduler.end(key)

    def _told(self, news: Token | Returned, now: float) -> None:
        if isinstance(news, Returned) or news.finish_reason:
            self._sender.cancel(news.key, now)
        else:
            self._sender.finish(news)

    def _step(self, plan: StepPlan) -> list[int]:
        def layer_cached(layer: int) -> None:
            if (group := self._group_ending_at.get(layer)) is not None:
                self.mailbox.post(functools.partial(self._announce, plan, group))

        return self.runner.run(plan, layer_cached)

    def _announce(self, plan: StepPlan, group: int) -> None:
        for row in plan.rows:
            self._sender.advance(row.key, group, row.end)

    def _hand_off(self, now: float) -> None:
        for action in self._sender.poll(now):
            match action:
                case Pack():
                    self._pack(action)
                case Send(peer, message):
                    self.send(peer, message)
                case Ended(key, None):
                    self.scheduler.end(key)
                case Ended(key, str(failure)):
                    self._handoff_failed(key, failure)

    def _pack(self, pack: Pack) -> None:
        extent = pack.extent
        data = self._transport.slots[pack.slot, : self._sender.layout.size_bytes(extent)]
        blocks = self.scheduler.running[pack.key].blocks
        self.runner.cache.pack(data, blocks, extent.layers, extent.tokens)
        remote = self._transport.expose(data)
        checksum = xxhash.xxh3_64_intdigest(data.data)
        frame = Frame(pack.key, self.epoch, pack.serial, extent, checksum, remote)
        self.send(pack.peer, frame, None if remote else data.data)

    def close(self) -> None:
        self._transport.close()
        super().close()
