"""A rank's frame slots: a prefill rank stages frames in them, and a decode rank lands them."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from engine.backends.runtime import Runtime
from kvtransfer.handoff.links import CREDITS_PER_PEER, SlotShape

# An asynchronous runtime's kernels reach only "device" memory, and its copies "pinned" memory too.
Place = Literal["device", "pinned", "host"]


class FrameBytes(NamedTuple):
    data: Tensor
    place: Place


class FrameSlots:
    """Grows by one peer's slots at a time, so that a stalled peer never holds those of another.

    It starts with enough for the peers that the worker was planned with. Only the loop's thread
    may take a slot, but any may read `regions`.
    """

    def __init__(self, shape: SlotShape, place: Place, allocate: Callable[[int], Tensor]) -> None:
        self.frame_bytes, self.place, self._allocate = shape.frame_bytes, place, allocate
        self.regions: list[Tensor] = []  # Each is one allocation, of several slots.
        self._slots: list[Tensor] = []
        if shape.planned:
            self._grow(shape.planned)

    @classmethod
    def private(cls, shape: SlotShape, runtime: Runtime, on_device: bool = False) -> "FrameSlots":
        """Returns slots that no other process maps."""
        if on_device and runtime.is_async:
            return cls(shape, "device", functools.partial(device_bytes, runtime))
        return cls(shape, "pinned", lambda size: runtime.host_tensor((size,), torch.uint8))

    def __len__(self) -> int:
        return len(self._slots)

    def take(self, slot: int, size_bytes: int) -> FrameBytes:
        """Returns the first bytes of a slot, which it allocates if need be."""
        while slot >= len(self._slots):
            self._grow(CREDITS_PER_PEER)
        return FrameBytes(self._slots[slot][:size_bytes], self.place)

    def _grow(self, count: int) -> None:
        self.regions.append(region := self._allocate(count * self.frame_bytes))
        self._slots += region.split(self.frame_bytes)


def device_bytes(runtime: Runtime, size_bytes: int) -> Tensor:
    """The allocator reuses a stream's memory while queued kernels may still write to it."""
    with runtime.side_stream():
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=runtime.device)
        runtime.record_event()()
        return memory
