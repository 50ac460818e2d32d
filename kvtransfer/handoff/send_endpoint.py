"""The handoff's endpoint on a prefill rank: it packs frames into slots, and lets them be read."""

import functools

from engine.scheduling.events import Received
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.ops import Packed, PackFrame
from kvtransfer.handoff.protocol import Bytes, Fingerprint, Read, is_inline
from kvtransfer.transports.interface import open_transport


class SendEndpoint(Endpoint):
    def __init__(self, rank: Rank) -> None:
        self._messenger, self._copies = rank.messenger, rank.copies
        self._copier = make_copier(rank.runner, rank.settings)
        self._transport = open_transport(rank.settings, self._copier.slots, rank.loop_queue)
        names = self._transport.name, self._copier.checksum_name
        self.fingerprint = Fingerprint.of(rank.settings, *names)

    @property
    def operations(self) -> Operations:
        return {PackFrame: self._pack}

    def intercept(self, received: Received) -> bool:
        """Answers a Read. One that is late gets another frame's bytes, and fails its checksum."""
        if not isinstance(read := received.message, Read):
            return False
        slots = self._copier.slots
        is_in_range = 0 <= read.slot < len(slots) and 0 < read.size_bytes <= slots.frame_bytes
        if is_in_range and (data := slots[read.slot, : read.size_bytes]).is_cpu:
            self._messenger.send(received.peer, Bytes(read.serial), data.numpy().data)
        return True

    def close(self) -> None:
        self._transport.close()

    def _pack(self, op: PackFrame, reply: Reply) -> None:
        data = self._copier.slots[op.slot, : self._copier.layout.size_bytes(op.extent)]

        def packed(checksum: int) -> None:
            remote = self._transport.expose(data)
            inline = data.numpy().data if is_inline(op.extent, remote) else None
            reply(Packed(checksum, remote, inline))

        pack = functools.partial(self._copier.pack, data, op.location, op.extent)
        self._copies.submit(pack, packed)
