"""How steps are cut into programs at an H100's size. Only the plan's kernel runs."""

import dataclasses
import itertools

import pytest
import torch

from engine.backends.arguments import Batch, LayerCache
from engine.backends.base import BackendOptions
from engine.backends.triton.backend import triton_backend
from engine.backends.triton.runtime import Interpreter
from engine.backends.triton.segments import PARTIAL_FLOATS
from engine.backends.triton.tiling import Tilings
from engine.config import EngineSettings
from engine.models.spec import KVSpec
from engine.protocol.messages import Capacity
from engine.runner.input_batch import InputBatch
from engine.scheduling.output import SchedulerOutput, scratch_row
from gpucheck.compile import GPUS
from gpucheck.paged import attention_options, ints
from gpucheck.shapes import REHEARSAL

PROCESSORS, KV_HEADS, HEAD_SIZE = 132, 8, 128


@dataclasses.dataclass
class Launch:
    programs: int
    options: dict
    parts: torch.Tensor  # The columns are as `load_part` returns them.

    @property
    def keys(self):
        return self.parts[:, 5] - self.parts[:, 4]


class Planner(Interpreter):
    def __init__(self):
        super().__init__(PROCESSORS)
        self.plans, self.launches = 0, []

    def run_kernel(self, kernel, grid, *arguments, **options):
        if kernel.__name__ == "plan_parts":
            self.plans += 1
            super().run_kernel(kernel, grid, *arguments, **options)
        elif kernel.__name__ == "paged_attention":
            counts, parts = arguments[4:6]
            self.launches.append(Launch(grid[0], options, parts.view(-1, 8)[: counts[0]].clone()))


def planned(rows, group=4, decode_rows=0, layers=1, batch_invariant=False):
    """`rows` have (cached, new) tokens, and may be up to 131,072 long."""
    device, unused = Planner(), torch.empty(0)
    options = BackendOptions(torch.bfloat16, batch_invariant=batch_invariant)
    attention = triton_backend(options, device).attention
    starts = ints(itertools.accumulate((new for _, new in rows), initial=0))
    tables = torch.empty(len(rows), 8192, device="meta")
    batch = Batch(*[unused] * 4, starts, ints(map(sum, rows)), tables, unused)
    batch = dataclasses.replace(batch, decode_rows=decode_rows)
    out = torch.empty(starts[-1], group * KV_HEADS * HEAD_SIZE, dtype=options.dtype, device="meta")
    cache = LayerCache(KVSpec(KV_HEADS, HEAD_SIZE, "bfloat16"), 16, unused, unused)
    for _ in range(layers):
        attention.paged_attention(out, out, cache, batch, attention_options(1))
    return device


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_few_tokens_a_row_fill_the_gpu_with_decodes_kernel(group, rows):
    launches = [planned([(4000, width)] * rows, group).launches for width in (1, 4, 8)]
    for (launch,) in launches:
        assert launch.options == launches[0][0].options
        assert len(launch.parts) * KV_HEADS >= PROCESSORS


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_one_long_row_does_not_hold_up_a_step(batch_invariant):
    rows = [(1023, 1)] * 64 + [(16_383, 1)] + [(1023, 1)] * 63
    (launch,) = planned(rows, batch_invariant=batch_invariant).launches
    assert launch.keys.sum() == sum(map(sum, rows))
    assert launch.keys.max() <= 512
    assert not (launch.parts[:, 4] % 128).any()


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("rows", [9, 256])
def test_the_longest_contexts_stay_within_the_workspace(rows, batch_invariant):
    (launch,) = planned([(131_071, 1)] * rows, batch_invariant=batch_invariant).launches
    (short,) = planned([(0, 1)] * rows, batch_invariant=batch_invariant).launches
    assert launch.programs == short.programs
    assert batch_invariant or launch.programs >= len(launch.parts) * KV_HEADS
    assert launch.keys.sum() == rows * 131_072
    slots = launch.parts[:, 6][launch.parts[:, 6] >= 0].tolist()
    assert slots == [*range(len(slots))]
    assert len(slots) * 4 * KV_HEADS * (HEAD_SIZE + 2) <= PARTIAL_FLOATS


def test_decode_rows_and_prompts_get_their_own_tiles_and_one_plan_for_all_layers():
    device = planned([(2000, 1)] * 128 + [(0, 800)], decode_rows=128, layers=3)
    assert (device.plans, len(device.launches)) == (2, 6)
    decode, prompt = device.launches[-2:]
    assert (decode.options["QUERIES"], prompt.options["QUERIES"]) == (16, 128)
    assert decode.parts[:, 0].unique().tolist() == [*range(128)]
    assert prompt.parts[:, 0].unique().tolist() == [128]


def test_a_prompt_is_cut_only_if_it_would_hold_up_the_step():
    (launch,) = planned([(0, 1024), (32_000, 32)]).launches
    is_cut = launch.parts[:, 6] >= 0
    assert launch.parts[is_cut, 0].unique().tolist() == [1]
    assert launch.keys.max() <= 2048


def test_a_step_with_prompts_counts_the_decode_rows_before_them():
    settings = EngineSettings(REHEARSAL.model, "triton", Capacity(4, 16, 4), 64, 64)
    inputs = InputBatch(settings, Interpreter())
    output = SchedulerOutput.of([scratch_row(tokens) for tokens in (1, 1, 20, 1)], 16)
    assert inputs.batch(inputs.fill(output.with_input(decode_only=False))).decode_rows == 2
    assert inputs.batch(inputs.fill(output)).decode_rows == 0  # A graph serves rows in any order.


@pytest.mark.parametrize(("capability", "columns"), [(80, 128), (86, 128), (90, 256)])
def test_experts_get_the_largest_tile_that_fits_for_a_prefill(capability, columns):
    shared_bytes = GPUS[capability][1]
    tilings = Tilings(shared_bytes)
    rows = tilings.expert_rows(128, 8 * 4096, 2, is_dense=True)
    tiling = tilings.experts(rows, 2)
    assert (rows, tiling.columns) == (128, columns)
    assert tiling.stages * (rows + columns) * tiling.depth * 2 <= shared_bytes
