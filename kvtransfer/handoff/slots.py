"""A rank's frame slots: a prefill rank stages frames in them, and a decode rank lands them."""

from collections.abc import Callable

from torch import Tensor

from engine.config import WorkerSettings
from kvtransfer.handoff.layout import Layout, slot_shape


class FrameSlots:
    """Grows by one peer's slots at a time, so that a stalled peer never holds those of another.

    It starts with enough for the peers that the worker was planned with. Only the loop's thread
    may take a slot, but any may read `regions`.
    """

    def __init__(
        self, planned: int, per_peer: int, frame_bytes: int, allocate: Callable[[int, int], Tensor]
    ) -> None:
        self.per_peer, self.frame_bytes, self._allocate = per_peer, frame_bytes, allocate
        self.regions: list[Tensor] = []  # Each is one allocation, of shape [slots, frame_bytes].
        self._slots: list[Tensor] = []
        if planned:
            self._grow(planned)

    @classmethod
    def of(cls, settings: WorkerSettings, allocate: Callable[[int, int], Tensor]) -> "FrameSlots":
        planned, frame_bytes = slot_shape(settings)
        return cls(planned, Layout.of(settings).credits, frame_bytes, allocate)

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: tuple[int, slice]) -> Tensor:
        """Returns some bytes of a slot, which it allocates if need be."""
        slot, span = index
        while slot >= len(self._slots):
            self._grow(self.per_peer)
        return self._slots[slot][span]

    def holds(self, data: Tensor) -> bool:
        return any(0 <= data.data_ptr() - each.data_ptr() < each.nbytes for each in self.regions)

    def _grow(self, count: int) -> None:
        self.regions.append(region := self._allocate(count, self.frame_bytes))
        self._slots += region.unbind()
