"""A loopback relay in front of a prefill worker, to delay or alter what it sends to decode."""

import asyncio
import contextlib


class Relay:
    def __init__(self, target_port):
        self._target_port = target_port
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.held = asyncio.Event()  # It is set when bytes wait for `flowing`.
        self.corruptions = 0  # The next this many large reads each get one bit flipped.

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
                if not is_router and len(data) > 4000:
                    if not self.flowing.is_set():
                        self.held.set()
                        await self.flowing.wait()
                    if self.corruptions:
                        self.corruptions -= 1
                        data[2000] ^= 1
                client_writer.write(data)

        with contextlib.closing(writer), contextlib.closing(client_writer):
            await asyncio.gather(upstream(), downstream(), return_exceptions=True)
