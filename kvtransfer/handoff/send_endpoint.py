"""The handoff's endpoint on a prefill rank: it packs frames into slots, and lets them be read."""

from engine.scheduling.events import Received
from engine.worker.rank import Operations, Rank, Reply
from kvtransfer.handoff.endpoint import HandoffEndpoint
from kvtransfer.handoff.links import slot_shapes
from kvtransfer.handoff.ops import Packed, PackFrame
from kvtransfer.handoff.protocol import Bytes, Read, is_inline


class SendEndpoint(HandoffEndpoint):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank, slot_shapes(rank.settings))
        self._main_slots = self._transports[rank.settings.transfer.transport.name].slots

    @property
    def operations(self) -> Operations:
        return {PackFrame: self._pack}

    def intercept(self, received: Received) -> bool:
        """Answers a Read. One that is late gets another frame's bytes, and fails its checksum."""
        if not isinstance(read := received.message, Read):
            return False
        slots = self._main_slots
        is_in_range = 0 <= read.slot < len(slots) and 0 < read.size_bytes <= slots.frame_bytes
        if is_in_range and slots.place != "device":
            data = slots.take(read.slot, read.size_bytes).data
            self._messenger.send(received.peer, Bytes(read.serial), data.numpy().data)
        return True

    def _pack(self, op: PackFrame, reply: Reply) -> None:
        transport = self._transports[op.transport]
        out = transport.slots.take(op.slot, self._copier.layout.size_bytes(op.extent))

        def packed(checksum: int) -> None:
            remote = transport.expose(out.data)
            inline = out.data.numpy().data if is_inline(op.extent, remote) else None
            reply(Packed(checksum, remote, inline))

        self._submit(lambda: self._copier.pack(out, op.location, op.extent), packed)
