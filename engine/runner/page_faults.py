"""Gives a KV cache in the host's memory its pages ahead of their use, without delaying a start."""

import ctypes
import mmap
import sys
import threading
from collections.abc import Sequence

from torch import Tensor

_MADV_POPULATE_WRITE = 23  # Linux has it from version 5.14. It changes no contents.
_PIECE_BYTES = 2 << 20  # The process can map no other memory while it populates a piece.


def populate_in_background(tensors: Sequence[Tensor]) -> bool:
    """Returns False, and does nothing, if this system or these tensors do not allow it."""
    if sys.platform != "linux" or not all(each.is_cpu and each.is_contiguous() for each in tensors):
        return False
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    if advise(0, 0, _MADV_POPULATE_WRITE):
        return False

    def populate() -> None:
        for tensor in tensors:
            start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            for piece in range(start - start % mmap.PAGESIZE, end, _PIECE_BYTES):
                advise(piece, min(_PIECE_BYTES, end - piece), _MADV_POPULATE_WRITE)

    threading.Thread(target=populate, name="page faults", daemon=True).start()
    return True
