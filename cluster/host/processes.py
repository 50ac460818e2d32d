"""Naming and ending the processes that a cluster started, and no others."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import psutil


class ProcessId(msgspec.Struct, frozen=True, array_like=True):
    """A pid can be used again, so it counts only together with the start time."""

    pid: int
    started_s: float

    @classmethod
    def of(cls, process: psutil.Process) -> "ProcessId":
        # On Linux the start time is kept since boot, and moves when the wall clock is set.
        origin = psutil.boot_time() if psutil.LINUX else 0
        return cls(process.pid, process.create_time() - origin)

    def find(self) -> psutil.Process | None:
        """Returns the process, if it is still alive."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(self.of(process).started_s - self.started_s) < 0.005 and not _has_ended(process):
                return process
        return None

    def is_stopped(self) -> bool:
        """Whether a signal, such as SIGSTOP, holds the process still."""
        with contextlib.suppress(psutil.Error):
            return bool((process := self.find()) and process.status() == psutil.STATUS_STOPPED)
        return False


def _has_ended(process: psutil.Process) -> bool:
    # A zombie's other threads hold its sockets until the last of them has gone.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def descendants(process: psutil.Process) -> list[ProcessId]:
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found.append(ProcessId.of(child))
    return found


def in_session(leader: ProcessId, folder: Path) -> list[ProcessId]:
    """Finds the processes that `leader` started in `folder`, even if it has died since.

    The folder tells them from those of a later session that was given the same id.
    """
    found, real_folder = [], os.path.realpath(folder)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) == leader.pid and psutil.Process(pid).cwd() == real_folder:
                found.append(ProcessId.of(psutil.Process(pid)))
    return found


def with_descendants(known: Iterable[ProcessId]) -> list[ProcessId]:
    """Returns the known processes that still run, and this process's descendants.

    A known process is kept after its parent dies, when it is no longer a descendant.
    """
    found = (*known, *descendants(psutil.Process()))
    return list({process.pid: process for process in found if process.find()}.values())


def wait_for_exit(processes: Iterable[ProcessId], timeout_s: float) -> list[ProcessId]:
    """Returns the processes that are still alive."""
    deadline, alive = time.monotonic() + timeout_s, list(processes)
    while True:
        alive = [process for process in alive if process.find()]
        if not alive or time.monotonic() >= deadline:
            return alive
        time.sleep(0.02)


def reap_children() -> None:
    """Children that have ended would otherwise stay listed until the system reaps them."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def kill_trees(roots: Iterable[ProcessId]) -> list[ProcessId]:
    """Kills processes with their descendants. Returns any that would not die."""
    stopped: dict[int, ProcessId] = {}
    pending = list(roots)
    # Each is stopped first, so that none starts a child, or orphans one, after we have looked.
    while pending:
        identity = pending.pop(0)
        if identity.pid not in stopped and (process := identity.find()):
            stopped[identity.pid] = identity
            with contextlib.suppress(psutil.Error):
                process.suspend()
            pending += descendants(process)
    for identity in stopped.values():
        if process := identity.find():
            with contextlib.suppress(psutil.Error):
                process.kill()
    return wait_for_exit(stopped.values(), 10)
