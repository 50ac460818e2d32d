"""A prefill worker's further rank: it runs its part of each step, and packs its own frames."""

import functools

from engine.followers import Follower
from engine.messages import Message
from engine.plan import StepPlan
from engine.rank import Rank
from engine.runner import Sampled
from engine.settings import WorkerSettings
from kvtransfer.outlet import Outlet, PackOrder
from kvtransfer.protocol import Read
from prefill.worker import PrefillWorker


class PrefillFollower(Follower):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, PackOrder | Read)
        self._outlet = Outlet(self)

    def close(self) -> None:
        self._outlet.close()
        super().close()

    def _step(self, plan: StepPlan) -> Sampled:
        return self.runner.start(plan)

    def _obey(self, peer: bytes, message: Message) -> None:
        if isinstance(message, PackOrder):
            self._outlet.pack(message, functools.partial(self.send, peer))
        elif isinstance(message, Read):
            self._outlet.serve(peer, message)


def start_rank(settings: WorkerSettings) -> Rank:
    return (PrefillFollower if settings.engine.shard.rank else PrefillWorker)(settings)
