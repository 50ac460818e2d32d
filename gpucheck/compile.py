"""Compiles, with no GPU, the kernels of Qwen3-8B and other models, and reports what each takes.

The engine itself runs, on tensors without data, and Triton specialises each launch as it would on
a GPU. See `python -m gpucheck.compile --help`.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from types import MappingProxyType
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from decode.graphs import GraphRunner
from engine.backends.base import Backend, BackendOptions
from engine.backends.triton.availability import INTERPRET_VARIABLE, is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import FP8_CAPABILITY, TritonRuntime
from engine.config import TransferSettings, WorkerSettings
from engine.models.spec import HEAD_SIZES, Dtype, ModelSpec
from engine.protocol.address import Address
from engine.protocol.messages import Counters
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation, SchedulerOutput, scratch_row
from gpucheck.kernels import DTYPES
from gpucheck.op_launches import launch_invariant_kernels, launch_other_kernels
from gpucheck.shapes import ON_A_GPU, QWEN3_8B, dense_model, with_layers
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.layout import Layout
from kvtransfer.handoff.slots import FrameBytes

# For each compute capability, this has the multiprocessors and one program's most shared memory.
GPUS = MappingProxyType(
    {
        80: (108, 163 << 10),
        86: (72, 99 << 10),
        89: (58, 99 << 10),
        90: (132, 227 << 10),
        100: (148, 227 << 10),
        120: (170, 99 << 10),
    }
)
# These are steps of (rows, tokens in each).
_SERVED = ((1, 2), (1, 9), (1, 16), (3, 1), (16, 4), (17, 33), (128, 1), (2, 2048))


@dataclass(frozen=True)
class Usage:
    capability: int
    kernel: str
    constants: dict[str, Any]
    registers: int
    spilled_bytes: int  # Each thread spills this much.
    shared_bytes: int
    shared_limit_bytes: int
    narrow_loads: int  # So many instructions load two bytes, where a thread could load sixteen.
    is_pipelined: bool  # It copies to shared memory while it computes.
    matrix_instructions: list[str]  # These are its tensor core instructions, without their shapes.
    while_serving: bool  # The worker's start did not compile it, so a request would wait.


class _Compiler(TritonRuntime):
    """A GPU that only compiles. It is also the driver that Triton asks for its target."""

    device = torch.device("meta")

    def __init__(self, capability: int) -> None:
        self._capability = capability
        processors, self._shared_limit_bytes = GPUS[capability]
        super().__init__(processors, self._shared_limit_bytes)
        self.has_fp8 = capability >= FP8_CAPABILITY
        self.is_serving = False
        self.usages: dict[str, Usage] = {}

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its kernels by this number.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def run_kernel(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any
    ) -> None:
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        if compiled.hash not in self.usages:
            self.usages[compiled.hash] = Usage(
                self._capability,
                compiled.name,
                options,
                *_registers_and_spills(compiled.asm["cubin"]),
                compiled.metadata.shared,
                self._shared_limit_bytes,
                len(re.findall(r"ld\.global[.\w:]*(?<!v\d)\.b16", compiled.asm["ptx"])),
                "cp.async.cg" in compiled.asm["ptx"],
                sorted(set(re.findall(r"(wgmma|mma|tcgen05)\.(?:mma|sync)", compiled.asm["ptx"]))),
                self.is_serving,
            )

    def copy(self, to: Tensor, source: Tensor) -> None:
        assert (to.shape, to.dtype) == (source.shape, source.dtype)
        to.zero_()  # What the host reads back must not be left to chance.

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Callable[[], None]:
        return step


def _registers_and_spills(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert found, "cuobjdump reported no registers"
    return int(found[1]), int(found[2])


def _compiling_backend(
    dtype: Dtype, capability: int, is_invariant: bool
) -> tuple[_Compiler, Backend]:
    compiler = _Compiler(capability)
    triton.runtime.driver.set_active(compiler)
    options = BackendOptions(getattr(torch, dtype), batch_invariant=is_invariant)
    return compiler, triton_backend(options, compiler)


def compile_model(model: ModelSpec, capability: int, is_invariant: bool) -> Iterator[Usage]:
    compiler, backend = _compiling_backend(model.dtype, capability, is_invariant)
    # A third layer launches nothing that the first two do not.
    engine = ON_A_GPU.engine(
        1 << 18, model=with_layers(model, 2), max_model_len=32_768, max_num_batched_tokens=4096
    )
    runner = ModelRunner(engine, backend)
    settings = WorkerSettings("", "prefill", Address("", 0), engine, TransferSettings(1))
    copier, layout = make_copier(runner, settings), Layout(engine.model.cache_specs)
    copier.warm_up(())

    compiler.is_serving = True
    graphs = GraphRunner(runner, engine.capture_sizes, Counters())
    for rows, tokens in _SERVED:
        plan = SchedulerOutput.of([scratch_row(tokens)] * rows, runner.capacity.block_size)
        runner.start(plan)
        if tokens == 1:
            graphs.start(plan)
    for tokens in (1, 16, 17, 100_000):
        extent = layout.next_extent([*layout.lanes][-1], 0, tokens)
        data = torch.empty(layout.size_bytes(extent), dtype=torch.uint8, device=compiler.device)
        for copy in (copier.pack, copier.unpack):
            copy(FrameBytes(data, "device"), KVLocation(tuple(range(tokens))), extent)
    yield from compiler.usages.values()


def compile_launches(
    launch: Callable[[Backend, Dtype, int, int], None],
    dtype: Dtype,
    capability: int,
    is_invariant: bool,
) -> Iterator[Usage]:
    compiler, backend = _compiling_backend(dtype, capability, is_invariant)
    for rows, tokens in ((128, 1), (1, 4096), (1, 1)):  # A worker's start runs these.
        launch(backend, dtype, rows, rows * tokens)
    compiler.is_serving = True
    for rows, tokens in _SERVED:
        launch(backend, dtype, rows, rows * tokens)
    yield from compiler.usages.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, metavar="CAPABILITY", default=[80, 90])
    more = parser.add_mutually_exclusive_group()
    more.add_argument("--every-head", action="store_true", help="every head size and dtype")
    more.add_argument("--whole-families", action="store_true", help="with their dense kernels")
    parser.add_argument("--batch-invariant", action="store_true", help="all of them under that key")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not set(options.capabilities) <= set(GPUS):
        parser.error(f"the capabilities are {', '.join(map(str, GPUS))}")
    if is_interpreted():
        parser.error(f"unset {INTERPRET_VARIABLE}")
    models = list(ON_A_GPU.architectures) if options.whole_families else [QWEN3_8B]
    if options.every_head:
        models = [
            dense_model(2, QWEN3_8B.vocab_size, 32, 8, s, d) for d in DTYPES for s in HEAD_SIZES
        ]
    usages: list[Usage] = []
    for capability in options.capabilities:
        for model in models:
            usages += compile_model(model, capability, options.batch_invariant)
        for dtype in () if options.whole_families else sorted({model.dtype for model in models}):
            usages += compile_launches(
                launch_other_kernels, dtype, capability, options.batch_invariant
            )
            if not options.batch_invariant:
                usages += compile_launches(launch_invariant_kernels, dtype, capability, True)
    if options.json:
        print(json.dumps([asdict(usage) for usage in usages]))
        return
    print("target kernel            registers  spilled bytes  shared bytes  narrow loads")
    for u in usages:
        constants = " ".join(f"{k}={v}" for k, v in u.constants.items() if k.isupper())
        figures = f"{u.registers:9}{u.spilled_bytes:15}{u.shared_bytes:14}{u.narrow_loads:14}"
        print(f"sm_{u.capability:<4}{u.kernel:18}{figures}  {constants}")


if __name__ == "__main__":
    main()
