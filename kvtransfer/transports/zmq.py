"""The `zmq` transport: a frame's bytes follow its header in the same message."""

import torch

from kvtransfer.handoff.protocol import Frame, Remote
from kvtransfer.transports.interface import Landed, Transport


class ZmqTransport(Transport):
    name = "zmq"

    def expose(self, data: torch.Tensor) -> Remote | None:
        return None

    def fetch(
        self, frame: Frame, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if inline is None or inline.nbytes != size_bytes:
            landed(None, lambda: None)
        else:
            landed(torch.frombuffer(inline, dtype=torch.uint8), lambda: None)
