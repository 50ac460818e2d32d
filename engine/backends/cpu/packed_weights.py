"""Where packed weights lie: in a worker's own memory, or in a file that a host's workers share."""

import logging
import math
import os
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from engine.backends.cpu.memory import HugePageArena
from engine.backends.cpu.shared_memory import HUGE_PAGE_BYTES, SharedMapping

log = logging.getLogger(__name__)

_CHUNK_BYTES = 256 << 20  # Only the pages that are touched take memory.
_HEADER_BYTES = 64

# It writes a packed weight into a tensor.
Pack = Callable[[Tensor], object]


class PrivateWeights:
    def __init__(self) -> None:
        self._arena = HugePageArena()

    def store(self, shape: tuple[int, ...], dtype: torch.dtype, pack: Pack) -> Tensor:
        pack(tensor := self._arena.zeros(shape, dtype))
        return tensor


class SharedWeights:
    """Every process that opens the file must store the same weights, in the same order.

    A weight's header holds its size once it is complete, and then nobody packs it again. Until
    then, anyone who needs it writes it, and all write the same bytes. So there is no lock that a
    frozen worker could hold, and a worker that dies while it loads leaves nothing to clean up.
    Steps read through a mapping that cannot be written, so no worker can damage another's weights.
    """

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self._file_bytes = self._chunk_bytes = self._used_bytes = 0

    def store(self, shape: tuple[int, ...], dtype: torch.dtype, pack: Pack) -> Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        header = self._reserve(_HEADER_BYTES + _round_up(size_bytes, _HEADER_BYTES))
        start = header + _HEADER_BYTES

        def view(mapping: SharedMapping) -> Tensor:
            return torch.frombuffer(mapping.memory[start:][:size_bytes], dtype=dtype).view(shape)

        self._writable.request_huge_pages(header, start + size_bytes)
        stored_bytes = self._writable.memory[header:start].cast("q")
        if not stored_bytes[0]:
            pack(view(self._writable))
            stored_bytes[0] = size_bytes
        elif stored_bytes[0] != size_bytes:
            raise RuntimeError("another worker has packed different weights into the shared file")
        return view(self._readable)

    def _reserve(self, size_bytes: int) -> int:
        """Returns where so many bytes begin in the current chunk, which may be a new one."""
        if self._used_bytes + size_bytes > self._chunk_bytes:
            self._chunk_bytes = max(_CHUNK_BYTES, _round_up(size_bytes, HUGE_PAGE_BYTES))
            place = self._file, self._file_bytes, self._chunk_bytes
            self._writable = SharedMapping(*place)
            self._readable = SharedMapping(*place, is_writable=False)
            self._file_bytes += self._chunk_bytes
            self._used_bytes = 0
        self._used_bytes += size_bytes
        return self._used_bytes - size_bytes


WeightStore = PrivateWeights | SharedWeights


def open_weights(path: str | None) -> WeightStore:
    try:
        return SharedWeights(path) if path else PrivateWeights()
    except OSError as error:  # Somebody else's Ray may run the workers as another user.
        log.warning("this worker packs its own copy of the weights: %s", error)
        return PrivateWeights()


def _round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
