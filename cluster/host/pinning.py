"""Pinning a process's threads to CPUs."""

import contextlib
import os
from collections.abc import Sequence

import psutil

CAN_PIN = hasattr(os, "sched_setaffinity")


def pin(pid: int, cpus: Sequence[int]) -> None:
    """Pins every thread of a process, on systems that can. Later threads inherit the CPUs."""
    if not CAN_PIN:
        return
    with contextlib.suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(OSError):  # The thread has ended meanwhile.
                os.sched_setaffinity(thread.id, cpus)
