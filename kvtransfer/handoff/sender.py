"""The prefill side of the handoff, as a state machine: events and the time in, actions out."""

import itertools
from dataclasses import dataclass

import msgspec

from engine.protocol.messages import AttemptId, Message, Token
from engine.scheduling.events import Send
from kvtransfer.handoff.layout import Extent, Layout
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


Action = Send | Pack | Ended


@dataclass
class _Transfer:
    tokens: int
    ready: list[int]  # The cache holds so many tokens of each layer group.
    packed: list[int]  # So many tokens of each lane need no packing any more.
    waiting_since: float | None  # It waits for the ask, and later for the acknowledgement.
    peer: bytes | None = None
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
    slot: int
    sent_at: float


class Sender:
    def __init__(self, fingerprint: Fingerprint, epoch: str, timeout_s: float) -> None:
        self.layout = Layout(fingerprint.cache, fingerprint.ranks)
        self._fingerprint = fingerprint
        self._epoch = epoch
        self._timeout_s = timeout_s
        self._stall_s = max(STALL_S, timeout_s * _STALL_SHARE)
        self._transfers: dict[AttemptId, _Transfer] = {}
        # The router's messages and the decode worker's race. Both tables hold expiry times.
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
                del self._leases[serial]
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
            span = ask.start, transfer.tokens
            transfer.packed = [self.layout.first_token(lane, *span) for lane in self.layout.lanes]
            transfer.keep_alive_at = now + self._timeout_s / 4
            if difference := self._fingerprint.difference(ask.fingerprint):
                self._fail(ask.key, difference, now)
            elif not 0 <= ask.start <= ask.end == transfer.tokens:
                self._fail(ask.key, f"decode asked for tokens {ask.start} to {ask.end}", now)

    def _offer(self, key: AttemptId, transfer: _Transfer, peer: bytes, now: float) -> None:
        if transfer.may_have_more:
            transfer.may_have_more = self._pack(key, transfer, peer, now)
        if transfer.first and min(transfer.packed) == transfer.tokens:
            transfer.committed, transfer.waiting_since = True, now
            self._actions.append(Send(peer, Commit(key, self._epoch, transfer.first)))
        elif now >= transfer.keep_alive_at:
            # A prefill may take minutes, so the decode worker times our silence instead.
            transfer.keep_alive_at = now + self._timeout_s / 4
            self._actions.append(Send(peer, KeepAlive(key)))

    def _pack(self, key: AttemptId, transfer: _Transfer, peer: bytes, now: float) -> bool:
        """Returns whether it stopped for lack of a credit. There is a slot for every credit."""
        credits = self.layout.credits - sum(lease.peer == peer for lease in self._leases.values())
        for index, (lane, group) in enumerate(self.layout.lanes.items()):
            ready = transfer.ready[group]
            if lane.kind == "state" and ready < transfer.tokens:
                continue  # It goes once, after the last chunk.
            if ready < transfer.tokens and self.layout.is_small(
                lane, ready - transfer.packed[index]
            ):
                continue
            while transfer.packed[index] < ready:
                if not credits:
                    return True
                extent = self.layout.next_extent(lane, transfer.packed[index], ready)
                transfer.packed[index] = extent.end
                credits -= 1
                self._serial += 1
                taken = {lease.slot for lease in self._leases.values()}
                slot = next(slot for slot in itertools.count() if slot not in taken)
                self._leases[self._serial] = _Lease(peer, key, slot, now)
                self._actions.append(Pack(peer, key, self._serial, slot, extent))
        return False

    def _expire(self, now: float) -> None:
        for serial, lease in list(self._leases.items()):
            if lease.sent_at <= now - self._timeout_s:
                # A late read of the slot gets other bytes, and fails its checksum.
                del self._leases[serial]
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
