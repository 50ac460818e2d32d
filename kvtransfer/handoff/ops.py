"""What the handoff's connectors have each rank's endpoint do with a frame.

A frame lands in two operations, a fetch and an unpack, because its transfer may end while the
bytes are on their way. Only the connector knows whether they may still be written to the cache.
"""

import msgspec

from engine.protocol.address import Address
from engine.scheduling.events import Op
from engine.scheduling.output import KVLocation
from kvtransfer.handoff.layout import Extent
from kvtransfer.handoff.protocol import Frame, Remote


class Packed(msgspec.Struct, frozen=True):
    checksum: int
    remote: Remote | None
    inline: memoryview | None = None  # The bytes, if they are to follow the frame's header.


class PackFrame(Op, frozen=True):
    """Copies a part of a sequence's cache into a staging slot."""

    result_type = Packed

    slot: int
    location: KVLocation
    extent: Extent
    transport: str


class FetchFrame(Op, frozen=True):
    """Gets a frame's bytes, and says whether they came. A ReleaseFrame must follow."""

    result_type = bool

    fetch_id: int
    source: Address  # The first rank of the frame's worker.
    frame: Frame
    inline: memoryview | None


class ForwardFrame(Op, frozen=True):
    """Puts fetched bytes where the host's other ranks can read them, until their release."""

    result_type = Remote

    fetch_id: int


class UnpackFrame(Op, frozen=True):
    """Copies fetched bytes into the cache, and says whether their checksum held."""

    result_type = bool

    fetch_id: int
    location: KVLocation


class ReleaseFrame(Op, frozen=True):
    fetch_id: int
