"""A loopback relay in front of a prefill worker, to delay or alter what it sends to decode."""

import asyncio
import contextlib

from tests.support.staging import flip_staged_bits


class Relay:
    def __init__(self, target_port, staging_pid=None):
        """With IPC, only frames' headers pass, and their bytes are in that process's slots."""
        self._target_port, self._staging_pid = target_port, staging_pid
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.held = asyncio.Event()  # It is set when a frame waits for `flowing`.
        self.corruptions = 0  # The next this many reads with a frame each get one damaged.

    async def serve(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        is_router = False

        async def upstream():
            nonlocal is_router
            while data := await client_reader.read(1 << 20):
                is_router |= b"router-" in data
                writer.write(data)

        async def downstream():
            while data := bytearray(await reader.read(1 << 20)):
                if not is_router and (
                    b"kvbaton-" in data if self._staging_pid else len(data) > 4000
                ):
                    if not self.flowing.is_set():
                        self.held.set()
                        await self.flowing.wait()
                    if self.corruptions:
                        self.corruptions -= 1
                        self._corrupt(data)
                client_writer.write(data)

        with contextlib.closing(writer), contextlib.closing(client_writer):
            await asyncio.gather(upstream(), downstream(), return_exceptions=True)

    def _corrupt(self, data):
        if self._staging_pid:
            flip_staged_bits(self._staging_pid)
        else:
            data[2000] ^= 1
