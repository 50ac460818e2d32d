"""The `zmq` transport: a frame's bytes follow its header in the same message."""

import numpy as np

from kvtransfer.protocol import Remote
from kvtransfer.transports.interface import Landed, Transport


class InlineTransport(Transport):
    name = "zmq"

    def expose(self, data: np.ndarray) -> Remote | None:
        return None

    def fetch(
        self, remote: Remote | None, inline: memoryview | None, size_bytes: int, landed: Landed
    ) -> None:
        if inline is None or inline.nbytes != size_bytes:
            landed(None)
        else:
            landed(np.frombuffer(inline, np.uint8))
