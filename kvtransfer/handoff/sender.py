"""The prefill side of the handoff, as a state machine: events and the time in, actions out."""

import itertools
from dataclasses import dataclass, field

import msgspec

from engine.protocol.messages import AttemptId, Message, Token
from engine.scheduling.events import Send
from kvtransfer.handoff.layout import Extent, Layout
from kvtransfer.handoff.links import CREDITS_PER_PEER, Link, Links
from kvtransfer.handoff.protocol import (
    Abort,
    Ack,
    Ask,
    Commit,
    Credit,
    Ended,
    Fingerprint,
    KeepAlive,
)
from kvtransfer.transports.registry import transport_info

# A decode worker that owes an answer for this long counts as stalled. A healthy one takes
# milliseconds, because its loop does not wait for its steps.
STALL_S = 1.0
# Whoever raises the timeout has slower workers or links, so they get this share of it instead.
_STALL_SHARE = 1 / 15


class Pack(msgspec.Struct, frozen=True):
    """Copies an extent from the cache into a staging slot, and offers it to the peer as a Frame."""

    peer: bytes
    key: AttemptId
    serial: int
    slot: int
    extent: Extent
    transport: str


Action = Send | Pack | Ended


@dataclass
class _Transfer:
    tokens: int
    ready: list[int]  # The cache holds so many tokens of each layer group.
    packed: list[int]  # So many tokens of each lane need no packing any more.
    waiting_since: float | None  # It waits for the ask, and later for the acknowledgement.
    peer: bytes | None = None
    link: Link = field(default_factory=Link)
    first: Token | None = None
    may_have_more: bool = False  # This spares a look through what can be hundreds of lanes.
    committed: bool = False
    keep_alive_at: float = 0.0

    def has_waited_since(self, time_s: float) -> bool:
        return self.waiting_since is not None and self.waiting_since <= time_s


@dataclass(frozen=True)
class _Lease:
    peer: bytes
    key: AttemptId
    extent: Extent
    transport: str
    slot: int
    sent_at: float


