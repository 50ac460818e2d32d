"""How a sequence's cache is cut into frames. Both sides derive it from the fingerprint.

A lane is the part of some layers that one prefill rank sends to the decode ranks that hold it. Its
frames cover a prompt's tokens in order. What several ranks hold, as all do a latent, is sent once.
"""

import itertools
from collections.abc import Iterator
from typing import get_args

import msgspec
from msgspec.structs import replace

from engine.config import WorkerSettings
from engine.models.spec import CacheSpec, StateSpec, divisions, part_of
from engine.models.spec.cache import CacheSizes, Group, group_of, window_start

_FRAME_BYTES = 4 << 20
_STATE_LANE_BYTES = 16 << 20  # Layers' states share a frame up to this size.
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
    copies: int = 1  # So many decode ranks, from `receiver` on, hold these heads.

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
    def receivers(self) -> range:
        return range(self.receiver, self.receiver + self.copies)

    @property
    def lane(self) -> "Extent":
        return replace(self, start=0, end=0)


class Layout:
    def __init__(self, specs: tuple[CacheSpec, ...], ranks: tuple[int, int] = (1, 1)) -> None:
        """`ranks` are prefill's and decode's."""
        self._specs, self._ranks = specs, ranks
        self._window = CacheSizes.of(specs).window
        size = -(-len(specs) // _LAYER_GROUPS)
        self.groups = [range(i, min(i + size, len(specs))) for i in range(0, len(specs), size)]
        # Each lane maps to the index of the layer group that it waits for.
        self.lanes = {
            lane: index
            for index, group in enumerate(self.groups)
            for whole in self._undivided_lanes(group)
            for lane in self._divide(whole, index)
        }
        self._unit_bytes = {lane: self._bytes_of_unit(lane) for lane in self.lanes}
        # Every link takes frames of this size, so that any token or state fits in one.
        self.least_frame_bytes = max(_FRAME_BYTES, *self._unit_bytes.values())

    @classmethod
    def of(cls, settings: WorkerSettings) -> "Layout":
        return cls(settings.engine.model.cache_specs, settings.tp_sizes)

    def layers(self, extent: Extent) -> list[int]:
        return [n for n in extent.layers if group_of(self._specs[n]) == extent.kind]

    def first_token(self, lane: Extent, start: int, end: int) -> int:
        """Returns where a lane begins, if decode has `start` of a prompt's `end` tokens."""
        return max(start, window_start(end, self._window)) if lane.kind == "window" else start

    def next_extent(self, lane: Extent, start: int, end: int, frame_bytes: int = 0) -> Extent:
        """Returns as much of [start, end) as fits in a frame. A state covers all its tokens."""
        if lane.kind != "state":
            most_bytes = max(frame_bytes, self.least_frame_bytes)
            end = min(end, start + most_bytes // self._unit_bytes[lane])
        return replace(lane, start=start, end=end)

    def is_small(self, lane: Extent, tokens: int) -> bool:
        """Returns whether so many tokens had better wait for the prompt's next chunk."""
        return self._unit_bytes[lane] * tokens < _SMALL_FRAME_BYTES

    def size_bytes(self, extent: Extent) -> int:
        return self._unit_bytes[extent.lane] * (1 if extent.kind == "state" else len(extent.tokens))

    def largest_lane_bytes(self, tokens: int) -> int:
        return max(self.size_bytes(replace(lane, end=tokens)) for lane in self.lanes)

    def _undivided_lanes(self, group: range) -> Iterator[Extent]:
        specs = self._specs
        for kind in get_args(Group):
            own = [layer for layer in group if group_of(specs[layer]) == kind]
            # Caches share frames only if ranks divide them alike.
            for total, alike in itertools.groupby(own, lambda layer: divisions(specs[layer])):
                layers = list(alike)
                most = len(layers)
                if isinstance(first := specs[layers[0]], StateSpec):  # A state is never cut up.
                    most = max(1, _STATE_LANE_BYTES // first.size_bytes)
                for some in (layers[i : i + most] for i in range(0, len(layers), most)):
                    yield Extent(some[0], some[-1] + 1, 0, 0, 0, total, kind)

    def _divide(self, whole: Extent, turn: int) -> Iterator[Extent]:
        """Prefill ranks that hold the same heads take turns by layer group, to use every link."""
        senders, receivers = (_holders(len(whole.heads), ranks) for ranks in self._ranks)
        for (wanted, takers), (held, ranks) in itertools.product(receivers, senders):
            first, end = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if first < end:
                yield replace(
                    whole,
                    first_head=first,
                    end_head=end,
                    sender=ranks[turn % len(ranks)],
                    receiver=takers[0],
                    copies=len(takers),
                )

    def _bytes_of_unit(self, lane: Extent) -> int:
        """Returns what a lane takes for one token, or for one state."""
        specs = [self._specs[layer] for layer in self.layers(lane)]
        whole = sum(s.size_bytes if isinstance(s, StateSpec) else s.token_bytes for s in specs)
        return whole // divisions(specs[0]) * len(lane.heads)


def _holders(heads: int, ranks: int) -> list[tuple[range, list[int]]]:
    """Returns each part of the heads, with the ranks that hold it."""
    parts = itertools.groupby(range(ranks), lambda rank: part_of(heads, rank, ranks))
    return [(part, list(holders)) for part, holders in parts]
