"""The standby: a small process that becomes the supervisor when that dies or freezes.

Each of the two replaces the other, so neither's death ends the cluster's supervision. This module
imports little, since a standby keeps it in memory for as long as it waits.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time

import msgspec
import psutil

from cluster.host.processes import ProcessId, wait_for_exit
from cluster.supervisor import control
from cluster.supervisor.state import ClusterError, State, StateFolder

FROZEN_PROBES = 15  # A probe counts once for each second that it has waited.
_ANSWER_S = 5  # On a busy host, a supervisor that is starting many workers answers late.
_STARTING_PROBES = 300  # A supervisor that does not listen yet may be waiting for Ray.
_STEADY_S = 60  # After this long, a supervisor's death no longer counts as one in a row.
_PAUSE_S = 0.1


class Inheritance(msgspec.Struct):
    """What a supervisor hands to its standby. It is on the command line, so nothing is secret."""

    lock: int  # This descriptor keeps the cluster's name claimed.
    presence: int | None = None  # This is a descriptor: see cluster/ray_runtime/presence.py.
    supervisor: ProcessId | None = None
    ends_frozen: bool = False
    deaths: int = 0  # So many supervisors in a row have died soon after their start.


class Standby:
    """A supervisor's handle to its standby."""

    def __init__(self, inheritance: Inheritance) -> None:
        self.inheritance = inheritance
        self._environment = dict(os.environ)  # Ray's start will change this process's.
        self._process: subprocess.Popen[bytes] | None = None

    def keep(self, state: State) -> bool:
        """Starts a standby, unless one is running. Returns whether it did."""
        if self._process and self._process.poll() is None:
            if not (state.standby and state.standby.is_stopped()):
                return False
            self._process.kill()
            self._process.wait()
        given = msgspec.structs.replace(self.inheritance, supervisor=state.supervisor)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "cluster.supervisor", msgspec.json.encode(given).decode()],
            env=self._environment,
            pass_fds=[each for each in (given.lock, given.presence) if each is not None],
            process_group=0,  # A signal to the supervisor's process group must not reach it.
        )
        state.standby = ProcessId.of(psutil.Process(self._process.pid))
        return True

    def hand_down(self, presence: socket.socket) -> None:
        self.inheritance.presence = presence.detach()

    def presence_port(self) -> int | None:
        if self.inheritance.presence is None:
            return None
        with socket.socket(fileno=os.dup(self.inheritance.presence)) as presence:
            return int(presence.getsockname()[1])

    def take_over(self, folder: StateFolder, supervisor: ProcessId) -> State | None:
        """Runs in the standby. Returns once it is the supervisor, or None if there is no state."""
        state, since = folder.read(), time.monotonic()
        cause = _outlive(supervisor, state if self.inheritance.ends_frozen else None)
        is_steady = time.monotonic() - since > _STEADY_S
        self.inheritance.deaths = 1 if is_steady else self.inheritance.deaths + 1
        if not (state := folder.read() or state):
            return None
        control.forget_listener(state)
        state.replaced, state.supervisor = state.first_supervisor, ProcessId.of(psutil.Process())
        status = state.supervision
        if status.state != "restarting":  # Otherwise the first cause is the one that matters.
            status.state, status.detail = "restarting", f"the supervisor {cause}"
        status.pid, status.restarts = None, status.restarts + 1
        # This comes before all that could crash, so that another supervisor will follow.
        self.keep(state)
        with contextlib.suppress(ClusterError):  # A full disk must not end a cluster that serves.
            folder.write(state)
        return state


def _outlive(supervisor: ProcessId, state: State | None) -> str:
    """Returns how the supervisor ended. With a `state`, it kills one that is frozen.

    Silence is counted in probes, so that a standby that was itself paused blames nobody.
    """
    silences, has_listened = 0, False
    while True:
        probed_at = time.monotonic()
        if state and control.is_listening(state) and not has_listened:
            has_listened, silences = True, 0
        if not state or control.answers(state, _ANSWER_S):
            silences = 0
        else:
            silences += min(max(1, round(time.monotonic() - probed_at)), _ANSWER_S)
        while supervisor.find() and time.monotonic() - probed_at < 1:
            time.sleep(_PAUSE_S)
        if not (process := supervisor.find()):
            return f"(pid {supervisor.pid}) died"
        is_starting = not (has_listened or supervisor.is_stopped())
        if silences >= (_STARTING_PROBES if is_starting else FROZEN_PROBES):
            with contextlib.suppress(psutil.Error):
                process.kill()
            wait_for_exit([supervisor], float("inf"))  # There must never be two supervisors.
            return f"(pid {supervisor.pid}) froze: it was silent for {silences} s"
