"""The handoff's messages, and how a KV cache is cut into frames.

    decode                      prefill
    Ask        ------------>
               <------------    Frame ...  (KeepAlive while it has nothing to send)
    Credit ... ------------>
               <------------    Commit
    Ack        ------------>

Either side may send Abort at any time. Frames name absolute positions, never blocks.
"""

import msgspec

from engine.messages import AttemptId, Message, Token
from engine.models.spec import KVSpec, ModelSpec
from engine.settings import WorkerSettings
from engine.wire import PROTOCOL_VERSION

CREDITS_PER_PEER = 4
_FRAME_BYTES = 4 << 20
_LAYER_GROUPS = 8


class Fingerprint(msgspec.Struct, frozen=True):
    protocol: int
    dtype: str
    cache: tuple[KVSpec, ...]
    transport: str
    model: str
    checksum: str = "xxh3"

    @classmethod
    def of(cls, model: ModelSpec, transport: str, checksum: str) -> "Fingerprint":
        specs = model.cache_specs
        return cls(PROTOCOL_VERSION, model.dtype, specs, transport, model.identity, checksum)

    def difference(self, decode: "Fingerprint") -> str | None:
        for field in self.__struct_fields__:
            if (ours := getattr(self, field)) != (theirs := getattr(decode, field)):
                return f"the workers differ in {field}: prefill has {ours}, decode has {theirs}"
        return None


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """The part of a sequence's KV cache that one frame holds. Ends are exclusive."""

    first_layer: int
    end_layer: int
    start: int
    end: int
    first_head: int
    end_head: int
    kind: str = "kv"

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def tokens(self) -> range:
        return range(self.start, self.end)


class Layout:
    """A model's layer groups and frame sizes. Both sides derive it from the fingerprint."""

    def __init__(self, specs: tuple[KVSpec, ...]) -> None:
        self._specs = specs
        size = -(-len(specs) // _LAYER_GROUPS)
        self.groups = [range(i, min(i + size, len(specs))) for i in range(0, len(specs), size)]
        self.frame_bytes = max(_FRAME_BYTES, *map(self._token_bytes, self.groups))

    def next_extent(self, group: range, start: int, end: int) -> Extent:
        """As much of [start, end) as fits in a frame."""
        end = min(end, start + self.frame_bytes // self._token_bytes(group))
        return Extent(group.start, group.stop, start, end, 0, self._specs[group.start].heads)

    def size_bytes(self, extent: Extent) -> int:
        return self._token_bytes(extent.layers) * len(extent.tokens)

    def _token_bytes(self, layers: range) -> int:
        return sum(self._specs[layer].token_bytes for layer in layers)


def slot_shape(settings: WorkerSettings) -> tuple[int, int]:
    """A worker's frame slots, and the bytes in each. ZMQ lands frames in buffers of its own."""
    lands_inline = settings.role == "decode" and settings.transfer.mooncake is None
    slots = 0 if lands_inline else CREDITS_PER_PEER * settings.transfer.peers
    return slots, Layout(settings.engine.model.cache_specs).frame_bytes


class Remote(msgspec.Struct, frozen=True, array_like=True):
    """Where a frame's bytes can be read, when they do not follow its header."""

    segment: str
    address: int


class Ask(Message, frozen=True):
    key: AttemptId
    fingerprint: Fingerprint
    start: int  # The decode worker's own prefix cache holds the tokens before.
    end: int


class Frame(Message, frozen=True):
    key: AttemptId
    epoch: str
    serial: int  # Names the frame's credit.
    extent: Extent
    checksum: int
    remote: Remote | None = None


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
    first: Token | None = None  # On the decode side, after a success.
