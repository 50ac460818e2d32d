"""How a decode worker's first rank has another take a frame.

It takes two steps, because a transfer may end while its bytes are on the way. Only the first rank
knows whether they may still be written.
"""

from engine.protocol.address import Address
from engine.protocol.messages import Message
from engine.scheduling.output import KVLocation
from engine.worker.followers import Ticketed
from kvtransfer.handoff.protocol import Frame


class FetchOrder(Ticketed, frozen=True):
    source: Address
    frame: Frame
    size_bytes: int


class UnpackOrder(Ticketed, frozen=True):
    fetched: int  # That order's ticket.
    room: KVLocation


class ReleaseOrder(Message, frozen=True):
    """Follows every FetchOrder."""

    fetched: int


class Outcome(Ticketed, frozen=True):
    succeeded: bool
