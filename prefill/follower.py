"""A prefill worker's further rank: it runs its part of each step, and packs its own frames."""

import functools

from engine.config import WorkerSettings
from engine.protocol.messages import Message
from engine.runner.model_runner import Sampled
from engine.scheduling.output import SchedulerOutput
from engine.worker.followers import Follower
from engine.worker.rank import Rank
from kvtransfer.handoff.protocol import Read
from kvtransfer.handoff.send_endpoint import PackOrder, SendEndpoint
from kvtransfer.store.endpoint import StoreEndpoint, StoreOrder, StoreOutcome
from prefill.worker import PrefillWorker


class PrefillFollower(Follower):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, PackOrder | Read | StoreOrder)
        self._endpoint = SendEndpoint(self)
        self._store = StoreEndpoint(self) if settings.kv_pool else None

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._endpoint.close()
        super().close()

    def _step(self, plan: SchedulerOutput) -> Sampled:
        return self.runner.start(plan)

    def _obey(self, peer: bytes, message: Message) -> None:
        if isinstance(message, PackOrder):
            self._endpoint.pack(message, functools.partial(self.send, peer))
        elif isinstance(message, Read):
            self._endpoint.serve(peer, message)
        elif isinstance(message, StoreOrder) and self._store:
            answer = functools.partial(StoreOutcome, message.ticket)
            self._store.carry_out(message.order, lambda outcome: self.send(peer, answer(outcome)))


def start_rank(settings: WorkerSettings) -> Rank:
    return (PrefillFollower if settings.engine.shard.rank else PrefillWorker)(settings)
