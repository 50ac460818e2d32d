"""Real threads and a real busy process, on a clock that the test moves."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.worker import cpu_yielding
from engine.worker.cpu_yielding import CpuYielding, DecodeRank, SharedCpus
from tests.support.clusters import eventually, paused

pytestmark = pytest.mark.skipif(
    not psutil.LINUX or len(psutil.Process().cpu_affinity()) < 2, reason="cannot pin"
)


class Clock:
    def __init__(self):
        self.ran_s = self.slept_s = 0.0

    def monotonic(self):
        return 1 + self.ran_s + self.slept_s

    def thread_time(self):
        return self.ran_s

    def sleep(self, duration_s):
        self.slept_s += duration_s


@pytest.fixture
def busy():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        eventually(lambda: psutil.Process(process.pid).cpu_times().user)
        yield process.pid
        process.kill()


@pytest.fixture
def steps(monkeypatch):
    """A function that computes for a second, and returns its last CPUs and how long it paused."""
    monkeypatch.setattr(cpu_yielding, "time", clock := Clock())
    with ThreadPoolExecutor(1) as thread:
        yielding = CpuYielding([thread.submit(threading.get_native_id).result()])

        def compute(cpus, *decode_ranks):
            yielding.share(SharedCpus(cpus, decode_ranks))
            slept_s = clock.slept_s
            for _ in range(100):
                clock.ran_s += 0.01
                yielding.check()
            return os.sched_getaffinity(0), clock.slept_s - slept_s

        yield lambda *arguments: thread.submit(compute, *arguments).result()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_steps_use_a_decode_workers_cpu_only_while_it_is_not_running(busy, steps):
    own, spare = cpus = tuple(psutil.Process().cpu_affinity()[:2])
    decode = DecodeRank(busy, (spare,))
    assert steps(cpus, decode) == ({own}, 0)
    with paused(busy):
        eventually(lambda: is_stopped(busy))
        assert steps(cpus, decode) == ({own, spare}, 0)
    eventually(lambda: not is_stopped(busy))
    assert steps(cpus, decode) == ({own}, 0)


def test_on_one_cpu_steps_pause_for_a_busy_decode_worker_and_for_no_other_program(busy, steps):
    own, other = ((cpu,) for cpu in psutil.Process().cpu_affinity()[:2])
    _, paused_s = steps(own, DecodeRank(busy, own))
    assert 30 < paused_s < 35
    ended = DecodeRank(2**22 + 1, own)  # Linux has no such thread.
    assert steps(own, ended, DecodeRank(busy, other)) == (set(own), 0)
