"""Where frames leave a prefill rank: it packs them into its slots, and lets them be read."""

import functools
from collections.abc import Callable

from engine.scheduling.output import KVLocation
from engine.worker.followers import Ticketed
from engine.worker.rank import Rank
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.layout import Extent
from kvtransfer.handoff.protocol import Bytes, Fingerprint, Read, Remote
from kvtransfer.transports.registry import open_transport


class PackOrder(Ticketed, frozen=True):
    slot: int
    room: KVLocation
    extent: Extent


class Packed(Ticketed, frozen=True):
    checksum: int
    remote: Remote | None


class SendEndpoint:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._copier = make_copier(rank.runner, rank.settings)
        self._transport = open_transport(rank.settings, self._copier.slots, rank.loop_queue)
        names = self._transport.name, self._copier.checksum_name
        self.fingerprint = Fingerprint.of(rank.settings, *names)

    def pack(self, order: PackOrder, then: Callable[[Packed], None]) -> None:
        data = self._copier.slots[order.slot, : self._copier.layout.size_bytes(order.extent)]
        self._rank.copies.submit(
            functools.partial(self._copier.pack, data, order.room, order.extent),
            lambda checksum: then(Packed(order.ticket, checksum, self._transport.expose(data))),
        )

    def bytes_in(self, slot: int, size_bytes: int) -> memoryview:
        return self._copier.slots[slot, :size_bytes].numpy().data

    def serve(self, peer: bytes, read: Read) -> None:
        """A late read gets another frame's bytes, and fails its checksum."""
        slots, most_bytes = self._copier.slots.shape
        if (
            self._copier.slots.is_cpu
            and 0 <= read.slot < slots
            and 0 < read.size_bytes <= most_bytes
        ):
            self._rank.send(peer, Bytes(read.serial), self.bytes_in(read.slot, read.size_bytes))

    def close(self) -> None:
        self._transport.close()
