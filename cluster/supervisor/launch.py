"""Starting a cluster's supervisor, following it, and taking a cluster down."""

import contextlib
import fcntl
import os
import secrets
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

from cluster.host.process_setup import environment_for_other_folder
from cluster.host.processes import ProcessId, kill_trees, wait_for_exit
from cluster.supervisor import control
from cluster.supervisor.run_logs import begin_run
from cluster.supervisor.state import FIRST_PROGRESS, ClusterError, State, StateFolder, require_room
from cluster.supervisor.takeover.leftovers import remove_from_shared_ray
from engine.errors import ConfigError

_RAY_START_S = 120
_BUSY_START_S = 60  # While it starts, a supervisor may be held up by imports from a slow disk.
_INPUT_BYTES = 1 << 20  # The plan fits in the pipe, so a frozen supervisor cannot block `send`.


class Launch:
    """The handle to a cluster that this process started, whichever supervisor it has by now."""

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
            # SIGHUP stays ignored if it is. A shell ignores SIGINT for any background job.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        with self.folder.lock() as lock, contextlib.ExitStack() as undo:
            if leftover := self.folder.read():
                stop(self.folder, leftover, drain=False)
            self.folder.forget_records()
            check()
            self.folder.require_room()
            ray_folder = _make_ray_folder()
            undo.callback(shutil.rmtree, ray_folder, ignore_errors=True)
            begin_run(self.folder.logs)
            for marker in (self.folder.stop_marker, self.folder.detach_marker):
                marker.unlink(missing_ok=True)
            self._process = _spawn_supervisor(self.folder, lock, module)
            undo.callback(self._process.kill)
            supervisor = ProcessId.of(psutil.Process(self._process.pid))
            namespace = f"kvbaton-{name}-{secrets.token_hex(8)}"
            self.state = State(name, supervisor, ray_folder, namespace=namespace, **fields)
            self.folder.write(self.state)
            undo.pop_all()
        with contextlib.suppress(AttributeError, OSError):  # Only Linux can enlarge a pipe.
            fcntl.fcntl(self._process.stdin or -1, fcntl.F_SETPIPE_SZ, _INPUT_BYTES)
        self._started_at = self._ran_at = self._asked_at = time.monotonic()
        self._has_started = False
        self.send(first_input)

    def send(self, value: msgspec.Struct) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `follow` finds out why.
            self._process.stdin.write(msgspec.json.encode(value) + b"\n")
            self._process.stdin.flush()

    def detach(self) -> None:
        self.folder.detach_marker.touch(0o600)

    def follow(self, until: Callable[[State], bool], interval_s: float) -> bool:
        """Returns True once `until` holds, or False if the cluster is down. Raises if it failed."""
        while True:
            status = self._process.poll()
            has_ended = status is not None and not self.state.is_supervised
            if state := _of_same_run(self.folder, self.state):
                self.state, has_ended = state, has_ended and not state.is_supervised
            elif has_ended:
                return False  # `cluster down` has cleaned up already.
            if self.state.error:
                raise (ConfigError if self.state.error_is_config else ClusterError)(
                    self.state.error
                )
            if has_ended and (status == 0 or self.folder.stop_marker.exists()):
                return False
            if has_ended:
                self.folder.require_room()  # Otherwise it could not have recorded the cause.
                how = "together with its standby" if self.state.standby else f"with status {status}"
                raise ClusterError(
                    f"the supervisor ended {how}."
                    f" See `cluster logs {self.state.name} --worker supervisor`"
                )
            self._has_started |= self.state.phase != "starting"
            if until(self.state):
                return True
            if not self._has_started:
                self._require_answers()
            time.sleep(interval_s)

    def stop(self, drain: bool) -> list[str]:
        warnings = stop(self.folder, self.state, drain)
        self._process.poll()
        return warnings

    def _require_answers(self) -> None:
        """A start may take any time, as long as the supervisor is not frozen."""
        now, state = time.monotonic(), self.state
        if not state.supervisor.is_stopped():
            self._ran_at = now
        elif now - self._ran_at < control.SILENCE_S:
            return
        else:
            raise ClusterError("a signal stopped the supervisor during the start. Start again")
        if not control.is_listening(state):
            if state.progress == FIRST_PROGRESS and now - self._started_at > _RAY_START_S:
                see = f"See `cluster logs {state.name}`"
                raise ClusterError(f"Ray has not started in {_RAY_START_S} s. {see}")
        elif now - self._asked_at > control.SILENCE_S:
            try:
                control.current_state(state, _BUSY_START_S)
            except ClusterError:
                if wait_for_exit([state.supervisor], 1):  # Otherwise `follow` finds out why.
                    raise
            self._asked_at = time.monotonic()


