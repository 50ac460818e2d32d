"""The handoff's two connectors, which join a worker's scheduler to a sender or to a receiver."""

import itertools
import logging
from collections import deque
from dataclasses import dataclass
from typing import Any

from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Decode, Request, Returned, Source, Token
from engine.scheduling.connector import KVConnector
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call, Received, Send
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from kvtransfer.handoff.landing import Landing
from kvtransfer.handoff.links import Links, forwards, rank_hosts
from kvtransfer.handoff.ops import Packed, PackFrame
from kvtransfer.handoff.protocol import Abort, Commit, Ended, Fingerprint, Frame, KeepAlive
from kvtransfer.handoff.receiver import Receiver
from kvtransfer.handoff.sender import Pack, Sender
from kvtransfer.transports.registry import transport_info

log = logging.getLogger(__name__)


@dataclass
class _Queued:
    send: Send | None  # None until its frame has been packed.


class SendConnector(KVConnector):
    """Streams a prompt's KV cache to its decode worker, a group of layers at a time."""

    def __init__(self, core: EngineCore, fingerprint: Fingerprint) -> None:
        self._scheduler, self._outbox, self._epoch = core.scheduler, core.outbox, core.epoch
        self._rank_address = core.settings.rank_address
        timeout_s = core.settings.transfer.timeout_s
        self._sender = Sender(fingerprint, core.epoch, timeout_s, Links.of(core.settings))
        self._group_ending_at = {g[-1]: index for index, g in enumerate(self._sender.layout.groups)}
        self._ended: list[AttemptId] = []
        # Ranks pack at their own pace, but the receiver needs its messages in order.
        self._queue: deque[_Queued] = deque()

    @property
    def open_transfers(self) -> int:
        return len(self._sender)

    @property
    def watched_layers(self) -> frozenset[int]:
        return frozenset(self._group_ending_at)

    def on_request(self, request: Request, sequence: Sequence, now: float) -> None:
        log.info("%s received, with %d tokens to prefill", request.key, sequence.prefill_end)
        if request.remote_kv:
            self._cancel_ended(now)
            self._sender.open(request.key, sequence.prefill_end, now)

    def on_message(self, received: Received, now: float) -> None:
        if received.message and not isinstance(received.peer, Address):
            self._sender.receive(received.peer, received.message, now)

    def on_layer_cached(self, output: SchedulerOutput, layer: int) -> None:
        if (group := self._group_ending_at.get(layer)) is not None:
            for row in output.rows:
                self._sender.advance(row.key, group, row.end)

    def on_first_token(self, token: Token) -> None:
        log.info("%s prefilled, with %d tokens cached", token.key, token.cached_tokens)
        self._sender.finish(token)

    def on_ended(self, key: AttemptId) -> None:
        self._ended.append(key)

    def poll(self, now: float) -> bool:
        self._cancel_ended(now)
        if self._is_full():
            self._sender.fail_stalled(now)
        for action in self._sender.poll(now):
            match action:
                case Pack():
                    self._pack(action)
                case Send():
                    self._queue.append(_Queued(action))
                case Ended(key, None):
                    self._scheduler.end(key)
                case Ended(key, str(failure)):
                    _fail(self._scheduler, key, failure)
        while self._queue and (send := self._queue[0].send):
            self._queue.popleft()
            self._outbox.append(send)
        return bool(self._ended)  # Their blocks have come free.

    def _is_full(self) -> bool:
        """Returns whether a prompt lacks blocks, or no more are sent for lack of rows."""
        scheduler, capacity = self._scheduler, self._scheduler.capacity
        if len(scheduler.running) + len(scheduler.waiting) >= capacity.max_num_seqs:
            return True
        free = capacity.blocks - scheduler.pool.held
        return any(capacity.blocks_for(s.prefill_end) > free for s in scheduler.waiting.values())

    def _cancel_ended(self, now: float) -> None:
        for key in self._ended:
            self._sender.cancel(key, now)
        self._ended.clear()

    def _holder(self, rank: int) -> Address | None:
        """A rank beside the first is left unnamed, as a relay may stand in front of their host."""
        address = self._rank_address(rank)
        return None if address == self._rank_address(0).shifted(rank) else address

    def _pack(self, pack: Pack) -> None:
        sequence = self._scheduler.pin(pack.key)
        self._queue.append(queued := _Queued(None))

        def packed(result: Packed, now: float) -> None:
            self._scheduler.unpin(sequence)
            frame = Frame(
                key=pack.key,
                epoch=self._epoch,
                serial=pack.serial,
                extent=pack.extent,
                checksum=result.checksum,
                remote=result.remote,
                slot=pack.slot,
                holder=self._holder(pack.extent.sender),
                transport=pack.transport,
            )
            queued.send = Send(pack.peer, frame, result.inline)

        op = PackFrame(pack.slot, sequence.location, pack.extent, pack.transport)
        self._outbox.append(Call(pack.extent.sender, op, packed))


