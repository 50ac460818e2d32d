"""The shared memory in which a worker that a test has started stages its frames."""

import contextlib
import os
from pathlib import Path

_NAME, _FRAME_BYTES = "/memfd:kvbaton-frames", 4 << 20


def mapped_regions(pid):
    """Returns how many regions a process has mapped, its own included."""
    return len(region_inodes(pid))


def region_inodes(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if _NAME in line}


def flip_staged_bits(pid):
    """Flips a bit in each of a prefill worker's slots, and returns how many it has."""
    flipped = 0
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(_NAME):
                with open(link, "r+b", buffering=0) as file:
                    for offset in range(5, link.stat().st_size, _FRAME_BYTES):
                        [byte] = os.pread(file.fileno(), 1, offset)
                        flipped += os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    return flipped
