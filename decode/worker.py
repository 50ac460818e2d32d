"""The decode worker's first rank: its graphs, and the landing of every rank's frames."""

import functools
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from decode.core import DecodeCore
from decode.graphs import GraphRunner
from decode.rank_rpc import FetchOrder, Outcome, ReleaseOrder, UnpackOrder
from engine.config import WorkerSettings
from engine.protocol.address import Address
from engine.protocol.messages import Decode, Message
from engine.runner.model_runner import Sampled
from engine.scheduling.output import KVLocation, SchedulerOutput
from engine.worker.leader import Worker
from kvtransfer.handoff.protocol import Frame
from kvtransfer.handoff.receive_endpoint import ReceiveEndpoint


class DecodeWorker(Worker):
    role: DecodeCore

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, Decode, Outcome)
        # Before the transport: nothing else may touch the device during a capture.
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._endpoint = ReceiveEndpoint(self, self._take_from)
        self.role = DecodeCore(self, self._endpoint.fingerprint, len(self._graphs))

    def send_to(self, source: Address, message: Message) -> None:
        self._endpoint.send_to(source, message)

    def fetch(
        self,
        source: Address,
        frame: Frame,
        inline: memoryview | None,
        size_bytes: int,
        landed: Callable[[Any, Callable[[], None]], None],
    ) -> None:
        """Bytes that land on another rank are known here by the ticket of their order."""
        if not (rank := frame.extent.receiver):
            return self._endpoint.fetch(source, frame, inline, size_bytes, landed)

        def fetched(outcome: Outcome) -> None:
            release = functools.partial(self.followers.tell, rank, ReleaseOrder(outcome.ticket))
            landed(outcome.ticket if outcome.succeeded else None, release)

        self.followers.ask(rank, lambda t: FetchOrder(t, source, frame, size_bytes), fetched)

    def unpack(
        self, data: Tensor | int, frame: Frame, room: KVLocation, then: Callable[[bool], None]
    ) -> None:
        if isinstance(data, Tensor):
            return self._endpoint.unpack(data, frame, room, then)
        order = functools.partial(UnpackOrder, fetched=data, room=room)
        self.followers.ask(frame.extent.receiver, order, lambda outcome: then(outcome.succeeded))

    def close(self) -> None:
        self._endpoint.close()
        super().close()

    def _step(self, plan: SchedulerOutput) -> Sampled:
        return self._graphs.start(plan)

    def _take_from(self, source: Address, message: Message, inline: memoryview | None) -> None:
        self.role.take_from(source, message, inline, time.monotonic())

    def _tend(self, now: float) -> None:
        super()._tend(now)
        self._endpoint.tend(now)
