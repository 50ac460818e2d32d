"""How a sequence's cache is cut into frames. Both sides derive it from the fingerprint.

A lane is the part of some layers that one prefill rank sends to one decode rank. Its frames cover a
prompt's tokens in order. A head that several prefill ranks hold has one sender for each receiver.
"""

import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from engine.config import WorkerSettings
from engine.models.spec import CacheSpec, StateSpec, divisions, part_of

CREDITS_PER_PEER = 4  # For each pair of ranks that can work at the same time.
_FRAME_BYTES = 4 << 20
_LAYER_GROUPS = 8


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """The part of a sequence's cache that one frame holds. Ends are exclusive."""

    first_layer: int
    end_layer: int
    start: int
    end: int
    first_head: int  # For a state, these count groups. A latent is one head.
    end_head: int
    kind: str = "kv"  # Or "state". Only those of the layers that are of this kind.
    sender: int = 0
    receiver: int = 0

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def tokens(self) -> range:
        return range(self.start, self.end)

    @property
    def heads(self) -> range:
        return range(self.first_head, self.end_head)

    @property
    def lane(self) -> "Extent":
        return replace(self, start=0, end=0)


class Layout:
    def __init__(self, specs: tuple[CacheSpec, ...], ranks: tuple[int, int] = (1, 1)) -> None:
        """`ranks` are prefill's and decode's."""
        self._specs, self._ranks = specs, ranks
        self.credits = CREDITS_PER_PEER * min(ranks)
        size = -(-len(specs) // _LAYER_GROUPS)
        self.groups = [range(i, min(i + size, len(specs))) for i in range(0, len(specs), size)]
        # With the index of the layer group that each waits for.
        self.lanes = {lane: i for i, group in enumerate(self.groups) for lane in self._lanes(group)}
        self._unit_bytes = {lane: self._bytes_of_unit(lane) for lane in self.lanes}
        self.frame_bytes = max(_FRAME_BYTES, *self._unit_bytes.values())

    @classmethod
    def of(cls, settings: WorkerSettings) -> "Layout":
        return cls(settings.engine.model.cache_specs, settings.tp_sizes)

    def layers(self, extent: Extent) -> list[int]:
        is_state = extent.kind == "state"
        return [n for n in extent.layers if isinstance(self._specs[n], StateSpec) == is_state]

    def next_extent(self, lane: Extent, start: int, end: int) -> Extent:
        """As much of [start, end) as fits in a frame. A state stands for all of its tokens."""
        if lane.kind != "state":
            end = min(end, start + self.frame_bytes // self._unit_bytes[lane])
        return replace(lane, start=start, end=end)

    def size_bytes(self, extent: Extent) -> int:
        return self._unit_bytes[extent.lane] * (1 if extent.kind == "state" else len(extent.tokens))

    def _lanes(self, group: range) -> Iterator[Extent]:
        # A state can take megabytes, so each has frames of its own.
        wholes = [Extent(group.start, group.stop, 0, 0, 0, 0)]
        wholes += [Extent(layer, layer + 1, 0, 0, 0, 0, "state") for layer in group]
        for whole in wholes:
            if layers := self.layers(whole):
                yield from self._divide(whole, divisions(self._specs[layers[0]]))

    def _divide(self, whole: Extent, total: int) -> Iterator[Extent]:
        senders, receivers = self._ranks
        held = [part_of(total, rank, senders) for rank in range(senders)]
        holders = [[r for r, part in enumerate(held) if head in part] for head in range(total)]
        for receiver in range(receivers):
            chosen = {
                head: holders[head][receiver % len(holders[head])]
                for head in part_of(total, receiver, receivers)
            }
            for sender, heads in itertools.groupby(chosen, chosen.__getitem__):
                first = min(run := list(heads))
                yield replace(
                    whole,
                    first_head=first,
                    end_head=first + len(run),
                    sender=sender,
                    receiver=receiver,
                )

    def _bytes_of_unit(self, lane: Extent) -> int:
        """Of one token, or of a state."""
        specs = [self._specs[layer] for layer in self.layers(lane)]
        whole = sum(s.size_bytes if isinstance(s, StateSpec) else s.token_bytes for s in specs)
        return whole // divisions(specs[0]) * len(lane.heads)


def slot_shape(settings: WorkerSettings) -> tuple[int, int]:
    """A rank's frame slots, and the bytes in each. ZMQ lands frames in buffers of its own."""
    layout = Layout.of(settings)
    lands_inline = settings.role == "decode" and settings.transfer.mooncake is None
    return 0 if lands_inline else layout.credits * settings.transfer.peers, layout.frame_bytes
