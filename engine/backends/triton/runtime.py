"""Launches Triton kernels: on a CUDA GPU, or on the CPU in Triton's interpreter."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton import cdiv

from engine.backends.cuda import CudaRuntime
from engine.backends.runtime import FrameKernel, Graph, Runtime
from engine.backends.sharing import HostMemorySharing, MemorySharing
from engine.backends.triton.kernels import frames
from engine.backends.triton.tiling import LEAST_SHARED_BYTES, Tilings
from engine.backends.triton.tiling_table import TilingTable, load_table, table_path

BLOCK = 1024  # A program of four warps takes this many elements: 16 bytes a thread in 16 bits.
FP8_CAPABILITY = 89  # GPUs have FP8 from this compute capability on.
# Without a `maxnreg`, ptxas may spill a few registers so that one more program fits a processor.
MOST_REGISTERS = 255


def _without_fp8(argument: Any) -> Any:
    is_fp8 = isinstance(argument, Tensor) and argument.dtype == torch.float8_e4m3fn
    return argument.view(torch.uint8) if is_fp8 else argument


class TritonRuntime(Runtime):
    is_async = True
    can_capture = True
    can_capture_host_calls = True
    multiplies_bfloat16 = True
    has_fp8 = True

    def __init__(self, processors: int, shared_bytes: int = LEAST_SHARED_BYTES) -> None:
        self.processors = processors  # The GPU's count of streaming multiprocessors.
        self.tilings = Tilings(shared_bytes)
        self.workspaces: dict[str, list[Tensor]] = {}

    def tuned_tilings(self) -> TilingTable:
        """Reads the table that was saved for this model of GPU."""
        return TilingTable()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if not self.has_fp8:
            arguments = tuple(map(_without_fp8, arguments))
        # A fused multiply-add rounds once, and a compiler may fuse other pairs in another kernel.
        fuses = not self.tilings.is_invariant
        self.run_kernel(kernel, grid, *arguments, enable_fp_fusion=fuses, **options)

    def run_kernel(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any
    ) -> None:
        kernel[grid](*arguments, **options)

    def wide_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """Multiplies 16-bit matrices into float32. cuBLAS sums in float32, so none is widened."""
        torch.mm(a, b, out_dtype=out.dtype, out=out)

    def widens(self, dtype: torch.dtype) -> bool:
        """Whether tiles of this dtype are multiplied in float32."""
        return dtype == torch.float32 or (dtype == torch.bfloat16 and not self.multiplies_bfloat16)

    def workspace(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns memory for a step's own use. The warm-up brings each workspace to its full size.

        One that is outgrown is kept, because a graph may hold its address.
        """
        made = self.workspaces.setdefault(name, [])
        if not made or len(made[-1]) < size:
            made.append(torch.empty(size, dtype=dtype, device=self.device))
        return made[-1][:size]

    def frame_kernel(self, planes: Sequence[Tensor]) -> FrameKernel:
        starts = itertools.accumulate((plane.shape[1] for plane in planes), initial=0)
        rows = [
            (plane.data_ptr(), plane.stride(0), plane.shape[1], start)
            for plane, start in zip(planes, starts, strict=False)
        ]
        table = self.upload(rows, torch.int64)
        # One program for each processor keeps any link busy, and leaves room there for a step.
        grid = (cdiv(self.processors, len(planes)), len(planes))

        def copy_frame(total: Tensor, frame: Tensor, slots: Tensor, into_cache: bool) -> None:
            arguments = total, frame.view(torch.int64), table, slots, len(slots)
            options = {"INTO_CACHE": into_cache, "BLOCK": 2048, "num_warps": 8}
            self.launch(frames.copy_frame, grid, *arguments, **options)

        return copy_frame

    def checksum(self, out: Tensor, data: Tensor) -> None:
        words = data.view(torch.int64)
        out.zero_()
        self.launch(frames.checksum, (cdiv(len(words), 4096),), out, words, len(words), BLOCK=4096)


class GpuRuntime(TritonRuntime, CudaRuntime):
    def __init__(self) -> None:
        CudaRuntime.__init__(self)
        properties: Any = torch.cuda.get_device_properties(self.device)  # Its stub lacks a field.
        shared_bytes = properties.shared_memory_per_block_optin
        TritonRuntime.__init__(self, properties.multi_processor_count, shared_bytes)
        self.gpu_name = properties.name
        self.has_fp8 = 10 * properties.major + properties.minor >= FP8_CAPABILITY
        # By default, cuBLAS may add the parts of a divided depth up in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def tuned_tilings(self) -> TilingTable:
        return load_table(table_path(self.gpu_name), self.gpu_name, triton.__version__)


class Interpreter(TritonRuntime):
    """Serves tests. Work is done at once, but the engine stages and waits as it does for a GPU."""

    multiplies_bfloat16 = False  # The interpreter's tl.dot takes the bits for integers.

    def __init__(self, processors: int = 1) -> None:
        super().__init__(processors)
        self._lock = threading.Lock()  # The interpreter keeps the running program's id in a global.

    def run_kernel(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any
    ) -> None:
        # Lanes that are masked off compute infinities, as they do on a GPU.
        with self._lock, np.errstate(all="ignore"):
            super().run_kernel(kernel, grid, *arguments, **options)

    def wide_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        torch.mm(a.float(), b.float(), out=out)  # torch has `out_dtype` only on a GPU.

    def memory_sharing(self) -> MemorySharing:
        return HostMemorySharing()

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Graph:
        """Nothing is recorded: the step runs again, on the same static buffers."""
        return step
