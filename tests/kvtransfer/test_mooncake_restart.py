"""Mooncake with peers that restart or freeze. It never forgets a peer, and cancels no read."""

import contextlib
import select
import signal
import subprocess
import sys
import types
from pathlib import Path

import psutil

from engine.backends.runtime import Runtime
from engine.config import TransportSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import CREDITS_PER_PEER, SlotShape
from kvtransfer.handoff.protocol import Remote
from kvtransfer.handoff.slots import FrameSlots
from kvtransfer.transports.mooncake import MooncakeTransport
from tests.support import needs
from tests.support.clusters import ROOT, eventually
from tests.support.hosts import two_hosts

PEER = """
import ctypes, sys
from engine.config import TransportSettings
from kvtransfer.transports.mooncake_setup import start_engine
fill, *ports = map(int, sys.argv[1:])
data = ctypes.create_string_buffer(bytes([fill]) * 4096)
engine, address = start_engine("127.0.0.1", TransportSettings("mooncake", *ports))
engine.register_memory(ctypes.addressof(data), 4096)
print(address, ctypes.addressof(data), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def new_peer(fill, first_port=20000, last_port=20002):
    """Yields the process, and a frame whose bytes all equal `fill`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", PEER, *map(str, (fill, first_port, last_port))]
    with subprocess.Popen(command, **pipes) as peer:
        try:
            segment, address = peer.stdout.readline().split()
            yield peer, types.SimpleNamespace(remote=Remote(segment, int(address)), epoch=str(fill))
        finally:
            peer.kill()


class Reader:
    """A decode rank's transport, with slots for one peer."""

    def __init__(self):
        self._loop_queue, self._landed = LoopQueue(), []
        slots = FrameSlots.private(SlotShape(CREDITS_PER_PEER, 4096), Runtime())
        settings = TransportSettings("mooncake", 21000, 21099)
        self._transport = MooncakeTransport(slots, "127.0.0.1", settings, self._loop_queue)

    def fetch(self, *frames):
        for frame in frames:
            self._transport.fetch(frame, None, 4096, self._take)

    def wait(self, count=1):
        """Returns the byte that filled each of the next frames to land, or 0 for a failure."""
        while len(self._landed) < count:
            assert select.select([self._loop_queue], [], [], 20)[0], "no frame landed"
            for call in self._loop_queue.take():
                call()
        landed, self._landed = self._landed, []
        return sorted(landed)

    def _take(self, data, release):
        [fill] = {0} if data is None else set(data.tolist())
        self._landed.append(fill)
        release()


def check_ten_restarts_on_three_ports(reader):
    segments = set()
    for start in range(1, 12):
        with new_peer(start) as (_, frame):
            reader.fetch(frame)
            assert reader.wait() == [start]
            segments.add(frame.remote.segment)
    assert len(segments) <= 3


def check_frozen_peers_hold_up_no_other(reader):
    with (
        new_peer(21, 22000, 22099) as (known, from_known),
        new_peer(22, 22100, 22199) as (unknown, from_unknown),
        new_peer(23, 22200, 22299) as (_, from_healthy),
    ):
        reader.fetch(from_known)
        assert reader.wait() == [21]
        for peer in (known, unknown):
            peer.send_signal(signal.SIGSTOP)
            threads = [psutil.Process(each.id) for each in psutil.Process(peer.pid).threads()]
            eventually(lambda threads=threads: {t.status() for t in threads} == {"stopped"})
        reader.fetch(*[from_known, from_unknown] * CREDITS_PER_PEER, from_healthy)
        assert reader.wait() == [23]
        reader.fetch(from_known)  # It has no credit for this one.
        assert reader.wait() == [0]
        for peer in (known, unknown):
            peer.send_signal(signal.SIGCONT)
        assert reader.wait(2 * CREDITS_PER_PEER) == sorted([21, 22] * CREDITS_PER_PEER)


def test_peers_that_restart_or_freeze():
    needs.mooncake()
    with two_hosts() as (host, _), host.entered():
        # Or a port would come back only after a minute.
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
        # In a process of its own, because Mooncake reads its port range once.
        subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, check=True)


if __name__ == "__main__":
    shared_reader = Reader()
    check_ten_restarts_on_three_ports(shared_reader)
    check_frozen_peers_hold_up_no_other(shared_reader)
