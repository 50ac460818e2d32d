"""The runtime for an NVIDIA GPU: CUDA streams, events, pinned memory and graphs, through torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.backends.runtime import DeviceMemory, Graph, Runtime, Wait
from engine.backends.sharing import MemorySharing
from engine.errors import ConfigError


class CudaRuntime(Runtime):
    """Runs on the first visible GPU. Steps go to its default stream, from whichever thread.

    A rank also sees its peers' GPUs, after its own. So no thread has to choose a device.
    """

    is_async = True
    can_capture = True
    can_capture_host_calls = True  # A graph holds the collective's own kernels.

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise ConfigError(
                f"backend: it needs a GPU, but torch {torch.__version__} finds none."
                " See `cluster doctor`"
            )
        self.device = torch.device("cuda", torch.cuda.current_device())
        # Without a high priority, a frame would wait for a whole prefill kernel's programs.
        self._side = torch.cuda.Stream(priority=-1)
        self._capturing = torch.cuda.Stream()
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def copy(self, to: Tensor, source: Tensor) -> None:
        to.copy_(source, non_blocking=True)

    def record_event(self) -> Wait:
        event = torch.cuda.Event(blocking=True)  # Its waiter sleeps instead of spinning.
        event.record()
        return event.synchronize

    def side_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._side)

    def memory(self) -> DeviceMemory | None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # The total less the free memory would count other workers that share the GPU.
        return DeviceMemory(total_bytes, free_bytes, torch.cuda.memory_reserved())

    def memory_sharing(self) -> MemorySharing | None:
        from engine.backends import cuda_sharing  # The driver's bindings exist only for Linux.

        return cuda_sharing.CudaMemorySharing(self.device) if cuda_sharing.can_share() else None

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Graph:
        torch.cuda.synchronize()  # The inputs are on their way on another stream.
        with torch.cuda.stream(self._capturing):
            # This run compiles the kernels, and gives cuBLAS its workspace for this stream.
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool, stream=self._capturing):
            step()
        # A change of role drops the graphs, and a pool that has none left cannot be used again.
        # So one is kept for good. It is the first, because destroying any graph frees this
        # stream's cuBLAS workspace, which the graphs that have been captured since point into.
        self._first_graph = self._first_graph or graph
        return graph.replay
