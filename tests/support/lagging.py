"""A device as late as a GPU may be: queued work runs only when somebody waits for it."""

import contextlib
import functools
import threading
import time
import zlib
from collections import deque

from engine.backends.interface import Backend
from engine.backends.reference import ReferenceBackend
from engine.backends.streams import StreamedBackend, Streams


class _Stream:
    def __init__(self):
        self.queued, self.total = deque(), 0
        self.running = threading.Event()  # A test clears it to hold the stream up.
        self.running.set()
        self.waited_for = threading.Event()
        self._done, self._lock = 0, threading.Lock()

    def add(self, work):
        self.queued.append(work)
        self.total += 1

    def run_until(self, count):
        if self._done < count:
            self.waited_for.set()
            self.running.wait()
            time.sleep(0.002)  # Whoever should have waited too gets the time to run ahead.
        with self._lock:
            while self._done < count:
                self.queued.popleft()()
                self._done += 1


class LaggingStreams(Streams):
    queues = True

    def __init__(self, memory=None):
        self.steps, self.side = _Stream(), _Stream()
        self._memory, self._thread = memory, threading.local()
        self._pinned = []

    @property
    def current(self):
        return getattr(self._thread, "stream", self.steps)

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage() is storage for storage in self._pinned)

    def host_tensor(self, shape, dtype):
        tensor = super().host_tensor(shape, dtype)
        self._pinned.append(tensor.untyped_storage())
        return tensor

    def copy(self, to, source):
        assert self.is_pinned(to) != self.is_pinned(source)
        self.current.add(lambda: to.copy_(source))

    def mark(self):
        return functools.partial(self.current.run_until, self.current.total)

    @contextlib.contextmanager
    def aside(self):
        self._thread.stream = self.side
        try:
            yield
        finally:
            self._thread.stream = self.steps

    def memory(self):
        return self._memory


class LaggingBackend(StreamedBackend, ReferenceBackend):
    def __init__(self, options, memory=None):
        super().__init__(options)
        self.streams, self.can_capture = LaggingStreams(memory), True
        now = ReferenceBackend(options)
        for name in Backend.__abstractmethods__ - {"prepare_weight", "allocate_cache"}:
            setattr(self, name, functools.partial(self._queue, getattr(now, name)))

    def _queue(self, kernel, *arguments):
        assert not any(self.streams.is_pinned(x) for x in arguments if hasattr(x, "data_ptr"))
        self.streams.current.add(functools.partial(kernel, *arguments))

    def capture(self, step):
        return step

    def checksum(self, out, data):
        self._queue(lambda out, data: out.fill_(-zlib.crc32(data.numpy())), out, data)
