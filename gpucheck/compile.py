"""Compiles, with no GPU, Qwen3-8B's kernels and the other families', and reports what each takes.

The engine itself runs, on tensors without data, and Triton specialises each launch as it would on
a GPU. Usage: python -m gpucheck.compile [--json] [--every-head | --whole-families] [CAPABILITY]...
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
from msgspec.structs import replace
from torch import Tensor
from triton.backends.compiler import GPUTarget

from decode.graphs import GraphRunner
from engine.backends.interface import BackendOptions
from engine.backends.triton.availability import INTERPRET_VARIABLE, is_interpreted
from engine.backends.triton.backend import TritonBackend
from engine.backends.triton.devices import Device
from engine.config import TransferSettings, WorkerSettings
from engine.models.spec import HEAD_SIZES, Dtype, ModelSpec
from engine.protocol.address import Address
from engine.protocol.messages import Counters
from engine.runner.input_batch import scratch_row
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation, SchedulerOutput
from gpucheck.kernels import DTYPES
from gpucheck.op_launches import launch_families
from gpucheck.shapes import FAMILIES, ON_A_CARD, QWEN3_8B
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.layout import Layout

# By compute capability: a GPU's multiprocessors, and the shared memory that one program may have.
CARDS = MappingProxyType(
    {
        80: (108, 163 << 10),
        86: (72, 99 << 10),
        89: (58, 99 << 10),
        90: (132, 227 << 10),
        100: (148, 227 << 10),
        120: (170, 99 << 10),
    }
)
# Steps of (rows, tokens in each).
_SERVED = ((1, 2), (1, 9), (1, 16), (3, 1), (16, 4), (17, 33), (128, 1), (2, 2048))


@dataclass(frozen=True)
class Usage:
    capability: int
    kernel: str
    constants: dict[str, Any]
    registers: int
    spilled_bytes: int  # Of each thread.
    shared_bytes: int
    shared_limit_bytes: int
    narrow_loads: int  # Instructions that load two bytes, where a thread could load sixteen.
    is_pipelined: bool  # It copies to shared memory while it computes.
    while_serving: bool  # The worker's start did not compile it, so a request would wait.


class _Compiler(Device):
    """A GPU that only compiles. It is also the driver that Triton asks for its target."""

    device = torch.device("meta")

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self.processors, self._shared_limit_bytes = CARDS[capability]
        self.is_serving = False
        self.usages: dict[str, Usage] = {}

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its kernels by this number.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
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
                self.is_serving,
            )

    def copy(self, to: Tensor, source: Tensor) -> None:
        assert (to.shape, to.dtype) == (source.shape, source.dtype)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step


def _registers_and_spills(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    assert found, "cuobjdump reported no registers"
    return int(found[1]), int(found[2])


def compile_model(model: ModelSpec, capability: int) -> Iterator[Usage]:
    compiler = _Compiler(capability)
    triton.runtime.driver.set_active(compiler)
    # A third layer launches nothing that the first two do not.
    engine = ON_A_CARD.engine(
        1 << 18, model=replace(model, layers=2), max_model_len=32_768, max_num_batched_tokens=4096
    )
    runner = ModelRunner(
        engine, TritonBackend(BackendOptions(getattr(torch, model.dtype)), compiler)
    )
    settings = WorkerSettings("", "prefill", Address("", 0), engine, TransferSettings(1))
    copier, layout = make_copier(runner, settings), Layout(engine.model.cache_specs)

    compiler.is_serving = True
    graphs = GraphRunner(runner, engine.capture_sizes, Counters())
    for rows, tokens in _SERVED:
        plan = SchedulerOutput((scratch_row(tokens),) * rows)
        runner.start(plan)
        if tokens == 1:
            graphs.start(plan)
    for tokens in (1, 16, 17, 100_000):
        extent = layout.next_extent([*layout.lanes][-1], 0, tokens)
        data, blocks = (
            copier.slots[1, : layout.size_bytes(extent)],
            KVLocation(tuple(range(tokens))),
        )
        assert copier.unpack(data, copier.pack(data, blocks, extent), blocks, extent)
    yield from compiler.usages.values()


def compile_families(dtype: Dtype, capability: int) -> Iterator[Usage]:
    compiler = _Compiler(capability)
    triton.runtime.driver.set_active(compiler)
    backend = TritonBackend(BackendOptions(getattr(torch, dtype)), compiler)
    for rows, tokens in ((128, 1), (1, 4096), (1, 1)):  # As a worker's start has them.
        launch_families(backend, dtype, rows, rows * tokens)
    compiler.is_serving = True
    for rows, tokens in _SERVED:
        launch_families(backend, dtype, rows, rows * tokens)
    yield from compiler.usages.values()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, metavar="CAPABILITY", default=[80, 90])
    more = parser.add_mutually_exclusive_group()
    more.add_argument("--every-head", action="store_true", help="every head size and dtype")
    more.add_argument("--whole-families", action="store_true", help="with their dense kernels")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not set(options.capabilities) <= set(CARDS):
        parser.error(f"the capabilities are {', '.join(map(str, CARDS))}")
    if is_interpreted():
        parser.error(f"unset {INTERPRET_VARIABLE}")
    models = list(FAMILIES) if options.whole_families else [QWEN3_8B]
    if options.every_head:
        models = [replace(QWEN3_8B, head_size=s, dtype=d) for d in DTYPES for s in HEAD_SIZES]
    usages = [u for cc in options.capabilities for m in models for u in compile_model(m, cc)]
    for dtype in () if options.whole_families else sorted({model.dtype for model in models}):
        usages += [u for cc in options.capabilities for u in compile_families(dtype, cc)]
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
