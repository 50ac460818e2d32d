"""Pinning a process's threads to CPUs, and lowering the priority of some."""

import contextlib
import os
from collections.abc import Sequence

import psutil

# Against a thread of normal priority, a thread of this niceness gets about 3% of a core.
_PREFILL_NICENESS = 15


def pin(pid: int, cpus: Sequence[int]) -> None:
    """Pins every thread of a process, on systems that can. Later threads inherit the CPUs."""
    if not hasattr(os, "sched_setaffinity"):
        return
    with contextlib.suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(OSError):  # The thread has ended meanwhile.
                os.sched_setaffinity(thread.id, cpus)


def deprioritize(pid: int, compute_threads: Sequence[int], cpus: Sequence[int]) -> None:
    """Has a pinned prefill worker's steps yield to the router, to decode and to every handoff.

    Its other threads keep their priority and their CPUs, so that frames do not wait for a step.
    """
    if not hasattr(os, "sched_setaffinity"):
        return
    for thread_id in compute_threads:
        with contextlib.suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, pid)
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness + _PREFILL_NICENESS)
            os.sched_setaffinity(thread_id, cpus)
