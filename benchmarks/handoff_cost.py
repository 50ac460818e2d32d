"""The speed and CPU time of the handoff alone, for a 4,096-token prompt with Qwen3-8B's KV cache.

On the `cpu` backend, it compares IPC with ZMQ and with a plain copy of the same bytes. Then it runs
the GPU's path on a stand-in device, which moves nothing and only takes a driver's time for each
call. That leaves the host's time. Usage: python -m benchmarks.handoff_cost
"""

import contextlib
import itertools
import statistics
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster.host.machine import Machine
from cluster.host.pinning import pin
from engine.backends.base import BackendOptions
from engine.backends.runtime import Wait
from engine.backends.sharing import HostMemorySharing, MemorySharing
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import TritonRuntime
from engine.config import WorkerSettings
from engine.runner.model_runner import LoadedModel
from engine.worker.worker import Worker, run_as_process
from gpucheck.handoff_speed import HandoffTime, cache_only, start_idle_rank, time_handoffs
from gpucheck.shapes import QWEN3_8B
from gpucheck.workers import worker_pair

TOKENS, ROUNDS, REPEATS = 4096, 5, 6
# These are generous guesses of what Triton's launch and a call through torch to CUDA take.
LAUNCH_S, CALL_S = 25e-6, 10e-6
SMALL_BYTES = 1 << 16


def spin(duration_s: float) -> None:
    until = time.perf_counter() + duration_s
    while time.perf_counter() < until:
        pass


class StandInDevice(TritonRuntime):
    def run_kernel(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **_: Any) -> None:
        spin(LAUNCH_S)

    def wide_product(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        out.zero_()

    def copy(self, to: Tensor, source: Tensor) -> None:
        spin(CALL_S)
        if source.nbytes <= SMALL_BYTES:  # The host reads checksums back.
            to.copy_(source)

    def record_event(self) -> Wait:
        spin(CALL_S)
        return lambda: spin(CALL_S)

    def side_stream(self) -> contextlib.AbstractContextManager[Any]:
        spin(2 * CALL_S)
        return contextlib.nullcontext()

    def memory_sharing(self) -> MemorySharing:
        return HostMemorySharing()


def start_on_stand_in(settings: WorkerSettings) -> Worker:
    backend = triton_backend(BackendOptions(torch.bfloat16), StandInDevice(processors=132))
    return start_idle_rank(settings, LoadedModel(settings.engine, backend))


def time_copy(size_bytes: int) -> float:
    source, out = np.ones((2, size_bytes), np.uint8)

    def copy() -> float:
        started = time.perf_counter()
        np.copyto(out, source)
        return time.perf_counter() - started

    return statistics.median(copy() for _ in range(REPEATS))


def cpu_s(each: HandoffTime) -> float:
    return each.prefill_cpu_s + each.decode_cpu_s


def compare_on_the_cpu() -> None:
    cores = Machine.probe().cores
    engine, module = cache_only(QWEN3_8B, "cpu", TOKENS), "gpucheck.handoff_speed"
    with worker_pair(engine, "ipc", module) as ipc, worker_pair(engine, "zmq", module) as zmq:
        for pair in (ipc, zmq):  # As under `cluster up`, each role has a core of its own.
            for worker, core in zip((pair.prefill, pair.decode), itertools.cycle(cores)):
                pin(worker.process.pid, core)
        rounds = []
        for _ in range(ROUNDS):
            ours, theirs = (time_handoffs(pair, engine, REPEATS) for pair in (ipc, zmq))
            copy_s = time_copy(ours.size_bytes)
            speeds = ours.size_bytes / copy_s / 1e9, ours.gb_per_s, theirs.gb_per_s
            rounds.append((*speeds, 1000 * cpu_s(ours), 1000 * cpu_s(theirs)))
    copy, ipc_speed, zmq_speed, ipc_ms, zmq_ms = map(statistics.median, zip(*rounds, strict=True))
    print(f"a plain copy  {copy:5.1f} GB/s")
    print(f"ipc           {ipc_speed:5.1f} GB/s ({ipc_speed / copy:.2f} of a copy)", end="")
    print(f"  {ipc_ms:.0f} ms of CPU time ({ipc_ms / zmq_ms:.2f} of ZMQ's)")
    print(f"zmq           {zmq_speed:5.1f} GB/s ({zmq_speed / copy:.2f} of a copy)", end="")
    print(f"  {zmq_ms:.0f} ms of CPU time")


def time_the_host() -> None:
    engine = cache_only(QWEN3_8B, "triton", TOKENS)
    with worker_pair(engine, "ipc", "benchmarks.handoff_cost") as pair:
        found = time_handoffs(pair, engine, 10 * ROUNDS * REPEATS)
    print(
        f"ipc on the stand-in device: {1000 * found.prefill_cpu_s:.1f} ms of CPU time in prefill,"
        f" and {1000 * found.decode_cpu_s:.1f} ms in decode"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        run_as_process(start_on_stand_in)
    else:
        compare_on_the_cpu()
        time_the_host()
