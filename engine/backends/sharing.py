"""Memory that the processes of one host share by passing a file descriptor."""

import os
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from engine.backends.cpu.shared_memory import HUGE_PAGE_BYTES, SharedMapping, create_memory_file


class MemorySharing(ABC):
    """The system frees such memory once no process has a tensor or a descriptor for it.

    So a reader outlives the owner's death unharmed, and nothing is left when both have gone.
    Sizes are rounded up to whole pages. Any thread may call these, and they raise OSError.
    """

    @abstractmethod
    def create(self, size_bytes: int) -> tuple[Tensor, int]:
        """Returns new memory as bytes, and a descriptor that the caller must close."""

    @abstractmethod
    def map(self, descriptor: int, size_bytes: int) -> Tensor:
        """Returns another process's memory, to be read only. The descriptor may then be closed."""


class HostMemorySharing(MemorySharing):
    def create(self, size_bytes: int) -> tuple[Tensor, int]:
        descriptor = create_memory_file("kvbaton-frames")
        os.posix_fallocate(descriptor, 0, size_bytes)
        return self._map(descriptor, size_bytes, is_writable=True), descriptor

    def map(self, descriptor: int, size_bytes: int) -> Tensor:
        return self._map(descriptor, size_bytes, is_writable=False)

    def _map(self, descriptor: int, size_bytes: int, is_writable: bool) -> Tensor:
        whole_bytes = -(-size_bytes // HUGE_PAGE_BYTES) * HUGE_PAGE_BYTES
        mapping = SharedMapping(descriptor, 0, whole_bytes, is_writable)
        mapping.request_huge_pages(0, whole_bytes)
        return torch.frombuffer(mapping.memory, dtype=torch.uint8)[:size_bytes]
