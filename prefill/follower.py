"""A prefill worker's further rank: it runs its part of each step, and packs its own frames."""

import functools

from engine.followers import Follower
from engine.messages import Message
from engine.plan import StepPlan
from engine.rank import Rank
from engine.runner import Sampled
from engine.settings import WorkerSettings
from kvtransfer.outlet import Outlet, PackOrder
from kvtransfer.pool.dock import Dock, DockOrder, DockOutcome
from kvtransfer.protocol import Read
from prefill.worker import PrefillWorker


class PrefillFollower(Follower):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, PackOrder | Read | DockOrder)
        self._outlet = Outlet(self)
        self._dock = Dock(self) if settings.kv_pool else None

    def close(self) -> None:
        if self._dock:
            self._dock.close()
        self._outlet.close()
        super().close()

    def _step(self, plan: StepPlan) -> Sampled:
        return self.runner.start(plan)

    def _obey(self, peer: bytes, message: Message) -> None:
        if isinstance(message, PackOrder):
            self._outlet.pack(message, functools.partial(self.send, peer))
        elif isinstance(message, Read):
            self._outlet.serve(peer, message)
        elif isinstance(message, DockOrder) and self._dock:
            answer = functools.partial(DockOutcome, message.ticket)
            self._dock.carry_out(message.order, lambda outcome: self.send(peer, answer(outcome)))


def start_rank(settings: WorkerSettings) -> Rank:
    return (PrefillFollower if settings.engine.shard.rank else PrefillWorker)(settings)
