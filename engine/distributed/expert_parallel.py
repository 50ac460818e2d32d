"""A rank's part in expert parallelism. The model's layers and its runner share one of these.

The TP ranks of a group hold the same tokens. Each dispatches its own slice of them and adds nothing
to the other rows, so the all-reduce that follows every MLP puts the slices together.
"""

import functools
import math

import torch
from torch import Tensor

from engine.backends.base import Backend
from engine.config import EngineSettings
from engine.distributed.dispatch import (
    NO_SLOT,
    Buffers,
    Delivery,
    Dispatcher,
    ExactDispatcher,
    StaticDispatcher,
)
from engine.distributed.eplb import Eplb
from engine.distributed.expert_shard import ExpertShard
from engine.distributed.group import Group
from engine.models.divided_experts import dispatch_sizes, require_movable_experts
from engine.models.spec import MoeSpec
from engine.protocol.messages import Counters

_TURNS = 1 << 30  # A turn has to fit an int32.


class ExpertParallel:
    def __init__(self, settings: EngineSettings, group: Group) -> None:
        self.group, self._settings = group, settings
        self.eplb = None
        if config := settings.replica.eplb:
            require_movable_experts(settings.backend)
            self.eplb = Eplb(config, group)
        self.layers: list[ExpertShard] = []
        # Whether every rank's step has the same number of tokens, and is replayed from a graph.
        self.is_bucket = False
        self._live_tokens = self._steps = 0
        # A graph reads the step's live tokens and its first turn from here.
        self._on_device = torch.zeros(2, dtype=torch.int32, device=group.device)
        self._rows: dict[MoeSpec, int] = {}

    @property
    def _backend(self) -> Backend:
        return self.layers[0].backend

    @functools.cached_property
    def buffers(self) -> Buffers:
        return Buffers(self._backend.device, self._backend.activation_dtype)

    @functools.cached_property
    def pads_buckets(self) -> bool:
        """A GPU's graph holds fixed kernels. On a CPU, a replay runs a host call's code anew."""
        return self._backend.runtime.is_async

    def add_layer(self, shard: ExpertShard) -> None:
        self.layers.append(shard)
        if self.eplb:
            self.eplb.add_layer(shard)
        if shard.spec not in self._rows:
            self._reserve(shard)

    def before_step(self, live_tokens: int, is_bucket: bool) -> None:
        """Comes on the step thread of every rank, before each step and each capture.

        The step's tokens from `live_tokens` on are padding. A dummy step has no live ones.
        """
        self.is_bucket, self._live_tokens = is_bucket, live_tokens
        if not self.layers:
            return
        runtime = self._backend.runtime
        if self.eplb:
            self.eplb.before_step(self._steps, runtime)
        # Steps and groups start at different copies, or small steps would all use the first one.
        first_turn = (self._steps + self._settings.replica.group) % _TURNS
        self._on_device.copy_(runtime.upload([live_tokens, first_turn], torch.int32))
        self._steps += 1

    def report(self, counters: Counters) -> None:
        """Comes once a second, on the loop's thread."""
        if self.eplb:
            counters.expert_rebalances = self.eplb.rebalances
            counters.expert_load_imbalance = self.eplb.imbalance

    def run_experts(
        self, shard: ExpertShard, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, adds: bool
    ) -> None:
        """Is this rank's term of `Matmul.run_experts`. It must be made within a host call."""
        size = shard.spec.slots_per_rank
        if self.is_bucket and self.pads_buckets:
            own, is_skipped = self._padded_slice(len(x))
            # A replay may leave its padding out. Those rows then have whatever the memory held.
            ids, weights = (each[own].masked_fill(is_skipped, 0) for each in (ids, weights))
            slots = self._choose_slots(shard, ids, own).masked_fill(is_skipped, NO_SLOT)
            dispatcher: Dispatcher = StaticDispatcher(self.group, self.buffers, size)
        else:
            own = self._live_slice(len(x))
            ids, weights = ids[own], weights[own]
            slots = self._choose_slots(shard, ids, own)
            dispatcher = ExactDispatcher(self.group, self.buffers, size, self._rows[shard.spec])
        if self.eplb:
            self.eplb.count(shard, ids, slots)
        results = self.buffers.take("results", *slots.shape, x.shape[1])
        for delivery in dispatcher.dispatch(results, x[own], slots):
            delivery.combine(shard.compute(delivery, self.buffers))
        if not adds:
            out.zero_()
        shard.add_results(out[own], results, ids, weights)

    def _live_slice(self, tokens: int) -> slice:
        # The last layers may have only the tokens that sample.
        live, tp = min(tokens, self._live_tokens), self._settings.shard
        return slice(live * tp.rank // tp.ranks, live * (tp.rank + 1) // tp.ranks)

    def _padded_slice(self, tokens: int) -> tuple[slice, Tensor]:
        """Returns a slice that is equally long on every rank, and which of its rows to leave out.

        Those are the padding, and the tokens of other ranks that the last slices reach back over.
        """
        tp = self._settings.shard
        size = math.ceil(tokens / tp.ranks)
        first = min(tp.rank * size, tokens - size)
        rows = torch.arange(first, first + size, device=self.group.device)[:, None]
        return slice(first, first + size), (rows < tp.rank * size) | (rows >= self._on_device[0])

    def _choose_slots(self, shard: ExpertShard, ids: Tensor, own: slice) -> Tensor:
        if not self.eplb:  # Each expert stays in the slot of its own number.
            return ids
        turns = torch.arange(own.start, own.stop, device=ids.device) + self._on_device[1]
        return shard.choose_slots(ids, turns)

    def _reserve(self, shard: ExpertShard) -> None:
        """Takes all working memory now, so that the KV cache is sized from what is really left."""
        rows, values = dispatch_sizes(self._settings, shard.spec)
        self._rows[shard.spec] = rows
        for name, size in values.items():
            self.buffers.take(name, size)
        if self._backend.runtime.is_async:  # The warm-up's tokens may reach few of the ranks.
            x = self.buffers.take("inputs", rows, values["inputs"] // rows)
            ids = torch.full((rows, 1), NO_SLOT, dtype=torch.int32, device=x.device)
            for size in (1, rows):
                shard.compute(Delivery(x[:size], ids[:size], lambda outputs: None), self.buffers)
