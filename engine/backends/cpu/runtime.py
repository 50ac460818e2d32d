"""Calls the native kernels, and records and replays them.

Outside a capture a call runs at once. Inside one, it joins a list that a single native call
replays. A host call ends one such list and starts the next. Calls to torch are not recorded.
"""

import struct
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.backends.base import BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.memory import HugePageArena
from engine.backends.cpu.native import choose_instruction_set
from engine.backends.cpu.packed_weights import open_weights
from engine.backends.runtime import Cores, Graph, Runtime

# They are in the order of `Storage` in csrc/call.h. The last also stands for quantised weights.
STORAGES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
STRIPE = 64  # Packed weights are padded to a multiple of this many outputs.
_WITH_VNNI = ("avx2_vnni", "avx512_vnni", "avx512_bf16")


@dataclass(frozen=True)
class Described:
    """Structs that a kernel reads, and the memory that their addresses point into."""

    structs: Tensor
    memory: Sequence[Sequence[Tensor]]  # Each struct has its arrays here.

    def data_ptr(self) -> int:
        return self.structs.data_ptr()


# A kernel takes its arguments in the order of its struct in csrc/.
Argument = Tensor | Described | int | float | None


@dataclass
class _Recording:
    team: object
    # Each stage is a list of kernel calls and the host call that follows them.
    stages: list[tuple[bytes, Callable[[], object]]] = field(default_factory=list)
    program: bytes = b""  # The kernel calls after the last stage.
    # Programs hold bare addresses, so their tensors must be kept alive.
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)

    def __call__(self, live_tokens: int = sys.maxsize) -> None:
        for program, host_call in self.stages:
            _kernels.run(self.team, program, live_tokens)
            host_call()
        _kernels.run(self.team, self.program, live_tokens)


class CpuRuntime(Runtime):
    can_capture = True
    can_capture_host_calls = True

    def __init__(self, options: BackendOptions) -> None:
        instruction_set = choose_instruction_set()
        self.dtype = options.dtype
        self.has_vnni = instruction_set in _WITH_VNNI
        self.arena = HugePageArena()
        self.weights = open_weights(options.weights_file)
        self._step_team = _kernels.make_team(instruction_set, options.threads)
        self._copy_team = _kernels.make_team(instruction_set, 1)
        self._copy_lock = threading.Lock()  # An attention backend reads the cache in a step too.
        self.panel_columns = _kernels.panel_columns(self._step_team)
        self._kernel_numbers = {name: n for n, name in enumerate(_kernels.kernel_names())}
        self._recording: _Recording | None = None
        self._between_kernels: Callable[[], None] = lambda: None

    def weight_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.arena.zeros(shape, dtype)

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Graph:
        self._recording = recording = _Recording(self._step_team)
        try:
            step()
        finally:
            self._recording = None
        return recording

    def replay(self, graph: Graph, live_tokens: int) -> None:
        assert isinstance(graph, _Recording)
        graph(live_tokens)

    def host_call(self, call: Callable[[], object]) -> None:
        if self._recording is None:
            call()
        else:
            self._recording.stages.append((self._recording.program, call))
            self._recording.program = b""

    def call_between_kernels(self, call: Callable[[], None]) -> None:
        self._between_kernels = call

    def share_cores(self, table_file: str, own: Cores, others: Cores) -> None:
        _kernels.share_cores(self._step_team, table_file, own, others)

    def borrowed_core_s(self) -> float:
        return _kernels.borrowed_s(self._step_team)

    def call(self, kernel: str, *arguments: Argument, storage: torch.dtype | None = None) -> None:
        """Runs or records a step's kernel. `storage` is that of its cache or its weights."""
        call = self._encode(kernel, arguments, storage or self.dtype)
        if self._recording is None:
            self._between_kernels()
            _kernels.run(self._step_team, call)
        else:
            self._recording.program += call
            self._recording.arguments.append(arguments)

    def call_beside_steps(self, kernel: str, *arguments: Argument, storage: torch.dtype) -> None:
        """Runs a kernel on the calling thread alone, so a step may run at the same time."""
        with self._copy_lock:
            _kernels.run(self._copy_team, self._encode(kernel, arguments, storage))

    def _encode(self, kernel: str, arguments: tuple[Argument, ...], storage: torch.dtype) -> bytes:
        layout = "".join(["d" if isinstance(argument, float) else "q" for argument in arguments])
        words = [
            a if isinstance(a, (int, float)) else 0 if a is None else a.data_ptr()
            for a in arguments
        ]
        unused_bytes = 8 * (_kernels.CALL_WORDS - len(words))
        number = self._kernel_numbers[kernel]
        return struct.pack(f"=qq{layout}{unused_bytes}x", number, STORAGES.index(storage), *words)
