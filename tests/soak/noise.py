"""A relay in front of every worker, which flips a bit now and then in either direction."""

import asyncio
import contextlib
import functools
import random
import threading

from tests.support.staging import flip_staged_bits

HOST = "127.0.0.2"
_FRAMES_PER_FLIP = 40


class NoisyRelays:
    def __init__(self, ports, seed):
        self.bytes_per_flip = None  # With None, no bit is flipped.
        self.flips = 0
        # With IPC, a frame's bytes stay in these processes. The keys are their ports.
        self.staging_pids, self.staged_flips = {}, 0
        self._ports, self._chance = ports, random.Random(seed)

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(listening)))
        self._thread.start()
        assert listening.wait(10)
        return self

    def __exit__(self, *_):
        self._stop()
        self._thread.join()

    async def _run(self, listening):
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop = functools.partial(loop.call_soon_threadsafe, stopping.set)
        servers = [
            await asyncio.start_server(functools.partial(self._relay, port), HOST, port)
            for port in self._ports
        ]
        listening.set()
        await stopping.wait()
        for server in servers:
            server.close()

    async def _relay(self, port, *client):
        with contextlib.suppress(OSError), contextlib.closing(client[1]):
            worker = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(
                self._pass(client[0], worker[1]), self._pass(worker[0], client[1], port)
            )

    async def _pass(self, reader, writer, sender_port=None):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := bytearray(await reader.read(1 << 20)):
                if self.bytes_per_flip and self._chance.random() < len(data) / self.bytes_per_flip:
                    data[self._chance.randrange(len(data))] ^= 1 << self._chance.randrange(8)
                    self.flips += 1
                if self.bytes_per_flip and sender_port in self.staging_pids:
                    self._damage_frames(self.staging_pids[sender_port], data)
                writer.write(data)

    def _damage_frames(self, pid, headers):
        if self._chance.random() < headers.count(b"kvbaton-") / _FRAMES_PER_FLIP:
            self.staged_flips += bool(flip_staged_bits(pid))