class Sender:
    def __init__(
        self, fingerprint: Fingerprint, epoch: str, timeout_s: float, links: Links
    ) -> None:
        self.layout = Layout(fingerprint.cache, fingerprint.ranks)
        self._fingerprint, self._links = fingerprint, links
        self._epoch = epoch
        self._timeout_s = timeout_s
        self._stall_s = max(STALL_S, timeout_s * _STALL_SHARE)
        self._transfers: dict[AttemptId, _Transfer] = {}
        # The dispatcher's messages and the decode worker's race. Both tables hold expiry times.
        self._parked: dict[AttemptId, tuple[bytes, Ask, float]] = {}
        self._tombstones: dict[AttemptId, float] = {}
        self._leases: dict[int, _Lease] = {}  # The keys are frames' serials.
        self._credited_at: dict[bytes | None, float] = {}  # Old entries are dropped.
        self._serial = 0
        self._actions: list[Action] = []

    def __len__(self) -> int:
        return len(self._transfers)

    def open(self, key: AttemptId, tokens: int, now: float) -> None:
        ready, packed = [0] * len(self.layout.groups), [0] * len(self.layout.lanes)
        self._transfers[key] = _Transfer(tokens, ready, packed, now)
        if key in self._tombstones:
            self._fail(key, "the decode worker gave up before the request came", now)
        elif parked := self._parked.pop(key, None):
            self._take_ask(parked[0], parked[1], now)

    def advance(self, key: AttemptId, group: int, tokens: int) -> None:
        """Notes that the cache holds the first `tokens` tokens of this layer group."""
        if transfer := self._transfers.get(key):
            transfer.ready[group], transfer.may_have_more = tokens, True

    def finish(self, first: Token) -> None:
        if transfer := self._transfers.get(first.key):
            transfer.first = first

    def cancel(self, key: AttemptId, now: float) -> None:
        """Ends a transfer in silence: whoever cancels a request tells its decode worker too."""
        self._transfers.pop(key, None)
        self._parked.pop(key, None)
        self._tombstones.pop(key, None)  # This keeps the table in order of expiry.
        self._tombstones[key] = now + self._timeout_s

    def receive(self, peer: bytes, message: Message, now: float) -> None:
        match message:
            case Ask():
                self._take_ask(peer, message, now)
            case Credit(serial) if serial in self._leases and self._leases[serial].peer == peer:
                self._end_lease(serial)
                self._credited_at[peer] = now
            case Ack(key) if key in self._transfers and self._transfers[key].committed:
                del self._transfers[key]
                self._actions.append(Ended(key))
            case Abort(key, reason):
                if key in self._transfers:
                    self._actions.append(Ended(key, reason))
                self.cancel(key, now)

    def fail_stalled(self, now: float) -> None:
        """Fails the transfers of stalled decode workers, without waiting for their deadlines.

        A worker that still returns credits is only slow, however old its frames are.
        """
        since = now - self._stall_s
        late_peers = {lease.peer for lease in self._leases.values() if lease.sent_at <= since}
        for key, transfer in list(self._transfers.items()):
            is_late = transfer.peer in late_peers or transfer.has_waited_since(since)
            if is_late and self._credited_at.get(transfer.peer, since) <= since:
                self._fail(key, "the decode worker has stalled, and other prompts need room", now)

    def poll(self, now: float) -> list[Action]:
        """Returns what to do, in order: a Send goes out after the frames of the Packs before it."""
        self._expire(now)
        for key, transfer in self._transfers.items():
            if transfer.peer is not None and not transfer.committed:
                self._offer(key, transfer, transfer.peer, now)
        actions, self._actions = self._actions, []
        return actions

    def _take_ask(self, peer: bytes, ask: Ask, now: float) -> None:
        transfer = self._transfers.get(ask.key)
        if transfer is None:
            if ask.key not in self._tombstones:
                self._parked[ask.key] = (peer, ask, now + self._timeout_s)
        elif transfer.peer is None:
            transfer.peer, transfer.waiting_since = peer, None
            transfer.link = self._links.to(ask.links)
            span = ask.start, transfer.tokens
            transfer.packed = [self.layout.first_token(lane, *span) for lane in self.layout.lanes]
            transfer.keep_alive_at = now + self._timeout_s / 4
            if difference := self._fingerprint.difference(ask.fingerprint):
                self._fail(ask.key, difference, now)
            elif not 0 <= ask.start <= ask.end == transfer.tokens:
                self._fail(ask.key, f"decode asked for tokens {ask.start} to {ask.end}", now)

    def _offer(self, key: AttemptId, transfer: _Transfer, peer: bytes, now: float) -> None:
        if transfer.may_have_more:
            self._pack(key, transfer, peer, now)
            transfer.may_have_more = False
        if transfer.first and self._is_all_sent(key, transfer):
            transfer.committed, transfer.waiting_since = True, now
            self._actions.append(Send(peer, Commit(key, self._epoch, transfer.first)))
        elif now >= transfer.keep_alive_at:
            # A prefill may take minutes, so the decode worker times our silence instead.
            transfer.keep_alive_at = now + self._timeout_s / 4
            self._actions.append(Send(peer, KeepAlive(key)))

    def _is_all_sent(self, key: AttemptId, transfer: _Transfer) -> bool:
        if min(transfer.packed) < transfer.tokens:
            return False
        awaits_credits = transport_info(transfer.link.transport).is_read_in_place
        return not (awaits_credits and any(lease.key == key for lease in self._leases.values()))

    def _pack(self, key: AttemptId, transfer: _Transfer, peer: bytes, now: float) -> None:
        """A frame takes a credit of its sending rank, and one of each rank that receives it."""
        held = [lease.extent for lease in self._leases.values() if lease.peer == peer]
        transport, frame_bytes = transfer.link.transport, transfer.link.frame_bytes
        for index, (lane, group) in enumerate(self.layout.lanes.items()):
            ready, left = transfer.ready[group], transfer.ready[group] - transfer.packed[index]
            if left <= 0:
                continue
            # A state goes once, after the last chunk.
            if ready < transfer.tokens and (
                lane.kind == "state" or self.layout.is_small(lane, left)
            ):
                continue
            while transfer.packed[index] < ready and _has_credit(lane, held):
                extent = self.layout.next_extent(lane, transfer.packed[index], ready, frame_bytes)
                transfer.packed[index] = extent.end
                held.append(extent)
                self._serial += 1
                slot = self._free_slot(transport, lane.sender)
                self._leases[self._serial] = _Lease(peer, key, extent, transport, slot, now)
                self._actions.append(Pack(peer, key, self._serial, slot, extent, transport))

    def _free_slot(self, transport: str, rank: int) -> int:
        """Each rank has slots of its own for each transport, and one for every credit."""
        leases = self._leases.values()
        taken = {x.slot for x in leases if x.transport == transport and x.extent.sender == rank}
        return next(slot for slot in itertools.count() if slot not in taken)

    def _end_lease(self, serial: int) -> None:
        peer = self._leases.pop(serial).peer
        for transfer in self._transfers.values():
            transfer.may_have_more |= transfer.peer == peer

    def _expire(self, now: float) -> None:
        for serial, lease in list(self._leases.items()):
            if lease.sent_at <= now - self._timeout_s:
                # A late read of the slot gets other bytes. Its checksum fails, or no commit comes.
                self._end_lease(serial)
                self._fail(lease.key, "the decode worker did not take a frame in time", now)
        for key, transfer in list(self._transfers.items()):
            if transfer.has_waited_since(now - self._timeout_s):
                awaited = "acknowledge" if transfer.committed else "ask for"
                self._fail(key, f"the decode worker did not {awaited} the KV cache in time", now)
        self._parked = {key: parked for key, parked in self._parked.items() if parked[2] > now}
        since = now - self._stall_s
        self._credited_at = {peer: at for peer, at in self._credited_at.items() if at > since}
        while self._tombstones and self._tombstones[oldest := next(iter(self._tombstones))] <= now:
            del self._tombstones[oldest]

    def _fail(self, key: AttemptId, reason: str, now: float) -> None:
        if transfer := self._transfers.get(key):
            if transfer.peer is not None:
                self._actions.append(Send(transfer.peer, Abort(key, reason)))
            self._actions.append(Ended(key, reason))
            self.cancel(key, now)


def _has_credit(lane: Extent, held: list[Extent]) -> bool:
    sending = sum(extent.sender == lane.sender for extent in held)
    receiving = sum(
        lane.receiver in extent.receivers or extent.receiver in lane.receivers for extent in held
    )
    return max(sending, receiving) < CREDITS_PER_PEER
