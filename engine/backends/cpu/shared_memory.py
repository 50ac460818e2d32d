"""Files in memory that a host's workers map together, on huge pages. It imports no torch."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

HUGE_PAGE_BYTES = 2 << 20
_HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MAP_FIXED, _MADV_COLLAPSE, _MFD_CLOEXEC = 0x10, 25, 1  # These are Linux's numbers.


def can_share() -> bool:
    """Returns whether shared weights would be read as fast as private ones.

    On small pages, a decode step takes up to a third longer. Linux gives a shared file huge pages
    if it is set up to, or from version 6.1 on request.
    """
    if sys.platform != "linux":
        return False
    if _huge_page_setting("enabled") == "never":
        return True
    if _huge_page_setting("shmem_enabled") not in ("never", "deny"):
        return True
    with contextlib.suppress(OSError), open(create_memory_file("probe"), "wb") as probe:
        return SharedMapping(probe.fileno(), 0, HUGE_PAGE_BYTES).request_huge_pages(0, 1)
    return False


def create_memory_file(name: str) -> int:
    """Returns its descriptor. Some builds of Python, such as uv's, lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedMapping:
    """A part of a file, mapped at the start of a huge page. The file grows to hold it."""

    def __init__(self, file: int, offset: int, size_bytes: int, is_writable: bool = True) -> None:
        # Unlike `truncate`, this never shortens a file that another process has just extended.
        os.posix_fallocate(file, offset + size_bytes - 1, 1)
        # Python cannot choose an address, so the file takes the place of a larger private mapping.
        self._whole = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._whole))
        self._start = -address % HUGE_PAGE_BYTES
        map_file = ctypes.CDLL(None, use_errno=True).mmap
        map_file.restype = ctypes.c_ssize_t
        map_file.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
        access = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if map_file(address + self._start, size_bytes, access, flags, file, offset) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with contextlib.suppress(OSError):  # Not every system has them.
            self._whole.madvise(mmap.MADV_HUGEPAGE, self._start, size_bytes)
        self.memory = memoryview(self._whole)[self._start :][:size_bytes]

    def request_huge_pages(self, start: int, end: int) -> bool:
        """Puts these bytes on huge pages, whatever they hold, and returns whether that worked."""
        has_worked = True
        for page in range(start - start % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            _ = self.memory[page]  # Linux skips a range in which the file has no page yet.
            try:
                self._whole.madvise(_MADV_COLLAPSE, self._start + page, HUGE_PAGE_BYTES)
            except OSError:  # Another worker may be busy with this very page.
                has_worked = False
        return has_worked


def _huge_page_setting(name: str) -> str:
    with contextlib.suppress(OSError):
        return (_HUGE_PAGE_SETTINGS / name).read_text().partition("[")[2].partition("]")[0]
    return "never"
