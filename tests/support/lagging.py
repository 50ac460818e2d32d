"""A device as late as a GPU may be: queued work runs only when somebody waits for it."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections import deque

import torch

from engine.backends.reference.backend import reference_backend
from engine.backends.runtime import Runtime
from engine.backends.sharing import HostMemorySharing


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


class LaggingRuntime(Runtime):
    is_async = can_capture = True

    def __init__(self, memory=None, is_complete=False):
        """With `is_complete`, it also shares its memory, and copies a frame in one launch."""
        self._is_complete, self.frame_launches = is_complete, 0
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

    def record_event(self):
        return functools.partial(self.current.run_until, self.current.total)

    @contextlib.contextmanager
    def side_stream(self):
        self._thread.stream = self.side
        try:
            yield
        finally:
            self._thread.stream = self.steps

    def memory(self):
        return self._memory

    def queue(self, kernel, *arguments):
        assert not any(self.is_pinned(x) for x in arguments if hasattr(x, "data_ptr"))
        self.current.add(functools.partial(kernel, *arguments))

    def host_call(self, call):
        self.queue(call)

    def capture(self, step, tokens_per_row=1):
        return step

    def checksum(self, out, data):
        self.queue(super().checksum, out, data)

    def memory_sharing(self):
        return HostMemorySharing() if self._is_complete else None

    def frame_kernel(self, planes):
        def copy_frame(total, frame, slots, into_cache):
            self.frame_launches += 1
            parts = frame.view(torch.int64).split([len(slots) * p.shape[1] for p in planes])
            for plane, part in zip(planes, parts, strict=True):
                if into_cache:
                    plane[slots] = part.view(len(slots), -1)
                else:
                    part.copy_(plane[slots].flatten())
            Runtime.checksum(self, total, frame)

        return functools.partial(self.queue, copy_frame) if self._is_complete else None


class _Queued:
    """A backend's part, whose kernels are queued. What loads a model still runs at once."""

    def __init__(self, part, runtime):
        self._part, self._runtime = part, runtime

    def __getattr__(self, name):
        found = getattr(self._part, name)
        if not callable(found) or name.startswith(("prepare_", "allocate_")):
            return found
        return functools.partial(self._runtime.queue, found)


def lagging_backend(options, memory=None, is_complete=False):
    backend = reference_backend(options, LaggingRuntime(memory, is_complete))
    backend.sampler.can_capture_penalties = True  # As on a GPU.
    names = ("attention", "matmul", "ops", "sampler")
    parts = {name: _Queued(getattr(backend, name), backend.runtime) for name in names}
    return dataclasses.replace(backend, **parts)
