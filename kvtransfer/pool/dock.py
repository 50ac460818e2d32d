"""Where blocks pass between a prefill rank and the pool. It carries out orders off the loop."""

import functools
import logging
import queue
from collections.abc import Callable

from engine.blocks import SCRATCH_BLOCK
from engine.errands import Errands
from engine.followers import Ticketed
from engine.rank import Rank
from kvtransfer.pool.block_copier import BlockCopier
from kvtransfer.pool.courier_link import CourierLink
from kvtransfer.pool.orders import CopyIn, CopyOut, Order, Outcome, Probe, Put
from kvtransfer.pool.shape import PoolShape

log = logging.getLogger(__name__)


class DockOrder(Ticketed, frozen=True):
    order: Order


class DockOutcome(Ticketed, frozen=True):
    outcome: Outcome


class Dock:
    def __init__(self, rank: Rank) -> None:
        self._copies, self._shape = rank.copies, PoolShape(rank.settings)
        self._link = CourierLink(rank.settings, self._shape)
        self._calls = Errands("pool", rank.mailbox, may_wait=True)
        self._copier = BlockCopier(
            rank.runner, rank.settings.engine, self._shape, self._link.buffer
        )
        rank.runner.streams.mark()()  # The cache's first fill is on the steps' stream.
        self._copier.copy_out((SCRATCH_BLOCK,))  # So that no request waits for Triton.
        self._copier.copy_in((SCRATCH_BLOCK,))
        # A worker connects before it serves, so that its first request can use the pool.
        first: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._calls.submit(lambda: first.put(self._link.call(Probe())), lambda _: None)
        if (outcome := first.get()).trouble:
            log.warning("starting without the pool: %s", outcome.detail)
        self.started_connected = not outcome.trouble

    def carry_out(self, order: Order, then: Callable[[Outcome], None]) -> None:
        if isinstance(order, CopyOut | Put) and not self._shape.publishes:
            self._calls.submit(Outcome, then)
        elif isinstance(order, CopyIn | CopyOut):
            copy = self._copier.copy_in if isinstance(order, CopyIn) else self._copier.copy_out
            self._copies.submit(functools.partial(copy, order.blocks), lambda _: then(Outcome()))
        else:
            self._calls.submit(functools.partial(self._link.call, order), then)

    def close(self) -> None:
        self._calls.submit(self._link.close, lambda _: None)
        self._calls.close()
