"""A decode worker's further rank: it replays its part of each step, and lands its own frames."""

from collections.abc import Callable

from torch import Tensor

from decode.graphs import GraphRunner
from decode.orders import FetchOrder, Outcome, ReleaseOrder, UnpackOrder
from decode.worker import DecodeWorker
from engine.followers import Follower
from engine.messages import Message
from engine.plan import StepPlan
from engine.rank import Rank
from engine.runner import Sampled
from engine.settings import WorkerSettings
from kvtransfer.inlet import Inlet
from kvtransfer.protocol import Frame


class DecodeFollower(Follower):
    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, FetchOrder | UnpackOrder | ReleaseOrder)
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._inlet = Inlet(self, lambda *_: None)
        self._fetched: dict[int, tuple[Frame, Tensor | None, Callable[[], None]]] = {}

    def close(self) -> None:
        self._inlet.close()
        super().close()

    def _step(self, plan: StepPlan) -> Sampled:
        return self._graphs.start(plan)

    def _tend(self, now: float) -> None:
        self._inlet.tend(now)

    def _obey(self, peer: bytes, message: Message) -> None:
        match message:
            case FetchOrder(ticket, source, frame, size_bytes):

                def landed(data: Tensor | None, release: Callable[[], None]) -> None:
                    self._fetched[ticket] = frame, data, release
                    self.send(peer, Outcome(ticket, data is not None))

                self._inlet.fetch(source, frame, None, size_bytes, landed)
            case UnpackOrder(ticket, fetched, room):
                frame, data, _ = self._fetched[fetched]
                assert data is not None
                self._inlet.unpack(
                    data, frame, room, lambda ok: self.send(peer, Outcome(ticket, ok))
                )
            case ReleaseOrder(fetched):
                self._fetched.pop(fetched)[2]()


def start_rank(settings: WorkerSettings) -> Rank:
    return (DecodeFollower if settings.engine.shard.rank else DecodeWorker)(settings)
