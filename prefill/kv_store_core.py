"""What a prefill worker with a shared pool decides: it joins its scheduler to the pool's client."""

from collections.abc import Callable
from typing import Protocol

from engine.protocol.messages import Message, Prefill
from engine.scheduling.output import SchedulerOutput
from kvtransfer.handoff.protocol import Fingerprint
from kvtransfer.store.client import FetchEnded, Found, Landed
from kvtransfer.store.ops import Order, Outcome
from prefill.core import PrefillCore, PrefillProcess
from prefill.kv_store_scheduler import PoolScheduler


class PoolProcess(PrefillProcess, Protocol):
    def order_pool(self, order: Order, then: Callable[[Outcome, float], None]) -> None:
        """Has every rank carry it out. `then` always comes, and is also given the time."""


class PoolRole(PrefillCore):
    _process: PoolProcess
    scheduler: PoolScheduler

    def __init__(self, process: PoolProcess, fingerprint: Fingerprint) -> None:
        super().__init__(process, fingerprint)
        self.scheduler = PoolScheduler(self._settings, self.pool, self.counters)

    def timed(self, plan: SchedulerOutput, elapsed_s: float) -> None:
        super().timed(plan, elapsed_s)
        self.scheduler.client.speeds.computed(plan.tokens, elapsed_s)

    def turn(self, now: float) -> None:
        self._use_pool(now)
        # Scheduling can start a fetch, and the end of one gives the scheduler work.
        super().turn(now)
        while self._use_pool(now):
            super().turn(now)

    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        super()._handle(peer, message, now)
        if isinstance(message, Prefill):
            self.scheduler.look_up(self.scheduler.waiting[message.key], now)

    def _use_pool(self, now: float) -> bool:
        """Returns whether anything happened."""
        client = self.scheduler.client
        for action in (actions := client.poll(now)):
            if isinstance(action, Found | Landed | FetchEnded):
                self.scheduler.hear(action)
            else:
                self._process.order_pool(action, client.finish)
        return bool(actions)
