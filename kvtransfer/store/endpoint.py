"""Where blocks pass between a prefill rank and the pool. It carries out orders off the loop."""

import functools
import logging
import queue
from collections.abc import Callable

from engine.scheduling.block_pool import SCRATCH_BLOCK
from engine.worker.followers import Ticketed
from engine.worker.rank import Rank
from engine.worker.serial_executor import SerialExecutor
from kvtransfer.store.block_copier import BlockCopier
from kvtransfer.store.client_handle import ClientHandle
from kvtransfer.store.layout import StoreLayout
from kvtransfer.store.ops import CopyIn, CopyOut, Order, Outcome, Probe, Put

log = logging.getLogger(__name__)


class StoreOrder(Ticketed, frozen=True):
    order: Order


class StoreOutcome(Ticketed, frozen=True):
    outcome: Outcome


class StoreEndpoint:
    def __init__(self, rank: Rank) -> None:
        self._copies, self._shape = rank.copies, StoreLayout(rank.settings)
        self._link = ClientHandle(rank.settings, self._shape)
        self._calls = SerialExecutor("pool", rank.loop_queue, may_wait=True)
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
