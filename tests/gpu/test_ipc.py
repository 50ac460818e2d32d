"""What the `ipc` transport does when the owner of the slots freezes, dies or leaves.

It runs on the host's memory, and through the real CUDA bindings on a driver that has no GPU. A
process never unloads its driver, so these checks have a process of their own.
"""

import contextlib
import gc
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine.backends.runtime import Runtime
from engine.worker.loop_queue import LoopQueue
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.protocol import Remote
from kvtransfer.transports.ipc import IpcTransport
from tests.support.staging import mapped_regions

FRAME_BYTES = 4096
ROOT = Path(__file__).parents[2]


class Reader:
    def __init__(self, runtime):
        self._queue, self._landed = LoopQueue(), []
        self.transport = IpcTransport(runtime, self._queue, SlotShape(0, FRAME_BYTES), 0.5)

    def start(self, remote):
        frame = SimpleNamespace(remote=remote)
        self.transport.fetch(frame, None, FRAME_BYTES, lambda data, _: self._landed.append(data))

    def take(self):
        while not self._landed:
            assert select.select([self._queue], [], [], 20)[0], "no frame landed"
            for call in self._queue.take():
                call()
        return self._landed.pop(0)

    def tick(self):
        """A thread that has mapped a region still refers to it until the thread has ended."""
        for thread in threading.enumerate():
            if thread.name == "attach":
                thread.join()
        self.transport.on_tick()

    def read(self, remote):
        """Returns the byte that fills a frame, or None if it was lost."""
        self.start(remote)
        return fill_of(self.take())


def fill_of(data):
    [fill] = {None} if data is None else set(data.tolist())
    return fill


def stage(runtime, fill, parent):
    """The second frame's slot is beyond those that were planned."""
    transport = IpcTransport(runtime, LoopQueue(), SlotShape(4, FRAME_BYTES), 1)
    frames = [transport.slots.take(slot, FRAME_BYTES).data.fill_(fill + slot) for slot in (1, 6)]
    parent.send([transport.expose(frame) for frame in frames])
    parent.recv()
    transport.close()
    parent.send("closed")
    parent.recv()


@contextlib.contextmanager
def owner(runtime, fill):
    pipe, other_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=stage, args=(runtime, fill, other_end)
    )
    process.start()
    other_end.close()
    try:
        yield SimpleNamespace(pid=process.pid, pipe=pipe, remotes=pipe.recv())
    finally:
        process.kill()
        process.join()
        process.close()
        pipe.close()


def check_owners_that_freeze_die_and_leave(runtime):
    reader, myself = Reader(runtime), psutil.Process()
    descriptors = myself.num_fds()

    with owner(runtime, 10) as frozen, owner(runtime, 20) as healthy:
        os.kill(frozen.pid, signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
        reader.start(frozen.remotes[0])
        reader.start(healthy.remotes[0])
        assert {fill_of(reader.take()), fill_of(reader.take())} == {None, 21}
        os.kill(frozen.pid, signal.SIGCONT)
        assert [reader.read(remote) for remote in frozen.remotes] == [11, 16]
        name = healthy.remotes[0].segment
        for address in (-FRAME_BYTES, 8, 3 * FRAME_BYTES + 16, 2**63):
            assert reader.read(Remote(name, address)) is None
        reader.tick()
        assert mapped_regions(myself.pid) == 3
        reader.start(frozen.remotes[0])
        being_read = reader.take()

    reader.tick()
    assert (fill_of(being_read), mapped_regions(myself.pid)) == (11, 1)
    del being_read
    assert mapped_regions(myself.pid) == 0
    assert reader.read(healthy.remotes[0]) is None

    with owner(runtime, 30) as leaving:  # It changes its role, so its process lives on.
        assert reader.read(leaving.remotes[0]) == 31
        leaving.pipe.send("close")
        leaving.pipe.recv()
        reader.tick()
        assert (mapped_regions(myself.pid), reader.read(leaving.remotes[1])) == (0, None)
    assert myself.num_fds() == descriptors


def check_on_the_stub_driver():
    from engine.backends.cuda_sharing import CudaMemorySharing, can_share

    assert can_share()
    os.putenv("STUB_NO_PEERS", "1")
    assert not can_share()
    sharing = CudaMemorySharing(torch.device("cpu"))
    with pytest.raises(torch.OutOfMemoryError):
        sharing.create(1 << 40)
    runtime = SimpleNamespace(is_async=True, memory_sharing=lambda: sharing)
    check_owners_that_freeze_die_and_leave(runtime)
    with owner(runtime, 40) as on_device:
        assert Reader(Runtime()).read(on_device.remotes[0]) is None


def test_a_dead_owner_costs_no_frame_that_is_being_read_and_leaks_nothing(stub_driver):
    environment = os.environ | {"LD_LIBRARY_PATH": str(stub_driver), "STUB_CARDS": "2 1024 90"}
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.test_ipc"], env=environment, cwd=ROOT, check=True
    )


if __name__ == "__main__":
    gc.disable()  # A GPU's memory must not wait for a collection.
    check_owners_that_freeze_die_and_leave(Runtime())
    check_on_the_stub_driver()
