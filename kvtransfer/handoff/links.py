"""Which transport joins two workers, how large its frames are, and what their slots take.

The planner and the workers both derive these from a rank's settings. This imports no torch.
"""

from typing import NamedTuple

import msgspec

from engine.backends.registry import backend_info
from engine.config import WorkerSettings
from kvtransfer.handoff.layout import Layout
from kvtransfer.transports.registry import WITHIN_HOST, transport_info

# A rank has at most this many frames in flight with each worker of the other role.
CREDITS_PER_PEER = 4
# A frame costs each host about the same time whatever its size, so faster links get larger ones.
# A CPU keeps the least size, at which the slots stay in the processor's cache.
_DEVICE_TO_DEVICE_BYTES, _THROUGH_HOST_BYTES = 128 << 20, 16 << 20
_ALIGNMENT = 512  # A kernel is compiled for the alignment of its frame.


class Link(msgspec.Struct, frozen=True, array_like=True):
    transport: str = "zmq"
    frame_bytes: int = 0  # With 0, frames have the layout's least size.


class Links(msgspec.Struct, frozen=True, array_like=True):
    """What a worker offers to its peers."""

    main: Link = Link()
    # A peer with all of its ranks on the same host is reached by this one instead.
    local: Link | None = None
    host: str = ""

    @classmethod
    def of(cls, settings: WorkerSettings) -> "Links":
        main, *local = (Link(name, s.frame_bytes) for name, s in slot_shapes(settings).items())
        return cls(main, local[0], rank_hosts(settings)[0]) if local else cls(main)

    @property
    def frame_bytes(self) -> dict[str, int]:
        """Returns the largest frame of each transport."""
        return {link.transport: link.frame_bytes for link in (self.main, self.local) if link}

    def to(self, peer: "Links") -> Link:
        ours, theirs = self.main, peer.main
        if self.local and peer.local and self.host == peer.host:
            ours, theirs = self.local, peer.local
        return Link(ours.transport, min(ours.frame_bytes, theirs.frame_bytes))


class SlotShape(NamedTuple):
    planned: int  # A rank starts with so many slots.
    frame_bytes: int


def rank_hosts(settings: WorkerSettings) -> list[str]:
    return [settings.rank_address(rank).host for rank in range(settings.engine.shard.ranks)]


def forwards(settings: WorkerSettings) -> bool:
    """Returns whether a decode rank passes frames on to the others of its host that need them."""
    return (
        settings.role == "decode"
        and not transport_info(settings.transfer.transport.name).is_read_in_place
        and not WITHIN_HOST.missing_reason()
        and any(lane.copies > 1 for lane in Layout.of(settings).lanes)
    )


def slot_shapes(settings: WorkerSettings) -> dict[str, SlotShape]:
    """Returns the staging slots of a prefill rank, or the landing slots of a decode rank.

    The keys are its transports, and the main one comes first.
    """
    transfer, layout = settings.transfer, Layout.of(settings)
    transports = [transfer.transport.name]
    if transfer.within_host and len(set(rank_hosts(settings))) == 1:
        transports.append(transfer.within_host)
    return {name: _slot_shape(settings, layout, name) for name in transports}


def _slot_shape(settings: WorkerSettings, layout: Layout, transport: str) -> SlotShape:
    info = transport_info(transport)
    planned, size_bytes = CREDITS_PER_PEER * settings.transfer.peers, 0
    is_forwarded = not info.is_read_in_place and forwards(settings)
    has_slots = settings.role == "prefill" or info.needs_landing_slots
    if backend_info(settings.engine.backend).is_async:
        size_bytes = min(
            _DEVICE_TO_DEVICE_BYTES if _is_on_device(settings, transport) else _THROUGH_HOST_BYTES,
            layout.largest_lane_bytes(settings.engine.max_model_len),
            settings.transfer.slots_bytes // (planned if has_slots or is_forwarded else 1),
        )
    size_bytes = -(-max(size_bytes, layout.least_frame_bytes) // _ALIGNMENT) * _ALIGNMENT
    return SlotShape(planned if has_slots else 0, size_bytes)


def forwarding_shape(settings: WorkerSettings) -> SlotShape:
    """Returns the slots from which a decode rank's neighbours read the frames that it fetched."""
    planned = CREDITS_PER_PEER * settings.transfer.peers if forwards(settings) else 0
    return SlotShape(planned, slot_shapes(settings)[settings.transfer.transport.name].frame_bytes)


class FrameMemory(NamedTuple):
    host_bytes: int
    device_bytes: int  # This applies only to a GPU.


def frame_memory(settings: WorkerSettings) -> FrameMemory:
    """Slots count for the host in any case: only a rank finds out whether its GPU can share."""
    shapes = slot_shapes(settings)
    sizes = {name: shape.planned * shape.frame_bytes for name, shape in shapes.items()}
    forwarding = forwarding_shape(settings)
    forwarding_bytes = forwarding.planned * forwarding.frame_bytes
    on_device = sum(size for name, size in sizes.items() if _is_on_device(settings, name))
    own_frame_bytes = max(shape.frame_bytes for shape in shapes.values())
    return FrameMemory(
        sum(sizes.values()) + forwarding_bytes, on_device + forwarding_bytes + own_frame_bytes
    )


def _is_on_device(settings: WorkerSettings, transport: str) -> bool:
    return transport_info(transport).is_read_in_place or settings.transfer.uses_rdma
