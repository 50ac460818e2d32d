"""Launches an attention kernel over a step's segments, as kernels/segments.py describes them.

Every grid and every workspace here has a size that depends on shapes alone.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import Batch
from engine.backends.triton.kernels import segments
from engine.backends.triton.runtime import TritonRuntime
from engine.backends.triton.tiling import DECODE_TOKENS
from engine.backends.triton.tiling_table import AttentionTiling

# Partial results get this many floats, which is 32 MiB. If that is too few, parts get longer.
PARTIAL_FLOATS = 1 << 23
_MOST_LATER_PARTS = 4096
_LEAST_LIST_WORDS = 1 << 16  # Few steps need longer lists, so the warm-up's are seldom outgrown.
_PLANNED_TILES = 128  # The plan takes so many tiles at a time.
_NO_LIMIT = 1 << 30


class RowGroup(NamedTuple):
    """Rows that are launched together."""

    first: int
    rows: int
    tokens: int

    @property
    def is_decode(self) -> bool:
        return self.tokens <= DECODE_TOKENS * self.rows


def row_groups(batch: Batch, tokens: int) -> Iterator[RowGroup]:
    """Parts a step's decode rows from its prompts, unless one tiling suits them all."""
    rows, decoding = len(batch.lengths), batch.decode_rows
    others = RowGroup(decoding, rows - decoding, tokens - decoding)
    if decoding and not others.is_decode:
        yield from (RowGroup(0, decoding, decoding), others)
    else:
        yield RowGroup(0, rows, tokens)


class Work(NamedTuple):
    """All that a plan depends on beside the step's rows. Layers that agree in it share the plan."""

    tiling: AttentionTiling
    tile_tokens: int
    shares: int  # So many programs divide a part's heads.
    heads: int
    size: int  # A head's result is this wide.
    block_size: int
    window: int | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class _Plan:
    # Each step has tensor objects of its own, even where they are views of the same memory.
    lengths: Tensor
    query_starts: Tensor
    group: RowGroup
    partials: Tensor
    statistics: Tensor
    counts: Tensor
    parts: Tensor
    merges: Tensor
    programs: int
    most_merges: int

    def is_for(self, batch: Batch, group: RowGroup) -> bool:
        is_same_step = self.lengths is batch.lengths and self.query_starts is batch.query_starts
        return is_same_step and self.group == group


class Launch(NamedTuple):
    grid: tuple[int]
    arguments: tuple[Tensor | None, ...]  # These are the kernel's first.
    options: dict[str, Any]


class SegmentedAttention:
    """A step's first layer has its parts listed on the device, and the later ones use that list."""

    def __init__(self, runtime: TritonRuntime) -> None:
        self._runtime = runtime
        self._plans: dict[tuple[Work, bool], _Plan] = {}

    @contextlib.contextmanager
    def launching(
        self, out: Tensor, sinks: Tensor | None, batch: Batch, group: RowGroup, work: Work
    ) -> Iterator[Launch]:
        """Says how to launch an attention kernel, and then merges its parts into `out`."""
        plan, tiling = self._plans.get((work, group.is_decode)), work.tiling
        if plan is None or not plan.is_for(batch, group):
            plan = self._plans[work, group.is_decode] = self._plan(batch, group, work)
        outputs = (out, plan.partials, plan.statistics, sinks, plan.counts)
        folds = self._runtime.tilings.is_invariant
        options = {
            "BLOCK_SIZE": work.block_size,
            "QUERIES": tiling.queries,
            "KEYS": tiling.keys,
            "SEGMENT": tiling.segment if folds else None,
            "WIDEN": self._runtime.widens(out.dtype),
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
        }
        yield Launch((plan.programs,), (*outputs, plan.parts), options)
        if not plan.most_merges:
            return
        queries = 4 if folds else 2 if work.size <= 128 else 1
        tile_queries = work.heads * min(work.tile_tokens, cdiv(group.tokens, group.rows))
        self._runtime.launch(
            segments.merge_parts,
            (plan.most_merges, min(cdiv(tile_queries, queries), 64)),
            *outputs,
            plan.merges,
            work.heads,
            SIZE=work.size,
            QUERIES=queries,
            PARTS=1 if folds else 16,
            num_warps=4 if work.size <= 256 else 8,
        )

    def _plan(self, batch: Batch, group: RowGroup, work: Work) -> _Plan:
        runtime, segment = self._runtime, work.tiling.segment
        folds = runtime.tilings.is_invariant
        tiles = group.rows + (group.tokens - group.rows) // work.tile_tokens
        slots = PARTIAL_FLOATS // (work.heads * (work.size + 2))
        longest = min(batch.block_tables.shape[1] * work.block_size, work.top_k or _NO_LIMIT)
        if work.window:  # A window may begin within a segment.
            longest = min(longest, work.window + work.tile_tokens + segment)
        possible = tiles * (cdiv(longest, segment) - 1)
        wanted_parts = work.tiling.programs * runtime.processors // work.shares
        side_by_side = min(possible, wanted_parts)
        # With folds, a later part is one segment. So there are more, and programs take turns.
        later_parts = min(possible, slots, _MOST_LATER_PARTS) if folds else side_by_side
        # A prompt's partial results are large, so only a tile that would hold up the rest is cut.
        most_runs = _NO_LIMIT if group.is_decode else wanted_parts
        most_merges = min(tiles, later_parts)

        floats = runtime.workspace("partials", PARTIAL_FLOATS)
        statistics = floats[slots * work.heads * work.size :]
        # The sizes are multiples of four words, so that every list is aligned.
        sizes = [4, (tiles + later_parts) * segments.PART_WORDS.value]
        words = sum(sizes) + (most_merges + 1) * segments.MERGE_WORDS.value
        size = max(_LEAST_LIST_WORDS, next_power_of_2(words))
        lists = runtime.workspace(f"parts {work} {group.is_decode}", size, torch.int32)
        counts, parts, merges = lists.split([*sizes, size - sum(sizes)])
        runtime.launch(
            segments.plan_parts,
            (1,),
            *(counts, parts, merges, batch.query_starts, batch.lengths),
            *(group.first, group.rows, tiles, work.tile_tokens),
            *(work.window or _NO_LIMIT, work.top_k or _NO_LIMIT, segment),
            *(most_runs, later_parts, slots),
            FOLDS=folds,
            BLOCK=_PLANNED_TILES,
        )
        return _Plan(
            *(batch.lengths, batch.query_starts, group, floats, statistics, counts, parts, merges),
            programs=(tiles + side_by_side) * work.shares,
            most_merges=most_merges,
        )
