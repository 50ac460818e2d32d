"""How background threads reach a worker's loop, and how their failures end it."""

import contextlib
import functools
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator


class LoopQueue:
    """Holds calls for the loop's thread. Its file descriptor is readable while one waits."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._deferred: deque[Callable[[], None]] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        self._wake()

    def defer(self, call: Callable[[], None]) -> None:
        """Takes long work from the loop's own thread. Each pass of the loop does only one piece."""
        self._deferred.append(call)
        if len(self._deferred) == 1:
            self._wake()

    def take(self) -> Iterator[Callable[[], None]]:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)
        if self._deferred:
            call = self._deferred.popleft()
            if self._deferred:
                self._wake()
            yield call
        while not self._calls.empty():
            yield self._calls.get()

    def start_thread(self, name: str, body: Callable[[], None]) -> threading.Thread:
        """A worker that has lost a thread would hang, so its loop raises that thread's error."""

        def fail(error: BaseException) -> None:
            raise RuntimeError(f"the {name} thread failed: {error!r}") from error

        def guarded() -> None:
            try:
                body()
            except BaseException as error:
                self.post(functools.partial(fail, error))

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # It is closed, or full and so readable already.
            self._writer.send(b"!")
