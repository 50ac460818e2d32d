"""Dispatch and combine: takes tokens to the ranks that hold their experts, and results back.

Each of a token's choices comes back on its own, and the token's rank adds them up. Adding some of
them on the way would save traffic, but the sum would then depend on where the experts are.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.distributed.group import Group

NO_SLOT = -1


class Buffers:
    """A rank's working memory for all of its divided layers, by the names in `DispatchSizes`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._made: dict[str, list[Tensor]] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        """Another role's steps may outgrow a buffer. It is kept, as a graph may still use it."""
        made, size = self._made.setdefault(name, []), math.prod(shape)
        if not made or len(made[-1]) < size:
            made.append(torch.empty(size, dtype=self._dtype, device=self._device))
        return made[-1][:size].view(shape)

    @property
    def size_bytes(self) -> int:
        return sum(buffer.nbytes for made in self._made.values() for buffer in made)


class Delivery(NamedTuple):
    """Work for this rank's experts."""

    x: Tensor  # [rows, width]
    ids: Tensor  # [rows, choices] int32: each is an index among this rank's slots, or NO_SLOT.
    # It takes the [rows, choices, width] outputs back to the ranks that the tokens came from.
    combine: Callable[[Tensor], None]


class Dispatcher(Protocol):
    """The seam for an all-to-all library such as DeepEP. Every rank makes the same calls."""

    def dispatch(self, results: Tensor, x: Tensor, slots: Tensor) -> Iterator[Delivery]:
        """Sends each of x's rows to the [tokens, chosen] `slots`, which are the whole replica's.

        The caller combines each delivery before it takes the next. After the last, the
        [tokens, chosen, width] `results` have every choice's output.
        """


class ExactDispatcher:
    """Sends only the rows that are needed. It reads their counts, so it waits for the device.

    Ranks may have any number of tokens, and none. If one would send or get more than `most_rows`,
    all take several rounds, so no routing can exhaust the memory.
    """

    def __init__(self, group: Group, buffers: Buffers, slots_per_rank: int, most_rows: int) -> None:
        self._group, self._buffers = group, buffers
        self._slots_per_rank, self._most_rows = slots_per_rank, most_rows

    def dispatch(self, results: Tensor, x: Tensor, slots: Tensor) -> Iterator[Delivery]:
        group, chosen, slots = self._group, slots.shape[1], slots.flatten()
        own_counts = slots.new_zeros(1, group.size * self._slots_per_rank)
        own_counts[0].index_add_(0, slots, torch.ones_like(slots))
        counts = slots.new_empty(group.size, own_counts.shape[1])
        group.all_gather(counts, own_counts)
        counts = counts.view(group.size, group.size, -1)  # By sender, receiver and slot.
        traffic = counts.sum(2).cpu()
        sent, received = traffic[group.rank].tolist(), traffic[:, group.rank].tolist()
        # Rows travel in the order of their slots, so the counts tell each arrival's slot.
        order = slots.argsort(stable=True)
        ids = torch.repeat_interleave(counts[:, group.rank].flatten(), output_size=sum(received))
        ids = (ids % self._slots_per_rank).int()
        rounds = self._count_rounds(int(max(traffic.sum(0).max(), traffic.sum(1).max())))
        for turn in range(rounds):
            leaving, arriving = (
                _share(order, sent, turn, rounds),
                _share(ids, received, turn, rounds),
            )
            yield self._deliver(results.flatten(0, 1), x, chosen, leaving, arriving)

    def _count_rounds(self, rows: int) -> int:
        if rows <= self._most_rows:
            return min(rows, 1)
        # Each rank's share of a round may be rounded up by a row.
        return math.ceil(rows / (self._most_rows - self._group.size))

    def _deliver(
        self, results: Tensor, x: Tensor, chosen: int, leaving: list[Tensor], arriving: list[Tensor]
    ) -> Delivery:
        sent, received = [len(part) for part in leaving], [len(part) for part in arriving]
        choices, take, width = torch.cat(leaving), self._buffers.take, x.shape[1]
        staged, inputs = take("outputs", len(choices), width), take("inputs", sum(received), width)
        torch.index_select(x, 0, choices // chosen, out=staged)
        self._group.all_to_all(inputs, staged, received, sent)

        def combine(outputs: Tensor) -> None:
            returned = take("inputs", len(choices), width)
            self._group.all_to_all(returned, outputs.flatten(0, 1), sent, received)
            results.index_copy_(0, choices, returned)

        return Delivery(inputs, torch.cat(arriving)[:, None], combine)


def _share(values: Tensor, sizes: list[int], turn: int, rounds: int) -> list[Tensor]:
    """`values` has a run of each size. Returns one round's part of every run."""
    starts = itertools.accumulate(sizes, initial=0)
    return [
        values[start + size * turn // rounds : start + size * (turn + 1) // rounds]
        for start, size in zip(starts, sizes, strict=False)
    ]


class StaticDispatcher:
    """Has shapes that follow from the step's size alone, so a GPU's graph can hold it.

    All ranks must have equally many tokens. A choice may be NO_SLOT, and its result is then 0.
    Every rank gets every token, and returns a row for every choice, whether it computed it or not.
    """

    def __init__(self, group: Group, buffers: Buffers, slots_per_rank: int) -> None:
        self._group, self._buffers, self._slots_per_rank = group, buffers, slots_per_rank

    def dispatch(self, results: Tensor, x: Tensor, slots: Tensor) -> Iterator[Delivery]:
        group, take, size = self._group, self._buffers.take, self._slots_per_rank
        (tokens, chosen), width = slots.shape, x.shape[1]
        inputs = take("inputs", group.size * tokens, width)
        all_slots = slots.new_empty(group.size * tokens, chosen)
        group.all_gather(inputs, x)
        group.all_gather(all_slots, slots)
        ids = all_slots - group.rank * size
        ids.masked_fill_((ids < 0) | (ids >= size), NO_SLOT)

        def combine(outputs: Tensor) -> None:
            returned = take("inputs", group.size * tokens * chosen, width)
            group.all_to_all(returned, outputs.flatten(0, 1))
            holders = slots.flatten().clamp(min=0) // size
            rows = holders * len(holders) + torch.arange(len(holders), device=slots.device)
            torch.index_select(returned, 0, rows, out=results.flatten(0, 1))
            results.masked_fill_((slots == NO_SLOT)[..., None], 0)

        yield Delivery(inputs, ids, combine)
