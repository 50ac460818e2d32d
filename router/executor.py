"""Runs a request's slow work off the event loop, so that a small job never waits for a large one.

Jobs are sorted by size into queues, each with one thread. A queue keeps the order of arrival, so no
job starves, and only one job of each size takes memory at a time. A job that turns out slower than
its size suggested starts again in the next queue, so it must be safe to run twice.
"""

import asyncio
import ctypes
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from router.errors import ApiError, over_limit

T = TypeVar("T")
# A job calls this between its steps. It raises if the job is cancelled or has used up its time.
Checkpoint = Callable[[], None]


class SizeClass(NamedTuple):
    max_size_bytes: float
    max_cpu_s: float


SIZE_CLASSES = (
    SizeClass(16 << 10, 0.05),
    SizeClass(128 << 10, 0.5),
    SizeClass(1 << 20, 5),
    SizeClass(float("inf"), 60),
)
_HEAVY_JOB_S = 0.05


class _OutOfTime(BaseException):
    """Like a cancellation, it must pass through the handlers of a job's own errors."""


class SizedExecutor:
    def __init__(self, size_classes: tuple[SizeClass, ...] = SIZE_CLASSES) -> None:
        self._queues = [(each, ThreadPoolExecutor(1, "requests")) for each in size_classes]

    async def run(self, size_bytes: int, job: Callable[[Checkpoint], T]) -> T:
        """Cancelling this drops a job that waits, and ends a running one at its next checkpoint."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        for (max_size_bytes, max_cpu_s), thread in self._queues:
            if size_bytes > max_size_bytes:
                continue
            try:
                return await loop.run_in_executor(thread, _run, job, max_cpu_s, cancelled)
            except _OutOfTime:
                continue
            except asyncio.CancelledError:
                cancelled.set()
                raise
        message = f"Reading this request took more than {max_cpu_s:g} s of CPU time."
        raise over_limit(400, message, "cpu_time")


def _run(job: Callable[[Checkpoint], T], max_cpu_s: float, cancelled: threading.Event) -> T:
    started = time.thread_time()

    def checkpoint() -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError
        if time.thread_time() - started > max_cpu_s:
            raise _OutOfTime

    try:
        return job(checkpoint)
    except (ApiError, _OutOfTime, asyncio.CancelledError) as error:
        # An error is freed only by the garbage collector, so its frames must not keep the request.
        error.__context__ = error.__cause__ = None
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        if time.thread_time() - started > _HEAVY_JOB_S:
            _return_free_memory()


def _return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each queue's peak would add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
