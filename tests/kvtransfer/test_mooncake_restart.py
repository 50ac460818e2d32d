"""Mooncake never forgets a peer, so one that restarts on an old port needs a new engine."""

import select
import subprocess
import sys
import types
from pathlib import Path

import torch

from engine.config import TransportSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.protocol import Remote
from kvtransfer.transports.mooncake import MooncakeTransport
from tests.support import needs
from tests.support.clusters import ROOT
from tests.support.hosts import two_hosts

PEER = """
import ctypes, sys
from engine.config import TransportSettings
from kvtransfer.transports.mooncake_setup import start_engine
data = ctypes.create_string_buffer(bytes([int(sys.argv[1])]) * 4096)
engine, address = start_engine("127.0.0.1", TransportSettings("mooncake", 20000, 20002))
engine.register_memory(ctypes.addressof(data), 4096)
print(address, ctypes.addressof(data), flush=True)
sys.stdin.read()
"""


def read_from_a_new_peer(transport, loop_queue, start):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PEER, str(start)], **pipes) as peer:
        segment, address = peer.stdout.readline().split()
        frame = types.SimpleNamespace(remote=Remote(segment, int(address)), epoch=str(start))
        landed = []

        def take(data, release):
            landed.append(None if data is None else set(data.tolist()))
            release()

        transport.fetch(frame, None, 4096, take)
        while not landed:
            assert select.select([loop_queue], [], [], 30)[0]
            for call in loop_queue.take():
                call()
        peer.kill()
    assert landed == [{start}], landed
    return segment


def test_ten_restarts_on_three_ports():
    needs.mooncake()
    with two_hosts() as (host, _), host.entered():
        # Or a port would come back only after a minute.
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
        # In a process of its own, because Mooncake reads its port range once.
        subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, check=True)


if __name__ == "__main__":
    loop_queue, slots = LoopQueue(), torch.zeros(2, 4096, dtype=torch.uint8)
    transport = MooncakeTransport(
        slots, "127.0.0.1", TransportSettings("mooncake", 21000, 21099), loop_queue
    )
    segments = [read_from_a_new_peer(transport, loop_queue, start) for start in range(1, 12)]
    assert len(set(segments)) <= 3