class ReceiveConnector(KVConnector):
    """Asks a prefill worker for a prompt's KV cache, and lands it in the sequence's blocks."""

    def __init__(self, core: EngineCore, fingerprint: Fingerprint) -> None:
        settings = core.settings
        self._core, self._scheduler, self._outbox = core, core.scheduler, core.outbox
        self._vocab_size = settings.engine.model.vocab_size
        self._hosts, self._forwards = rank_hosts(settings), forwards(settings)
        self._receiver = Receiver(fingerprint, settings.transfer.timeout_s, Links.of(settings))
        self._sources: dict[AttemptId, Source] = {}  # For the sequences that have yet to ask.
        self._fetch_ids = itertools.count()

    @property
    def open_transfers(self) -> int:
        return len(self._receiver)

    def on_request(self, request: Request, sequence: Sequence, now: float) -> None:
        if isinstance(request, Decode) and request.source:
            self._sources[request.key] = request.source
        else:
            log.info("%s received, to be prefilled here", request.key)

    def on_message(self, received: Received, now: float) -> None:
        source, message = received.peer, received.message
        if not isinstance(source, Address):
            return
        if isinstance(message, KeepAlive | Commit | Abort):
            self._receiver.receive(source, message, now)
        elif isinstance(message, Frame) and self._receiver.offered(source, message, now):
            self._land(source, message, received.payload)

    def on_ended(self, key: AttemptId) -> None:
        self._sources.pop(key, None)
        self._receiver.cancel(key)

    def poll(self, now: float) -> bool:
        for key in [key for key in self._sources if key in self._scheduler.running]:
            sequence = self._scheduler.running[key]
            start, end = sequence.cached_tokens, sequence.prefill_end
            log.info("%s asked for the KV of tokens %d to %d", key, start, end)
            self._receiver.open(key, self._sources.pop(key), start, end, now)
        actions = self._receiver.poll(now)
        for action in actions:
            match action:
                case Send():
                    self._outbox.append(action)
                case Ended(key, first=Token() as first):
                    self._start_decoding(key, first)
                case Ended(key, str(failure)):
                    _fail(self._scheduler, key, failure)
        return any(isinstance(action, Ended) for action in actions)

    def _land(self, source: Address, frame: Frame, inline: Any) -> None:
        fetch_id, hosts = next(self._fetch_ids), self._by_host(frame.extent.receivers)

        def ended(failure: str | None) -> None:
            self._receiver.landed(source, frame, failure)
            if not failure:
                size_bytes = len(hosts) * self._receiver.layout.size_bytes(frame.extent)
                self._scheduler.counters.count_transfer(str(source), frame.transport, size_bytes)

        landing = Landing(self._core, fetch_id, source, lambda: frame.key in self._receiver, ended)
        is_shared = self._forwards and not transport_info(frame.transport).is_read_in_place
        for ranks in hosts if is_shared else ([rank] for rank in frame.extent.receivers):
            if frame.is_inline and ranks[0] == 0:
                landing.fetch(frame, ranks, inline)
            else:  # A host's ranks take turns, since each may have a network adapter of its own.
                turn = fetch_id % len(ranks)
                landing.fetch(frame, ranks[turn:] + ranks[:turn])

    def _by_host(self, ranks: range) -> list[list[int]]:
        return [list(same) for _, same in itertools.groupby(ranks, self._hosts.__getitem__)]

    def _start_decoding(self, key: AttemptId, first: Token) -> None:
        # The next step uses it as an index, and a wrong one would end every answer on this worker.
        if 0 <= first.token_id < self._vocab_size:
            log.info("%s has its KV, and decodes", key)
            self._scheduler.start_decoding(key, first)
        else:
            reason = f"its first token, {first.token_id}, is not in the vocabulary"
            _fail(self._scheduler, key, reason)


def _fail(scheduler: Scheduler, key: AttemptId, reason: str) -> None:
    if scheduler.has(key):  # The dispatcher may have cancelled it since.
        log.warning("%s handoff failed: %s", key, reason)
        scheduler.counters.transfer_failures += 1
        scheduler.abort(Returned(key, "handoff", reason))
