"""Writes the middle of a streamed reply straight to its connection, without a task.

ASGI's `send` has to be awaited, and waking a task for each token costs more than the write does.
uvicorn still writes a reply's head and its end, and whatever has to wait for the client.
"""

import asyncio
import time

from router.api.json_pieces import PIECE_BYTES


class WriteBatch:
    """Does the writes of one turn of the event loop together, as soon as that turn has ended.

    A stream's tokens then share one write. Besides, system calls between the tokens would push the
    interpreter out of the CPU's caches.
    """

    def __init__(self) -> None:
        self._writers: list[ChunkWriter] = []

    def add(self, writer: "ChunkWriter") -> None:
        if not self._writers:
            asyncio.get_running_loop().call_soon(self._flush)
        self._writers.append(writer)

    def _flush(self) -> None:
        writers, self._writers, now = self._writers, [], time.monotonic()
        for writer in writers:
            writer.flush(now)


class ChunkWriter:
    """Each connection has one."""

    __slots__ = ("_batch", "_transport", "_unsent", "is_paused", "sent_bytes", "written_at")

    def __init__(self, transport: asyncio.Transport, batch: WriteBatch) -> None:
        self._transport: asyncio.Transport | None = transport
        self._batch, self._unsent = batch, b""
        self.is_paused = False  # The client is behind with its reading.
        self.sent_bytes, self.written_at = 0, 0.0

    def has_room(self) -> bool:
        return not self.is_paused and len(self._unsent) < PIECE_BYTES

    def add(self, data: bytes) -> None:
        if not self._unsent:
            self._batch.add(self)
        self._unsent += data

    def flush(self, now: float) -> None:
        """This must come before any other write to the connection."""
        data, self._unsent, transport = self._unsent, b"", self._transport
        # An empty chunk would end the reply.
        if data and transport and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.sent_bytes += len(data)
            self.written_at = now

    def close(self) -> None:
        """From now on, what is added is dropped."""
        self._transport = None
