"""The KV store's endpoint on a rank: it makes that rank's copies and calls, off the loop."""

import functools
import logging
import queue
from typing import get_args

from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from engine.worker.serial_executor import SerialExecutor
from kvtransfer.store.block_copier import BlockCopier
from kvtransfer.store.client_handle import ClientHandle
from kvtransfer.store.layout import StoreLayout
from kvtransfer.store.ops import CopyIn, CopyOut, Outcome, Probe, Put, StoreOp

log = logging.getLogger(__name__)


class StoreEndpoint(Endpoint):
    def __init__(self, rank: Rank) -> None:
        settings = rank.settings
        self._copies, self._layout = rank.copies, StoreLayout(settings)
        self._client = ClientHandle(settings, self._layout)
        self._calls = SerialExecutor("store", rank.loop_queue, may_wait=True)
        self._copier = BlockCopier(rank.runner, settings.engine, self._layout, self._client.buffer)
        rank.runner.runtime.record_event()()  # The cache's first fill is on the steps' stream.
        if self._layout.has_kv:  # These compile, so no request waits for Triton.
            self._copier.copy_out((SCRATCH_BLOCK,))
            self._copier.copy_in((SCRATCH_BLOCK,))
        # A worker connects before it serves, so that its first request can use the store.
        first: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._calls.submit(lambda: first.put(self._client.call(Probe())))
        if (outcome := first.get()).error_kind:
            log.warning("starting without the pool: %s", outcome.detail)
        self.started_connected = not outcome.error_kind

    @property
    def operations(self) -> Operations:
        return dict.fromkeys(get_args(StoreOp), self._carry_out)

    def close(self) -> None:
        self._calls.submit(self._client.close)
        self._calls.close()

    def _carry_out(self, op: StoreOp, reply: Reply) -> None:
        if isinstance(op, CopyOut | Put) and not self._layout.publishes:
            reply(Outcome())
        elif isinstance(op, CopyIn | CopyOut):
            copy = self._copier.copy_in if isinstance(op, CopyIn) else self._copier.copy_out
            self._copies.submit(functools.partial(copy, op.blocks), lambda _: reply(Outcome()))
        else:
            self._calls.submit(functools.partial(self._client.call, op), reply)
