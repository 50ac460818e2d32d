"""Starting a cluster's supervisor, following it, and taking a cluster down."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import psutil

from cluster.host.processes import ProcessId, kill_trees, wait_for_exit
from cluster.supervisor.launch_input import DETACH
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.errors import ConfigError


class Launch:
    """The handle to a supervisor that this process started."""

    def __init__(
        self,
        name: str,
        module: str,
        first_input: msgspec.Struct,
        check: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> None:
        """`check` runs once the name is claimed, and `fields` go into the first State."""
        self.folder = StateFolder.named(name)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # SIGHUP stays ignored under nohup. A shell ignores SIGINT for any background job.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        with self.folder.lock() as lock:
            if leftover := self.folder.read():
                stop(self.folder, leftover, drain=False)
            check()
            for log in self.folder.logs.glob("*.log"):
                log.unlink()
            self.folder.stop_marker.unlink(missing_ok=True)
            self._process = _spawn_supervisor(self.folder, lock, module)
        supervisor = ProcessId.of(psutil.Process(self._process.pid))
        self.state = State(name, supervisor, _make_ray_folder(), **fields)
        self.folder.write(self.state)
        self.send(first_input)

    def send(self, value: msgspec.Struct) -> None:
        self._write_line(msgspec.json.encode(value) + b"\n")

    def detach(self) -> None:
        self._write_line(DETACH)

    def follow(self, until: Callable[[State], bool], interval_s: float) -> bool:
        """Returns True once `until` holds, or False if the cluster is down. Raises if it failed."""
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

    def _write_line(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `follow` finds out why.
            self._process.stdin.write(line)
            self._process.stdin.flush()


@contextlib.contextmanager
def interruptible(launch: Launch) -> Iterator[None]:
    """An error or Ctrl-C within it leaves nothing running."""
    try:
        yield
    except BaseException:
        launch.stop(drain=False)
        raise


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


def _spawn_supervisor(
    folder: StateFolder, lock: IO[bytes], module: str
) -> "subprocess.Popen[bytes]":
    environment = dict(os.environ)
    if paths := environment.get("PYTHONPATH"):  # The supervisor runs in another folder.
        absolute = (os.path.abspath(path) for path in paths.split(os.pathsep) if path)
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    (folder.logs / "supervisor.log").touch(0o600)
    with (folder.logs / "supervisor.log").open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder.path,
            env=environment,
            pass_fds=[lock.fileno()],
            start_new_session=True,  # Ctrl-C is for the launcher, which then drains.
        )


def _make_ray_folder() -> str:
    # Ray's socket paths must fit in about 100 bytes, and it adds some 70 of its own.
    short_temp = len(os.fsencode(tempfile.gettempdir())) <= 16 or not Path("/tmp").is_dir()
    return tempfile.mkdtemp(prefix="kvb-", dir=None if short_temp else "/tmp")
