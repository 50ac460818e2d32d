"""Pinning a process's threads to CPUs."""

import contextlib
import os
from collections.abc import Sequence

CAN_PIN = hasattr(os, "sched_setaffinity")


def pin(pid: int, cpus: Sequence[int]) -> None:
    """Pins every thread of a process, on systems that can. Later threads inherit the CPUs."""
    if not CAN_PIN:
        return
    with contextlib.suppress(OSError):
        for thread_id in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):  # The thread has ended meanwhile.
                os.sched_setaffinity(int(thread_id), cpus)
