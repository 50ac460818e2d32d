"""What the backend's two halves share: the device, and memory for a step's own use."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from engine.backends.interface import BackendOptions
from engine.backends.streams import StreamedBackend
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.devices import CudaDevice, Device, Interpreter
from engine.backends.triton.kernels import attention
from engine.backends.triton.tiling import MAX_SPLITS, Tiling

BLOCK = 1024  # Elements for a program of four warps: 16 bytes a thread in 16 bits.


class Launcher(StreamedBackend):
    streams: Device

    def __init__(self, options: BackendOptions, device: Device | None = None) -> None:
        super().__init__(options)
        self.streams = device or (Interpreter() if is_interpreted() else CudaDevice())
        self.device = self.streams.device
        self.can_capture = True
        self.can_capture_host_calls = True  # A graph holds the collective's own kernels.
        # Triton is changing its default, and warns until one is chosen.
        self._launch = functools.partial(self.streams.launch, enable_fp_fusion=True)
        self._workspaces: dict[str, list[Tensor]] = {}

    def _widens(self, dtype: torch.dtype) -> bool:
        """Whether tiles are multiplied in float32."""
        return dtype == torch.float32 or (
            dtype == torch.bfloat16 and not self.streams.multiplies_bfloat16
        )

    @contextlib.contextmanager
    def _merging(self, out: Tensor, head_size: int, tiling: Tiling) -> Iterator[tuple[Tensor, ...]]:
        """Gives an attention kernel its three outputs, and then merges its splits into `out`."""
        outputs = (
            out,
            self._workspace("partials", tiling.most_partials * head_size),
            self._workspace("statistics", tiling.most_partials * 2),
        )
        yield outputs
        if tiling.splits > 1:
            self._launch(
                attention.merge_splits,
                (out.numel() // head_size,),
                *(*outputs, tiling.splits),
                HEAD_SIZE=head_size,
                MAX_SPLITS=MAX_SPLITS,
                num_warps=4 if head_size <= 256 else 8,
            )

    def _workspace(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Memory for a step's own use. The warm-up brings each to its full size.

        One that is outgrown is kept, because a graph may hold its address.
        """
        made = self._workspaces.setdefault(name, [])
        if not made or len(made[-1]) < size:
            made.append(torch.empty(size, dtype=dtype, device=self.device))
        return made[-1][:size]
