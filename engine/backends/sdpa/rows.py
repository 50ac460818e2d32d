"""Divides a step's rows between SDPA and the backend's own kernel, and finds the rows' slots."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import Batch
from engine.backends.runtime import Runtime


class LongRow(NamedTuple):
    tokens: slice  # This is where its tokens lie among the step's.
    context: int  # Its tokens attend to so many positions, which end with their own.
    slots: Tensor  # The context's slots, of which the last is repeated as padding.


class ShortRows(NamedTuple):
    tokens: Tensor  # This has the index of each of their tokens among the step's.
    batch: Batch  # It holds what attention reads of them, as if they were the whole step.


class RowSplit(NamedTuple):
    long: list[LongRow]
    short: ShortRows | None  # It is None unless the step has rows of both kinds.


@dataclasses.dataclass(frozen=True)
class RowSplitter:
    runtime: Runtime
    least_tokens: int  # A row is long if it has at least so many new tokens.
    multiple: int  # The slots of a long row are padded to a multiple of this.

    def padded(self, tokens: int) -> int:
        return tokens + -tokens % self.multiple

    def split(self, batch: Batch, block_size: int, window: int | None) -> RowSplit:
        """It reads the rows' lengths on the host, so with a GPU it waits for the queued work."""
        long, short = [], {}
        spans = itertools.pairwise(batch.query_starts.tolist())
        lengths = batch.lengths.tolist()
        for row, ((start, end), length) in enumerate(zip(spans, lengths, strict=True)):
            if end - start < self.least_tokens:
                short[row] = range(start, end)
                continue
            context = min(length, end - start + window - 1) if window else length
            slots = self._slots(batch.block_tables[row], block_size, length - context, length)
            long.append(LongRow(slice(start, end), context, slots))
        if not (long and short):
            return RowSplit(long, None)
        return RowSplit(long, self._short_rows(batch, [*short], [*short.values()]))

    def _slots(self, table: Tensor, block_size: int, start: int, end: int) -> Tensor:
        """Padding repeats a written slot, since others may hold NaN, which no mask would hide."""
        stop = start + self.padded(end - start)
        positions = torch.arange(start, stop, dtype=torch.int32, device=table.device)
        positions.clamp_(max=end - 1)
        return table.index_select(0, positions // block_size) * block_size + positions % block_size

    def _short_rows(self, batch: Batch, numbers: list[int], spans: Sequence[range]) -> ShortRows:
        rows = self.runtime.upload(numbers, torch.int64)
        tokens = self.runtime.upload([*itertools.chain(*spans)], torch.int64)
        starts = [*itertools.accumulate(map(len, spans), initial=0)]
        own = Batch(
            token_ids=batch.token_ids[:0],
            feed_rows=batch.feed_rows[:0],
            logit_tokens=batch.logit_tokens[:0],
            positions=batch.positions.index_select(0, tokens),
            slots=batch.slots.index_select(0, tokens),
            query_starts=self.runtime.upload(starts, torch.int32),
            lengths=batch.lengths.index_select(0, rows),
            block_tables=batch.block_tables.index_select(0, rows),
            has_prompts=batch.has_prompts,
            decode_rows=sum(row < batch.decode_rows for row in numbers),
        )
        return ShortRows(tokens, own)
