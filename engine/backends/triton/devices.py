"""Where the kernels run: on a CUDA GPU, or on the CPU in Triton's interpreter.

Every use of torch.cuda by a worker is in this file.
"""

import contextlib
import dataclasses
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from triton.runtime import interpreter

from engine.backends.streams import DeviceMemory, Streams, Wait
from engine.errors import ConfigError


class Device(Streams, ABC):
    queues = True
    device: torch.device
    processors: int  # Streaming multiprocessors.
    multiplies_bfloat16 = True

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options)

    def wide_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """From 16 bits into float32. cuBLAS sums in float32 anyway, so nothing is widened first."""
        torch.mm(a, b, out_dtype=out.dtype, out=out)

    @abstractmethod
    def capture(self, step: Callable[[], None]) -> Callable[[], None]: ...


class CudaDevice(Device):
    """The first visible GPU. Steps go to its default stream, from whichever thread."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise ConfigError(
                f"backend: triton needs a GPU, but torch {torch.__version__} finds none."
                " See `cluster doctor`"
            )
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        # High priority, or a frame would wait for a whole prefill kernel's programs.
        self._side = torch.cuda.Stream(priority=-1)
        self._capturing = torch.cuda.Stream()
        self._graph_pool = torch.cuda.graph_pool_handle()

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def copy(self, to: Tensor, source: Tensor) -> None:
        to.copy_(source, non_blocking=True)

    def mark(self) -> Wait:
        event = torch.cuda.Event(blocking=True)  # Its waiter sleeps instead of spinning.
        event.record()
        return event.synchronize

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self._side)

    def memory(self) -> DeviceMemory | None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # Not total less free: other workers on the GPU are loading too.
        return DeviceMemory(total_bytes, free_bytes, torch.cuda.memory_reserved())

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        torch.cuda.synchronize()  # The inputs are on their way on another stream.
        with torch.cuda.stream(self._capturing):
            # Compiles the kernels, and gives cuBLAS its workspace for this stream.
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_pool, stream=self._capturing):
            step()
        return graph.replay


class Interpreter(Device):
    """For tests. Work is done at once, but the engine stages and waits as it does for a GPU."""

    device = torch.device("cpu")
    processors = 1
    multiplies_bfloat16 = False  # Its tl.dot takes the bits for integers.

    def __init__(self) -> None:
        self._lock = threading.Lock()  # It keeps the running program's id in a global.
        # Only its debug mode reads these checks, which take a fifth of its time.
        builder = interpreter.interpreter_builder
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        # Lanes that are masked off compute infinities, as they do on a GPU.
        with self._lock, np.errstate(all="ignore"):
            # It would set the language up again at every call of a helper: a third of its time.
            once = functools.cache(interpreter._patch_lang)
            with mock.patch.object(interpreter, "_patch_lang", once):
                super().launch(kernel, grid, *arguments, **options)

    def wide_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        torch.mm(a.float(), b.float(), out=out)  # torch has `out_dtype` only on a GPU.

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Nothing is recorded: the step runs again, on the same static buffers."""
        return step
