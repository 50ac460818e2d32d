"""Long-lived tensors on huge pages. A decode step reads every weight, so TLB misses add up."""

import contextlib
import math
import mmap

import torch

_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 4096


class HugePageArena:
    """Hands out zeroed tensors. Pages count as resident only once they are touched."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self._rest):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            chunk = mmap.mmap(-1, max(size_bytes, _CHUNK_BYTES), flags)
            with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(chunk, dtype=torch.uint8)
        tensor = self._rest[:size_bytes].view(dtype).view(shape)
        self._rest = self._rest[-(-size_bytes // _ALIGNMENT) * _ALIGNMENT :]
        return tensor
