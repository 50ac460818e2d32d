"""Two teams of the `cpu` backend that lend each other their cores. No test times anything."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.cpu.backend import cpu_backend
from engine.quantization.weight import DenseWeight
from tests.support.clusters import eventually

pytestmark = pytest.mark.skipif(
    not psutil.LINUX or len(psutil.Process().cpu_affinity()) < 2, reason="cannot pin"
)
X, WEIGHT = torch.randn(64, 512), DenseWeight(torch.randn(2048, 512))


class Team:
    """It computes on a thread of its own, since a leader pins the thread that it runs on."""

    def __init__(self, table=None, own=0, other=0):
        self._backend, self.thread = (
            cpu_backend(BackendOptions(torch.float32)),
            ThreadPoolExecutor(1),
        )
        self._weight, self.runtime = (
            self._backend.matmul.prepare_weight(WEIGHT),
            self._backend.runtime,
        )
        if table:
            self.runtime.share_cores(table, ((own,),), ((other,),))

    def record(self, kernels):
        self.out = torch.zeros(len(X), 2048)

        def step():
            for _ in range(kernels):
                self._backend.matmul.linear(self.out, X, self._weight, None)

        return self.runtime.capture(step)

    def borrows(self, kernels=1):
        """Runs a step, and returns whether it used the other core."""
        before = self.runtime.borrowed_core_s()
        self.thread.submit(self.record(kernels)).result()
        return self.runtime.borrowed_core_s() > before


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "cores").touch()
    return str(path)


@pytest.fixture
def cpus():
    return psutil.Process().cpu_affinity()[:2]


@pytest.fixture(scope="module")
def expected():
    (alone := Team()).borrows()
    return alone.out


def test_a_core_is_borrowed_only_while_its_owner_runs_no_step(table, cpus, expected):
    borrower, owner = Team(table, *cpus), Team(table, *cpus[::-1])
    assert borrower.borrows()
    is_inside, may_leave = threading.Event(), threading.Event()

    def keep_stepping():
        step = owner.record(50)
        while not may_leave.is_set():
            step()
            is_inside.set()

    stepping = owner.thread.submit(keep_stepping)
    is_inside.wait()
    # The owner's lease lapses now and then, if this machine holds it up between two steps.
    assert sum(borrower.borrows() for _ in range(40)) < 20
    may_leave.set()
    stepping.result()
    eventually(borrower.borrows)
    assert torch.equal(borrower.out, expected) and torch.equal(owner.out, expected)


def test_results_stay_exact_while_cores_change_hands(table, cpus, expected):
    teams = Team(table, *cpus), Team(table, *cpus), Team(table, *cpus[::-1])

    def step_and_rest(team, rest_s):
        for _ in range(40):
            team.borrows(2)
            assert torch.equal(team.out, expected)
            threading.Event().wait(rest_s)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step_and_rest, teams, (0, 0.005, 0.011)))
    assert sum(team.runtime.borrowed_core_s() for team in teams) > 0


def test_sharing_can_end_and_a_missing_table_is_an_error(table, cpus, expected):
    team = Team(table, *cpus)
    assert team.borrows()
    team.runtime.share_cores("", (), ())
    assert not team.borrows() and torch.equal(team.out, expected)
    with pytest.raises(FileNotFoundError):
        team.runtime.share_cores(f"{table}-gone", ((cpus[0],),), ())


@pytest.mark.skipif(not Path("/proc/self/sched").exists(), reason="Linux counts no migrations")
def test_a_preempted_helper_finishes_on_its_leaders_cpu(table, cpus, expected):
    others = {thread.id for thread in psutil.Process().threads()}
    (team := Team(table, *cpus)).borrows()
    [helper] = [
        thread.id
        for thread in psutil.Process().threads()
        if thread.id not in others and os.sched_getaffinity(thread.id) == {cpus[1]}
    ]

    def migrations():
        text = Path(f"/proc/self/task/{helper}/sched").read_text()
        return int(re.search(r"nr_migrations\s*:\s*(\d+)", text)[1])

    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        try:
            os.sched_setaffinity(rival.pid, [cpus[1]])
            before = migrations()
            # The helper is pinned, so only its leader can have moved it.
            eventually(lambda: team.borrows(20) and migrations() > before + 2)
        finally:
            rival.kill()
    assert os.sched_getaffinity(helper) == {cpus[1]} and torch.equal(team.out, expected)
