"""How work reaches a device that runs behind the host. These names are internal."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.backends.interface import Backend

# Returns once the work that was queued before its making is done. Any thread may call it.
Wait = Callable[[], None]


@dataclass(frozen=True)
class DeviceMemory:
    total_bytes: int
    free_bytes: int
    held_bytes: int  # By this process's tensors and workspaces.


class Streams:
    """As it stands, for a backend whose work is done when its call returns."""

    queues = False

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that `copy` can use."""
        return torch.empty(shape, dtype=dtype)

    def copy(self, to: Tensor, source: Tensor) -> None:
        """Queues a copy. The host may touch neither tensor until a later mark is reached."""
        to.copy_(source)

    def upload(self, values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Queues a copy of the host's values into a new tensor."""
        array = np.asarray(values)
        staged = self.host_tensor(array.shape, dtype)
        staged.numpy()[...] = array
        if not self.queues:
            return staged.to(device)
        self.copy(copied := torch.empty(array.shape, dtype=dtype, device=device), staged)
        return copied

    def download(self, source: Tensor) -> Tensor:
        """Queues a copy into a new host tensor, to be read once a later mark is reached."""
        self.copy(host := self.host_tensor(tuple(source.shape), source.dtype), source)
        return host

    def mark(self) -> Wait:
        """Marks the end of this thread's stream."""
        return lambda: None

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, this thread's work goes to a stream that does not wait for steps."""
        return contextlib.nullcontext()

    def memory(self) -> DeviceMemory | None:
        """None if tensors live in the host's memory."""
        return None


class StreamedBackend(Backend):
    """A backend whose kernels are queued. `read_cache` and `write_cache` take device tensors."""

    streams: Streams

    @abstractmethod
    def checksum(self, out: Tensor, data: Tensor) -> None:
        """Sets the one int64 of `out` from `data`: bytes on the device, a multiple of eight."""


def streams_of(backend: Backend) -> Streams:
    return backend.streams if isinstance(backend, StreamedBackend) else Streams()
