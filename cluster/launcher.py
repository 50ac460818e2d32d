"""Starting a cluster's supervisor, following it, and taking a cluster down."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec
import psutil

from cluster.orders import DETACH
from cluster.plan import Outline, Plan
from cluster.processes import ProcessId, kill_trees, wait_for_exit
from cluster.state import ClusterError, State, StateFolder, WorkerStatus
from engine.errors import ConfigError


class Launch:
    """A supervisor that this process started. It starts Ray at once, and loads after `load`."""

    def __init__(self, outline: Outline) -> None:
        self.folder = StateFolder.named(outline.config.name)
        with self.folder.lock() as lock:
            if leftover := self.folder.read():
                stop(self.folder, leftover, drain=False)
            outline.check_ports_free()
            for log in self.folder.logs.glob("*.log"):
                log.unlink()
            self.folder.stop_marker.unlink(missing_ok=True)
            self._process = _spawn_supervisor(self.folder, lock)
        self.state = _first_state(outline, psutil.Process(self._process.pid))
        self.folder.write(self.state)
        self._order(msgspec.json.encode(outline) + b"\n")

    def load(self, plan: Plan) -> None:
        self._order(msgspec.json.encode(plan) + b"\n")

    def detach(self) -> None:
        self._order(DETACH)

    def follow(self, until: Callable[[State], bool], interval_s: float) -> bool:
        """True once `until` holds, False if the cluster was taken down. Raises if it failed."""
        while True:
            status = self._process.poll()
            state = self.folder.read()
            if state and state.supervisor == self.state.supervisor:
                self.state = state
            elif status is not None:
                return False  # `cluster down` has cleaned up already.
            if self.state.error:
                raise (ConfigError if self.state.error_is_config else ClusterError)(
                    self.state.error
                )
            if status == 0 or (status and self.folder.stop_marker.exists()):
                return False
            if status is not None:
                raise ClusterError(
                    f"the supervisor ended with status {status}."
                    f" See `cluster logs {self.state.name} --worker supervisor`"
                )
            if until(self.state):
                return True
            time.sleep(interval_s)

    def stop(self, drain: bool) -> None:
        stop(self.folder, self.state, drain)
        self._process.poll()

    def _order(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `follow` finds out why.
            self._process.stdin.write(line)
            self._process.stdin.flush()


def stop(folder: StateFolder, state: State, drain: bool) -> None:
    """Leaves nothing of a cluster but its logs, whatever condition it is in."""
    if supervisor := state.supervisor.find():
        folder.stop_marker.touch()
    if supervisor and drain and state.phase in ("ready", "draining"):
        with contextlib.suppress(psutil.Error):
            supervisor.terminate()
        wait_for_exit([state.supervisor], state.drain_timeout_s + 10)
    if survivors := kill_trees([state.supervisor, *state.processes]):
        pids = ", ".join(str(process.pid) for process in survivors)
        raise ClusterError(f"these processes of {state.name} would not end: {pids}")
    shutil.rmtree(state.ray_folder, ignore_errors=True)
    if (current := folder.read()) and current.supervisor == state.supervisor:
        folder.forget()


def _spawn_supervisor(folder: StateFolder, lock: IO[bytes]) -> "subprocess.Popen[bytes]":
    environment = dict(os.environ)
    if paths := environment.get("PYTHONPATH"):  # It runs in another folder.
        absolute = (os.path.abspath(path) for path in paths.split(os.pathsep) if path)
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    with (folder.logs / "supervisor.log").open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "cluster.supervisor"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder.path,
            env=environment,
            pass_fds=[lock.fileno()],
            start_new_session=True,  # Ctrl-C is for the launcher, which then drains.
        )


def _first_state(outline: Outline, supervisor: psutil.Process) -> State:
    config = outline.config
    # Ray's socket paths must fit in about 100 bytes, and it adds some 70 of its own.
    short_temp = len(os.fsencode(tempfile.gettempdir())) <= 16 or not Path("/tmp").is_dir()
    return State(
        name=config.name,
        url=outline.url,
        model=config.served_model_name[0],
        backend=outline.backend,
        transport=outline.transport,
        workers=[
            WorkerStatus(ports.engine_id, ports.role, outline.host, ports.ranks[0], seat.cpus)
            for ports, seat in zip(outline.ports, outline.seats, strict=True)
        ],
        api_key=config.router.api_key,
        drain_timeout_s=config.router.drain_timeout_s,
        supervisor=ProcessId.of(supervisor),
        ray_folder=tempfile.mkdtemp(prefix="kvbaton-", dir=None if short_temp else "/tmp"),
    )
