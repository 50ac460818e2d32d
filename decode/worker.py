"""The decode worker's first rank: its graphs, and the landing of every rank's frames."""

import functools
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from decode.graphs import GraphRunner
from decode.orders import FetchOrder, Outcome, ReleaseOrder, UnpackOrder
from decode.role import DecodeRole
from engine.address import Address
from engine.messages import Decode, Message
from engine.plan import Room, StepPlan
from engine.runner import Sampled
from engine.settings import WorkerSettings
from engine.worker import Worker
from kvtransfer.inlet import Inlet
from kvtransfer.protocol import Frame


class DecodeWorker(Worker):
    role: DecodeRole

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, Decode, Outcome)
        # Before the transport: nothing else may touch the device during a capture.
        self._graphs = GraphRunner(self.runner, settings.engine.capture_sizes, self.counters)
        self._inlet = Inlet(self, self._take_from)
        self.role = DecodeRole(self, self._inlet.fingerprint, len(self._graphs))

    def send_to(self, source: Address, message: Message) -> None:
        self._inlet.send_to(source, message)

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
            return self._inlet.fetch(source, frame, inline, size_bytes, landed)

        def fetched(outcome: Outcome) -> None:
            release = functools.partial(self.followers.tell, rank, ReleaseOrder(outcome.ticket))
            landed(outcome.ticket if outcome.succeeded else None, release)

        self.followers.ask(rank, lambda t: FetchOrder(t, source, frame, size_bytes), fetched)

    def unpack(
        self, data: Tensor | int, frame: Frame, room: Room, then: Callable[[bool], None]
    ) -> None:
        if isinstance(data, Tensor):
            return self._inlet.unpack(data, frame, room, then)
        order = functools.partial(UnpackOrder, fetched=data, room=room)
        self.followers.ask(frame.extent.receiver, order, lambda outcome: then(outcome.succeeded))

    def close(self) -> None:
        self._inlet.close()
        super().close()

    def _step(self, plan: StepPlan) -> Sampled:
        return self._graphs.start(plan)

    def _take_from(self, source: Address, message: Message, inline: memoryview | None) -> None:
        self.role.take_from(source, message, inline, time.monotonic())

    def _tend(self, now: float) -> None:
        super()._tend(now)
        self._inlet.tend(now)
