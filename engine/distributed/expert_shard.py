"""One rank's experts of one layer: their weights, and where all of the layer's experts are."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import ExpertWork
from engine.backends.base import Backend
from engine.distributed.dispatch import Buffers, Delivery
from engine.distributed.group import Group
from engine.distributed.placement import (
    Move,
    Placement,
    first_placement,
    plan_moves,
    slots_by_expert,
)
from engine.models.spec import MoeSpec


class ExpertStack(NamedTuple):
    """One matrix of each expert that a rank holds."""

    matrices: Any
    biases: Tensor | None  # [experts, outputs] float32


def first_experts(spec: MoeSpec, group: Group) -> Placement:
    """Returns the experts that this rank loads."""
    size = spec.slots_per_rank
    return first_placement(spec.count, group.size * size)[group.rank * size :][:size]


class ExpertShard:
    def __init__(
        self,
        spec: MoeSpec,
        backend: Backend,
        group: Group,
        gate_up: ExpertStack,
        down: ExpertStack,
        scales: Tensor | None,
    ) -> None:
        """`scales` has a factor for every expert's routing weight. They apply at a token's rank."""
        self.spec, self.backend, self._group = spec, backend, group
        self._gate_up, self._down, self._scales = gate_up, down, scales
        self.placement = first_placement(spec.count, group.size * spec.slots_per_rank)
        self._table = self._upload_table()  # Graphs hold its address, so it changes in place.

    def choose_slots(self, ids: Tensor, turns: Tensor) -> Tensor:
        """Picks a copy of each of the [tokens, chosen] experts. Tokens take the copies in turn."""
        count = self.spec.count
        starts, copies, slots = self._table.split([count, count, len(self.placement)])
        ids = ids.long()
        return torch.take(slots, starts.take(ids) + turns[:, None] % copies.take(ids))

    def compute(self, delivery: Delivery, buffers: Buffers) -> Tensor:
        """Returns the [rows, choices, width] outputs of this rank's experts."""
        expert, choices = self.spec.expert, delivery.ids.shape
        work = ExpertWork(
            buffers.take("gate_up", *choices, expert.activation.inputs * expert.inner_size),
            buffers.take("gated", *choices, expert.inner_size),
            buffers.take("outputs", *choices, delivery.x.shape[1]),
            activation=expert.activation,
            gate_up_bias=self._gate_up.biases,
            down_bias=self._down.biases,
        )
        if len(delivery.x):
            stacks = self._gate_up.matrices, self._down.matrices
            self.backend.matmul.run_choices(delivery.x, stacks, delivery.ids, work)
        return work.outputs

    def add_results(self, out: Tensor, results: Tensor, ids: Tensor, weights: Tensor) -> None:
        """Adds each token's results up in the order of its choices, wherever they were computed."""
        if self._scales is not None:
            weights = weights * self._scales.take(ids.long())
        if len(results):
            self.backend.ops.sum_choices(out, results, weights)

    def move_to(self, placement: Placement) -> None:
        """Every rank calls this between the same two steps. On a GPU, the copies are only queued.

        No slot is written until all have arrived, because its expert may have yet to be sent.
        """
        arrived: list[tuple[int, Tensor]] = []
        for moves in plan_moves(self.placement, placement, self._group.size):
            arrived += self._exchange(moves)
        for index, data in arrived:
            parts = self._memory(index)
            for part, new in zip(parts, data.split([part.numel() for part in parts]), strict=True):
                part.copy_(new.view(part.shape))
        self.placement = placement
        self._table.copy_(self._upload_table())

    def _exchange(self, moves: Sequence[Move]) -> list[tuple[int, Tensor]]:
        """Returns the expert that this rank gets in one round, if any, with its slot's index."""
        group, size = self._group, self.spec.slots_per_rank
        expert_bytes = sum(part.numel() for part in self._memory(0))
        leaving = torch.empty(0, dtype=torch.uint8, device=group.device)
        sent, received, indices = [0] * group.size, [0] * group.size, []
        for move in moves:
            if move.source // size == group.rank:
                leaving = torch.cat([part.flatten() for part in self._memory(move.source % size)])
                sent[move.to // size] = expert_bytes
            if move.to // size == group.rank:
                received[move.source // size] = expert_bytes
                indices.append(move.to % size)
        group.all_to_all(arriving := leaving.new_empty(sum(received)), leaving, received, sent)
        return [(index, arriving) for index in indices]

    def _memory(self, index: int) -> list[Tensor]:
        """Returns the bytes of all that a slot holds: codes, scales, zero points and biases."""
        parts = []
        for matrices, biases in (self._gate_up, self._down):
            parts += self.backend.matmul.matrix_memory(matrices, index)
            if biases is not None:
                parts.append(biases[index])
        return [part.view(torch.uint8) for part in parts]

    def _upload_table(self) -> Tensor:
        """It has where each expert's slots start in a list, how many they are, and that list."""
        slots = slots_by_expert(self.placement)
        copies = [len(each) for each in slots]
        starts = itertools.accumulate(copies[:-1], initial=0)
        table = [*starts, *copies, *itertools.chain.from_iterable(slots)]
        return self.backend.runtime.upload(table, torch.int32)
