"""Divides a step's rows between a prefill option and the backend's usual kernels.

Which rows are long is known only as a step runs, so this belongs inside a `runtime.host_call`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import Batch
from engine.backends.reference.attention import rows_of


class StepRow(NamedTuple):
    number: int
    tokens: slice  # This is where its tokens lie among the step's.
    positions: range


def long_rows(
    batch: Batch,
    is_long: Callable[[range], bool],
    usual: Callable[..., None],
    out: Tensor,
    *inputs: Tensor,
) -> list[StepRow]:
    """Returns the long rows, and calls usual(out, *inputs, batch) as if the others were the step.

    `is_long` is given a row's positions. `out` and `inputs` have an entry for each token.
    """
    long: list[StepRow] = []
    short: list[StepRow] = []
    for number, tokens, first in rows_of(batch):
        row = StepRow(number, tokens, range(first, first + tokens.stop - tokens.start))
        (long if is_long(row.positions) else short).append(row)
    if not long:
        usual(out, *inputs, batch)
    elif short:
        spans = (range(row.tokens.start, row.tokens.stop) for row in short)
        kept = torch.tensor([*itertools.chain(*spans)], device=out.device)
        part = out.new_empty(len(kept), *out.shape[1:])
        usual(part, *(each[kept] for each in inputs), _batch_of(batch, short, kept))
        out[kept] = part
    return long


def _batch_of(batch: Batch, rows: Sequence[StepRow], tokens: Tensor) -> Batch:
    numbers = tokens.new_tensor([row.number for row in rows])
    starts = itertools.accumulate((len(row.positions) for row in rows), initial=0)
    return dataclasses.replace(
        batch,
        positions=batch.positions[tokens],
        slots=batch.slots[tokens],
        query_starts=batch.query_starts.new_tensor([*starts]),
        lengths=batch.lengths[numbers],
        block_tables=batch.block_tables[numbers],
        states=None if batch.states is None else batch.states[numbers],
        first_states=None if batch.first_states is None else batch.first_states[numbers],
        saved_states=None if batch.saved_states is None else batch.saved_states[tokens],
        decode_rows=sum(row.number < batch.decode_rows for row in rows),
    )
