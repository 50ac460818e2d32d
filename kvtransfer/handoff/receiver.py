"""The decode side of the handoff, as a state machine: events and the time in, actions out."""

from dataclasses import dataclass, field

from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Source, Token
from engine.scheduling.events import Send
from kvtransfer.handoff.layout import Extent, Layout
from kvtransfer.handoff.links import Links
from kvtransfer.handoff.protocol import (
    Abort,
    Ack,
    Ask,
    Commit,
    Credit,
    Ended,
    Fingerprint,
    Frame,
    KeepAlive,
)

Action = Send | Ended


@dataclass
class _Transfer:
    source: Source
    end: int
    offered: dict[Extent, int]  # Each lane's next frame must start here.
    deadline: float
    # These are extents and not serials, because only an extent is checked to come once.
    fetching: set[Extent] = field(default_factory=set)
    first: Token | None = None


class Receiver:
    def __init__(self, fingerprint: Fingerprint, timeout_s: float, links: Links) -> None:
        self.layout = Layout(fingerprint.cache, fingerprint.ranks)
        self._fingerprint, self._links = fingerprint, links
        self._timeout_s = timeout_s
        self._transfers: dict[AttemptId, _Transfer] = {}
        self._actions: list[Action] = []

    def __len__(self) -> int:
        return len(self._transfers)

    def __contains__(self, key: AttemptId) -> bool:
        return key in self._transfers

    def open(self, key: AttemptId, source: Source, start: int, end: int, now: float) -> None:
        offered = {lane: self.layout.first_token(lane, start, end) for lane in self.layout.lanes}
        self._transfers[key] = _Transfer(source, end, offered, now + self._timeout_s)
        ask = Ask(key, self._fingerprint, start, end, self._links)
        self._actions.append(Send(source.address, ask))

    def cancel(self, key: AttemptId) -> None:
        """Ends a transfer in silence: whoever cancels a request tells its prefill worker too."""
        self._transfers.pop(key, None)

    def offered(self, peer: Address, frame: Frame, now: float) -> bool:
        """Returns whether to fetch a frame's bytes. If so, `landed` must follow."""
        if transfer := self._heard(peer, frame.key, now):
            extent, lane = frame.extent, frame.extent.lane
            most_bytes = self._links.frame_bytes.get(frame.transport)
            if frame.epoch != transfer.source.epoch:
                self._fail(frame.key, "the prefill worker has restarted")
            elif (
                most_bytes is None
                or transfer.offered.get(lane) != extent.start
                or not extent.start < extent.end <= transfer.end
                or extent != self.layout.next_extent(lane, extent.start, extent.end, most_bytes)
            ):
                self._fail(frame.key, "a frame was lost, repeated or out of range")
            else:
                transfer.offered[lane] = extent.end
                transfer.fetching.add(extent)
                return True
        self._actions.append(Send(peer, Credit(frame.serial)))
        return False

    def landed(self, peer: Address, frame: Frame, failure: str | None) -> None:
        """Notes that a fetched frame is in the cache, has failed, or came too late."""
        self._actions.append(Send(peer, Credit(frame.serial)))
        if transfer := self._transfers.get(frame.key):
            transfer.fetching.discard(frame.extent)
            if failure:
                self._fail(frame.key, failure)

    def receive(self, peer: Address, message: KeepAlive | Commit | Abort, now: float) -> None:
        if not (transfer := self._heard(peer, message.key, now)):
            return
        match message:
            case Abort(key, reason):
                del self._transfers[key]
                self._actions.append(Ended(key, reason))
            case Commit(key, epoch) if epoch != transfer.source.epoch:
                self._fail(key, "the prefill worker has restarted")
            case Commit(key) if min(transfer.offered.values()) < transfer.end:
                self._fail(key, "the commit came without all of its frames")
            case Commit(first=first):
                transfer.first = first

    def poll(self, now: float) -> list[Action]:
        for key, transfer in list(self._transfers.items()):
            if transfer.first and not transfer.fetching:
                del self._transfers[key]
                self._actions.append(Send(transfer.source.address, Ack(key)))
                self._actions.append(Ended(key, first=transfer.first))
            elif transfer.deadline <= now:
                self._fail(key, f"nothing came from the prefill worker for {self._timeout_s:g} s")
        actions, self._actions = self._actions, []
        return actions

    def _heard(self, peer: Address, key: AttemptId, now: float) -> _Transfer | None:
        transfer = self._transfers.get(key)
        if transfer is None or transfer.source.address != peer:
            return None
        transfer.deadline = now + self._timeout_s
        return transfer

    def _fail(self, key: AttemptId, reason: str) -> None:
        transfer = self._transfers.pop(key)
        self._actions.append(Send(transfer.source.address, Abort(key, reason)))
        self._actions.append(Ended(key, reason))