@contextlib.contextmanager
def interruptible(launch: Launch) -> Iterator[None]:
    """An error or Ctrl-C within it leaves nothing running."""
    try:
        yield
    except BaseException:
        launch.stop(drain=False)
        raise


def stop(folder: StateFolder, state: State, drain: bool) -> list[str]:
    """Leaves nothing of a cluster but its logs, whatever condition it is in. Returns warnings."""
    state = _of_same_run(folder, state) or state
    if state.is_supervised:
        with contextlib.suppress(OSError):  # A full disk must not keep a cluster alive.
            folder.stop_marker.touch(0o600)
        if drain and state.phase in ("ready", "draining"):
            state = _drain(folder, state)
    state = _of_same_run(folder, state) or state
    # A standby that takes over starts another, perhaps after the processes were listed.
    while processes := folder.processes(state):
        if survivors := kill_trees(processes):
            pids = ", ".join(str(process.pid) for process in survivors)
            raise ClusterError(f"these processes of {state.name} would not end: {pids}")
    shutil.rmtree(state.ray_folder, ignore_errors=True)
    if current := _of_same_run(folder, state):
        folder.forget_records()
        if warning := remove_from_shared_ray(folder, current):
            return [warning]  # The state stays, so that the next `cluster down` tries again.
        folder.forget()
    return []


def _drain(folder: StateFolder, state: State) -> State:
    """A supervisor that takes over meanwhile finds the stop marker, and goes on draining."""
    if supervisor := state.supervisor.find():
        with contextlib.suppress(psutil.Error):
            if state.supervision.state != "restarting":  # It would end before it could drain.
                supervisor.terminate()
            supervisor.resume()  # If a signal has stopped it, it can still finish the requests.
    deadline = time.monotonic() + state.drain_timeout_s + 10
    while state.is_supervised and time.monotonic() < deadline:
        time.sleep(0.02)
        state = _of_same_run(folder, state) or state
    return state


def _of_same_run(folder: StateFolder, state: State) -> State | None:
    """Returns the folder's state, unless it is gone or belongs to a later `cluster up`."""
    current = folder.read()
    return current if current and current.first_supervisor == state.first_supervisor else None


def _spawn_supervisor(
    folder: StateFolder, lock: IO[bytes], module: str
) -> "subprocess.Popen[bytes]":
    (folder.logs / "supervisor.log").touch(0o600)
    with (folder.logs / "supervisor.log").open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(lock.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder.path,
            env=environment_for_other_folder(),
            pass_fds=[lock.fileno()],
            start_new_session=True,  # Ctrl-C is for the launcher, which then drains.
        )


def _make_ray_folder() -> str:
    # Ray's socket paths must fit in about 100 bytes, and it adds some 70 of its own.
    short_temp = len(os.fsencode(tempfile.gettempdir())) <= 16 or not Path("/tmp").is_dir()
    require_room(parent := tempfile.gettempdir() if short_temp else "/tmp", "TMPDIR")
    return tempfile.mkdtemp(prefix="kvb-", dir=parent)
