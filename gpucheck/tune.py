"""Finds the fastest tilings for the GPU at hand, and saves them for its workers.

Each search starts from a built-in tiling, which the `kernels` part compares with the reference. It
changes one field at a time, and keeps a change that gives the same results in less time.
"""

import dataclasses
import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from msgspec.structs import asdict, replace
from torch import Tensor

from engine.backends.base import Backend, BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import GpuRuntime, Interpreter
from engine.backends.triton.tiling_table import (
    CHOICES,
    AttentionTiling,
    ProductTiling,
    TilingTable,
    save_table,
    table_path,
)
from engine.models.spec import MlaSpec, MoeSpec
from gpucheck import workloads
from gpucheck.comparing import replaced, runtime_of
from gpucheck.shapes import Shapes
from gpucheck.timing import Timer
from gpucheck.workloads import Workload

_LEAST_GAIN = 0.03  # A smaller gain could be noise.
# A row of results may be this far from the built-in tiling's, as a share of its norm.
_ROUNDING = 0.02

_Tiling = TypeVar("_Tiling", AttentionTiling, ProductTiling)
# A job makes the workloads that share a tiling. They are made in turn, to save memory.
_Job = Sequence[Callable[[], Workload]]


class _Asked(dict[str, Any]):
    """Stands for a table's entries, and notes the built-in tiling of each name that is sought."""

    def get(self, name: str, built_in: Any = None) -> Any:
        return self.setdefault(name, built_in)


class Tuner:
    def __init__(self, backend: Backend, time_s: Callable[[Callable[[], None]], float]) -> None:
        self._runtime, self._time_s = runtime_of(backend), time_s
        self.table = TilingTable()  # It has only the tilings that beat the built-in ones.
        self.reports: dict[str, Any] = {}

    def tune(self, loads: Sequence[Workload]) -> None:
        """Tunes every tiling that these workloads use."""
        asked = TilingTable(_Asked(), _Asked())
        expected = [self._result(asked, load) for load in loads]
        for name, attention in asked.attention.items():
            self._search(name, attention, self.table.attention, loads, expected)
        for name, product in asked.products.items():
            self._search(name, product, self.table.products, loads, expected)

    def _search(
        self,
        name: str,
        built_in: _Tiling,
        entries: dict[str, _Tiling],
        loads: Sequence[Workload],
        expected: Sequence[Tensor],
    ) -> None:
        best, rejected = built_in, {}
        best_s = built_in_s = self._mean_s(loads)
        for field in built_in.__struct_fields__:
            if field == "depth" and name.startswith("quantized"):  # The weights' packing sets it.
                continue
            for value in _neighbours(CHOICES[field], getattr(best, field)):
                entries[name] = candidate = replace(best, **{field: value})
                if fault := self._fault(loads, expected):
                    rejected[str(candidate)] = fault
                elif (time_s := self._mean_s(loads)) < best_s * (1 - _LEAST_GAIN):
                    best, best_s = candidate, time_s
        entries[name] = best
        if best == built_in:
            del entries[name]
        times = {"built_in_s": built_in_s, "tuned_s": best_s}
        self.reports[name] = {"tiling": asdict(best), **times, "rejected": rejected}

    def _fault(self, loads: Sequence[Workload], expected: Sequence[Tensor]) -> str | None:
        """Says why the table's candidate cannot be used, or returns None if it can."""
        for load, theirs in zip(loads, expected, strict=True):
            try:
                ours = self._result(self.table, load)
            except triton.TritonError as error:  # For one, it may not fit in shared memory.
                return f"{type(error).__name__}: {error}"
            distance = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
            if not distance < _ROUNDING:
                return f"its results are {distance:.3f} from the built-in tiling's"
        return None

    def _result(self, table: TilingTable, load: Workload) -> Tensor:
        load.out.fill_(torch.nan)  # An output that is not written must not pass for the last one.
        with self._using(table):
            load.run()
        return load.out.flatten(1).to(torch.float32, copy=True)

    def _mean_s(self, loads: Sequence[Workload]) -> float:
        with self._using(self.table):
            return statistics.geometric_mean(self._time_s(load.run) for load in loads)

    def _using(self, table: TilingTable) -> Any:
        tilings = dataclasses.replace(self._runtime.tilings, table=table)
        return replaced(self._runtime, "tilings", tilings)


def _neighbours(choices: Sequence[int], value: int) -> list[int]:
    at = choices.index(value)
    return [choices[other] for other in (at - 1, at + 1) if 0 <= other < len(choices)]


def _jobs(backend: Backend, shapes: Shapes) -> Iterator[_Job]:
    """The most important come first. Some rows end within a tile and a turn, as real ones do."""
    part, prompt, model = functools.partial, shapes.prompt_tokens, shapes.model
    rows, cached, _ = shapes.timed_attention[0]
    decode = ([(cached, 1)] * rows, workloads.one_long_row(shapes), [(cached // 2, 1)])
    prompts = ([(0, prompt)], [(prompt + 5, prompt // 8 + 9), (0, prompt // 4 + 7)])
    layer = workloads.attention_layer(shapes)
    for dtype in (None, "float8_e4m3fn"):
        for steps in (decode, prompts):
            yield [part(workloads.attention, backend, layer, step, dtype) for step in steps]
    sublayers = [(each, of.hidden_size) for of in shapes.architectures for each in of.sublayers]
    if moes := [(each, hidden) for each, hidden in sublayers if isinstance(each, MoeSpec)]:
        for counts in ((8, max(shapes.timed_rows)), (prompt // 4 + 7, prompt)):
            yield [part(workloads.experts, backend, *moes[-1], count) for count in counts]
    for latent in (each for each, _ in sublayers if isinstance(each, MlaSpec) and not each.top_k):
        for steps in (decode, prompts):
            yield [part(workloads.latent_attention, backend, latent, step) for step in steps]
    # Both matrices are too large for the L2 cache, and the second has few columns to share out.
    sizes = ((model.vocab_size // 4, model.hidden_size), (model.hidden_size, 8 * model.hidden_size))
    for scheme, count in shapes.timed_quantized:
        yield [part(workloads.linear, backend, scheme, count, *size) for size in sizes]


def tune(shapes: Shapes) -> dict[str, Any]:
    """A rehearsal tunes one tiling, and saves it where no worker looks."""
    runtime = Interpreter() if is_interpreted() else GpuRuntime()
    with replaced(runtime, "tuned_tilings", TilingTable):  # The saved file may be a damaged one.
        backend = triton_backend(BackendOptions(getattr(torch, shapes.model.dtype)), runtime)
    tuner = Tuner(backend, Timer(runtime, max(1, shapes.repeats // 4)).replayed_s)
    torch.manual_seed(0)
    jobs = [*_jobs(backend, shapes)]
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(runtime, GpuRuntime):
            gpu, path = runtime.gpu_name, table_path(runtime.gpu_name)
        else:
            gpu, path, jobs = "interpreter", Path(scratch, "tilings.json"), [jobs[0][-1:]]
        for job in jobs:
            tuner.tune([make() for make in job])
            # What has been found is kept, even if the part then runs out of time.
            save_table(path, tuner.table, gpu, triton.__version__)
    return {"file": str(path), "tilings": tuner.reports}
