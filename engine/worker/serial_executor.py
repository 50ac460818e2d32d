"""Runs work that may block off a worker's loop, one piece at a time."""

import functools
import queue
from collections.abc import Callable
from typing import TypeVar

from engine.worker.loop_queue import LoopQueue

T = TypeVar("T")


class SerialExecutor:
    """Does each piece of work in turn, and has the loop take the results in the same order."""

    def __init__(self, name: str, loop_queue: LoopQueue, may_wait: bool) -> None:
        """Work that never waits needs no thread: whoever submits it does it."""
        self._loop_queue = loop_queue
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = loop_queue.start_thread(name, self._run) if may_wait else None

    def submit(self, work: Callable[[], T], then: Callable[[T], None] | None = None) -> None:
        def task() -> None:
            result = work()
            if then:
                self._loop_queue.post(functools.partial(then, result))

        if self._thread:
            self._queue.put(task)
        else:
            task()

    def close(self) -> None:
        if self._thread:
            self._queue.put(None)
            self._thread.join()

    def _run(self) -> None:
        while task := self._queue.get():
            task()
