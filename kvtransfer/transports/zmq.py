"""The `zmq` transport: a frame's bytes follow its header in the same message."""

from typing import Self

import torch

from engine.backends.runtime import Runtime
from engine.config import WorkerSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.handoff.slots import FrameSlots, Place
from kvtransfer.transports.interface import Landed, Transport


class ZmqTransport(Transport):
    def __init__(self, slots: FrameSlots) -> None:
        self.slots = slots

    @classmethod
    def open(
        cls, settings: WorkerSettings, runtime: Runtime, loop_queue: LoopQueue, shape: SlotShape
    ) -> Self:
        return cls(FrameSlots.private(shape, runtime))

    @property
    def place(self) -> Place:
        return "host"  # Frames arrive in ZMQ's own buffers.

    def expose(self, data: torch.Tensor) -> Remote | None:
        return None

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if inline is None or inline.nbytes != size_bytes:
            landed(None, lambda: None)
        else:
            landed(torch.frombuffer(inline, dtype=torch.uint8), lambda: None)
