"""A decode worker's further rank: it replays its part of each step, and lands its own frames."""

from collections.abc import Callable

from torch import Tensor

from decode.graphs import GraphRunner
from decode.rank_rpc import FetchOrder, Outcome, ReleaseOrder, UnpackOrder
from decode.worker import DecodeWorker
from engine.config import WorkerSettings
from engine.protocol.messages import Message
from engine.runner.model_runner import Sampled
from engine.scheduling.output import SchedulerOutput
from engine.worker.followers import Follower
from engine.worker.rank import Rank
from kvtransfer.handoff.protocol import Frame
from kvtransfer.handoff.receive_endpoint import ReceiveEndpoint


class DecodeFollower(Follower):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, FetchOrder | UnpackOrder | ReleaseOrder)
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._endpoint = ReceiveEndpoint(self, lambda *_: None)
        self._fetched: dict[int, tuple[Frame, Tensor | None, Callable[[], None]]] = {}

    def close(self) -> None:
        self._endpoint.close()
        super().close()

    def _step(self, plan: SchedulerOutput) -> Sampled:
        return self._graphs.start(plan)

    def _tend(self, now: float) -> None:
        self._endpoint.tend(now)

    def _obey(self, peer: bytes, message: Message) -> None:
        match message:
            case FetchOrder(ticket, source, frame, size_bytes):

                def landed(data: Tensor | None, release: Callable[[], None]) -> None:
                    self._fetched[ticket] = frame, data, release
                    self.send(peer, Outcome(ticket, data is not None))

                self._endpoint.fetch(source, frame, None, size_bytes, landed)
            case UnpackOrder(ticket, fetched, room):
                frame, data, _ = self._fetched[fetched]
                assert data is not None
                self._endpoint.unpack(
                    data, frame, room, lambda ok: self.send(peer, Outcome(ticket, ok))
                )
            case ReleaseOrder(fetched):
                self._fetched.pop(fetched)[2]()


def start_rank(settings: WorkerSettings) -> Rank:
    return (DecodeFollower if settings.engine.shard.rank else DecodeWorker)(settings)
