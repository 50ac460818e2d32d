"""The prefill worker: joins its scheduler and its model to the sending end of the handoff."""

import functools

import msgspec
from torch import Tensor

from engine.messages import AttemptId, Message, Prefill, Report, Returned, Token
from engine.plan import StepPlan
from engine.runner import Sampled
from engine.scheduler import Sequence
from engine.settings import WorkerSettings
from engine.worker import Worker
from kvtransfer.copiers import make_copier
from kvtransfer.protocol import Ended, Fingerprint, Frame, ToSender
from kvtransfer.sender import Pack, Send, Sender
from kvtransfer.transports.factory import open_transport
from prefill.scheduler import PrefillScheduler


class PrefillWorker(Worker[PrefillScheduler]):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, PrefillScheduler, Prefill | ToSender)
        self._copier = make_copier(self.runner, settings)
        self._transport = open_transport(settings, self._copier.slots, self.mailbox)
        names = self._transport.name, self._copier.checksum_name
        fingerprint = Fingerprint.of(settings.engine.model, *names)
        slots = len(self._copier.slots)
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

    def _step(self, plan: StepPlan) -> Sampled:
        def layer_cached(layer: int) -> None:
            if (group := self._group_ending_at.get(layer)) is not None:
                # Only once the device has written it, or a frame could be packed too early.
                announce = functools.partial(self._announce, plan, group)
                self.results.after(self.runner.streams.mark(), announce)

        return self.runner.start(plan, layer_cached)

    def _announce(self, plan: StepPlan, group: int) -> None:
        for row in plan.rows:
            self._sender.advance(row.key, group, row.end)

    def _hand_off(self, now: float) -> None:
        for action in self._sender.poll(now):
            match action:
                case Pack():
                    self._pack(action)
                case Send(peer, message):  # A commit must not pass its frames.
                    self.copies.after(lambda: None, functools.partial(self.send, peer, message))
                case Ended(key, None):
                    self.scheduler.end(key)
                case Ended(key, str(failure)):
                    self._handoff_failed(key, failure)

    def _pack(self, pack: Pack) -> None:
        data = self._copier.slots[pack.slot, : self._sender.layout.size_bytes(pack.extent)]
        sequence = self.scheduler.hold(pack.key)
        self.copies.submit(
            functools.partial(self._copier.pack, data, sequence.blocks, pack.extent),
            functools.partial(self._offer, pack, sequence, data),
        )

    def _offer(self, pack: Pack, sequence: Sequence, data: Tensor, checksum: int) -> None:
        self.scheduler.let_go(sequence)
        remote = self._transport.expose(data)
        frame = Frame(pack.key, self.epoch, pack.serial, pack.extent, checksum, remote)
        self.send(pack.peer, frame, None if remote else data.numpy().data)

    def close(self) -> None:
        self._transport.close()
        super().close()
