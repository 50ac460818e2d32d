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
from engine.models.spec.cache import CacheSizes, group_of, window_start
from kvtransfer.transports.registry import transport_info

CREDITS_PER_PEER = 4  # Each pair of ranks that can work at the same time has this many.
_FRAME_BYTES = 4 << 20
_SMALL_FRAME_BYTES = 1 << 20  # Its messages cost both workers more than its bytes do.
_LAYER_GROUPS = 8


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """The part of a sequence's cache that one frame holds. Ends are exclusive."""

    first_layer: int
    end_layer: int
    start: int
    end: int
    first_head: int  # For a state, these count groups. A latent is one head.
    end_head: int
    kind: str = "kv"  # The frame holds only the layers of this group: "kv", "window" or "state".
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
        self._window = CacheSizes.of(specs).window
        self.credits = CREDITS_PER_PEER * min(ranks)
        size = -(-len(specs) // _LAYER_GROUPS)
        self.groups = [range(i, min(i + size, len(specs))) for i in range(0, len(specs), size)]
        # Each lane maps to the index of the layer group that it waits for.
        self.lanes = {lane: i for i, group in enumerate(self.groups) for lane in self._lanes(group)}
        self._unit_bytes = {lane: self._bytes_of_unit(lane) for lane in self.lanes}
        self.frame_bytes = max(_FRAME_BYTES, *self._unit_bytes.values())

    @classmethod
    def of(cls, settings: WorkerSettings) -> "Layout":
        return cls(settings.engine.model.cache_specs, settings.tp_sizes)

    def layers(self, extent: Extent) -> list[int]:
        return [n for n in extent.layers if group_of(self._specs[n]) == extent.kind]

    def first_token(self, lane: Extent, start: int, end: int) -> int:
        """Returns where a lane begins, if decode has `start` of a prompt's `end` tokens."""
        return max(start, window_start(end, self._window)) if lane.kind == "window" else start

    def next_extent(self, lane: Extent, start: int, end: int) -> Extent:
        """Returns as much of [start, end) as fits in a frame. A state covers all its tokens."""
        if lane.kind != "state":
            end = min(end, start + self.frame_bytes // self._unit_bytes[lane])
        return replace(lane, start=start, end=end)

    def is_small(self, lane: Extent, tokens: int) -> bool:
        """Returns whether so many tokens had better wait for the prompt's next chunk."""
        return self._unit_bytes[lane] * tokens < _SMALL_FRAME_BYTES

    def size_bytes(self, extent: Extent) -> int:
        return self._unit_bytes[extent.lane] * (1 if extent.kind == "state" else len(extent.tokens))

    def _lanes(self, group: range) -> Iterator[Extent]:
        specs = self._specs
        for kind in ("kv", "window"):
            paged = [layer for layer in group if group_of(specs[layer]) == kind]
            # Caches share frames only if ranks divide them alike.
            for total, alike in itertools.groupby(paged, lambda layer: divisions(specs[layer])):
                layers = list(alike)
                yield from self._divide(Extent(layers[0], layers[-1] + 1, 0, 0, 0, 0, kind), total)
        # A state can take megabytes, so each has frames of its own.
        for layer in group:
            if isinstance(specs[layer], StateSpec):
                state = Extent(layer, layer + 1, 0, 0, 0, 0, "state")
                yield from self._divide(state, divisions(specs[layer]))

    def _divide(self, whole: Extent, total: int) -> Iterator[Extent]:
        senders, receivers = self._ranks
        holders: dict[range, list[int]] = {}
        for rank in range(senders):
            holders.setdefault(part_of(total, rank, senders), []).append(rank)
        for receiver in range(receivers):
            wanted = part_of(total, receiver, receivers)
            for held, ranks in holders.items():
                first, end = max(held.start, wanted.start), min(held.stop, wanted.stop)
                if first < end:
                    sender = ranks[receiver % len(ranks)]
                    yield replace(
                        whole, first_head=first, end_head=end, sender=sender, receiver=receiver
                    )

    def _bytes_of_unit(self, lane: Extent) -> int:
        """Returns what a lane takes for one token, or for one state."""
        specs = [self._specs[layer] for layer in self.layers(lane)]
        whole = sum(s.size_bytes if isinstance(s, StateSpec) else s.token_bytes for s in specs)
        return whole // divisions(specs[0]) * len(lane.heads)


def slot_shape(settings: WorkerSettings) -> tuple[int, int]:
    """Returns the count of frame slots that a rank starts with, and the bytes in each."""
    layout = Layout.of(settings)
    transport = transport_info(settings.transfer.transport.name)
    if settings.role == "decode" and not transport.needs_landing_slots:
        return 0, layout.frame_bytes
    return layout.credits * settings.transfer.peers, layout.frame_bytes
