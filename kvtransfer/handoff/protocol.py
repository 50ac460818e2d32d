"""The handoff's messages. They pass between the first ranks of two workers.

    decode                      prefill
    Ask        ------------>
               <------------    Frame ...  (KeepAlive while it has nothing to send)
    Credit ... ------------>
               <------------    Commit
    Ack        ------------>

Either side may send Abort at any time. Frames name absolute positions, never blocks.

Where decode reads a frame in its staging slot, Commit waits for every Credit. A slot is reused
without its Credit only after the transfer has failed, so Commit proves that none was during a read.

Over ZMQ, a frame's bytes follow it only if they go from one first rank to the other. Otherwise the
rank that needs them sends Read to the rank that has them, which answers with Bytes.
"""

import msgspec

from engine.config import WorkerSettings
from engine.models.spec import CacheSpec
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Message, Token
from engine.protocol.wire import PROTOCOL_VERSION
from kvtransfer.handoff.layout import Extent
from kvtransfer.handoff.links import Links


class Fingerprint(msgspec.Struct, frozen=True):
    protocol: int
    dtype: str
    cache: tuple[CacheSpec, ...]
    transport: str
    model: str
    checksum: str = "xxh3"
    ranks: tuple[int, int] = (1, 1)  # These are prefill's TP size and decode's.
    generation: int = 0

    @classmethod
    def of(cls, settings: WorkerSettings, transport: str, checksum: str) -> "Fingerprint":
        model = settings.engine.model
        return cls(
            protocol=PROTOCOL_VERSION,
            dtype=model.dtype,
            cache=model.cache_specs,
            transport=transport,
            model=model.identity,
            checksum=checksum,
            ranks=settings.tp_sizes,
            generation=settings.generation,
        )

    def difference(self, decode: "Fingerprint") -> str | None:
        for field in self.__struct_fields__:
            if (ours := getattr(self, field)) != (theirs := getattr(decode, field)):
                return f"the workers differ in {field}: prefill has {ours}, decode has {theirs}"
        return None


class Remote(msgspec.Struct, frozen=True, array_like=True):
    """Where a frame's bytes can be read, when they do not follow its header."""

    segment: str
    address: int


def is_inline(extent: Extent, remote: Remote | None) -> bool:
    """Returns whether a frame's bytes follow its header, which saves them a round trip.

    Headers pass between the first ranks, so only those ranks' bytes can.
    """
    return not (remote or extent.sender or extent.receiver)


class Ask(Message, frozen=True):
    key: AttemptId
    fingerprint: Fingerprint
    start: int  # The decode worker's own prefix cache holds the tokens before.
    end: int
    links: Links = Links()


class Frame(Message, frozen=True):
    key: AttemptId
    epoch: str
    serial: int  # Names the frame's credit.
    extent: Extent
    checksum: int
    remote: Remote | None = None
    slot: int = 0  # A Read names this staging slot of the sending rank.
    holder: Address | None = None  # That rank listens here, unless its port follows the first's.
    transport: str = "zmq"

    @property
    def is_inline(self) -> bool:
        return is_inline(self.extent, self.remote)


class Read(Message, frozen=True):
    """Asks a prefill rank for the bytes of a frame that came over ZMQ without them."""

    serial: int
    slot: int
    size_bytes: int


class Bytes(Message, frozen=True):
    """Answers a Read. The frame's bytes follow this message."""

    serial: int


class Credit(Message, frozen=True):
    serial: int


class KeepAlive(Message, frozen=True):
    key: AttemptId


class Commit(Message, frozen=True):
    key: AttemptId
    epoch: str
    first: Token


class Ack(Message, frozen=True):
    key: AttemptId


class Abort(Message, frozen=True):
    key: AttemptId
    reason: str


ToSender = Ask | Credit | Ack | Abort
ToReceiver = Frame | KeepAlive | Commit | Abort


class Ended(msgspec.Struct, frozen=True):
    """A transfer's one terminal state, unless its own worker cancelled it."""

    key: AttemptId
    failure: str | None = None
    first: Token | None = None  # The decode side has this after a success.
