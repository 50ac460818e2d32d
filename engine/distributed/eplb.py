"""Expert-parallel load balancing: counts the experts' tokens, and moves experts between steps.

Every rank runs the same steps and reads the same sums, so all do the same thing before the same
step. There is no thread that could end unnoticed, and no message that could be lost.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.runtime import Runtime, Wait
from engine.config import EplbConfig
from engine.distributed.expert_shard import ExpertShard
from engine.distributed.group import Group
from engine.distributed.placement import Placement, balanced_placement, placement_problem

log = logging.getLogger(__name__)

# It is given a layer's placement, each expert's tokens, and the number of ranks.
Policy = Callable[[Placement, Sequence[int], int], Placement]


class _Reading(NamedTuple):
    """The replica's counts of some steps, on their way to the host."""

    counts: Tensor
    wait: Wait
    starts_rebalance: bool


class Eplb:
    def __init__(self, config: EplbConfig, group: Group) -> None:
        self._config, self._group = config, group
        self.policy: Policy = balanced_placement
        self.rebalances = 0  # It counts those that moved an expert.
        self.imbalance: float | None = None
        # Each has the choices of this rank's tokens by expert, and then by the rank that got them.
        self._counts: dict[ExpertShard, Tensor] = {}
        self._reading: _Reading | None = None
        # Counts are read at every rebalance, so a longer window is made of several readings.
        self._window: deque[Tensor] = deque(
            maxlen=math.ceil(config.window_size / config.step_interval)
        )
        self._waiting: deque[tuple[ExpertShard, list[int]]] = deque()
        self._has_moved = False

    def add_layer(self, shard: ExpertShard) -> None:
        size = shard.spec.count + self._group.size
        self._counts[shard] = torch.zeros(size, dtype=torch.int64, device=self._group.device)

    def count(self, shard: ExpertShard, ids: Tensor, slots: Tensor) -> None:
        """Takes some tokens' experts, and the slots that they go to. NO_SLOT adds no load."""
        counts, is_sent = self._counts[shard], (slots >= 0).flatten().long()
        holders = slots.clamp(min=0) // shard.spec.slots_per_rank
        counts.index_add_(0, ids.flatten(), is_sent)
        counts[shard.spec.count :].index_add_(0, holders.flatten(), is_sent)

    def clear_counts(self) -> None:
        for counts in self._counts.values():
            counts.zero_()

    def before_step(self, steps_done: int, runtime: Runtime) -> None:
        if self._reading:  # It was queued before the last step, so a GPU is not left idle.
            self._take(self._reading)
            self._reading = None
        if self._waiting:
            self._rebalance_layer(*self._waiting.popleft())
        steps_left = -steps_done % self._config.step_interval
        if steps_done and steps_left % self._config.window_size == 0:
            self._reading = _Reading(
                self._sum_counts(runtime), runtime.record_event(), not steps_left
            )

    def _sum_counts(self, runtime: Runtime) -> Tensor:
        total = torch.cat(list(self._counts.values()))
        self.clear_counts()
        self._group.all_reduce(total)
        return runtime.download(total)

    def _take(self, reading: _Reading) -> None:
        reading.wait()
        self._window.append(reading.counts)
        layers = torch.stack(list(self._window)).sum(0).split([*map(len, self._counts.values())])
        ranks = self._group.size
        by_rank = torch.stack([layer[-ranks:] for layer in layers])
        if total := int(by_rank.sum()):
            # Each layer waits for its own busiest rank.
            self.imbalance = ranks * int(by_rank.amax(1).sum()) / total
        if reading.starts_rebalance and not self._waiting:
            loads = (layer[:-ranks].tolist() for layer in layers)
            self._waiting.extend(zip(self._counts, loads, strict=True))

    def _rebalance_layer(self, shard: ExpertShard, loads: list[int]) -> None:
        placement = self.policy(shard.placement, loads, self._group.size)
        if problem := placement_problem(placement, len(loads), len(shard.placement)):
            log.warning("a layer keeps its experts, as its new placement is wrong: %s", problem)
        elif placement != shard.placement:
            shard.move_to(placement)
            self._has_moved = True
        if self._has_moved and not self._waiting:
            self.rebalances, self._has_moved = self.rebalances + 1, False
            if self._group.rank == 0:
                log.info("rebalanced the experts, at a load imbalance of %.2f", self.imbalance or 1)
