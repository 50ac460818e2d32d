"""The process behind `cluster join`: it owns this host's Ray node, and ends with the cluster."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cluster.host.gpu_probe import Gpu, find_gpus
from cluster.host.node_agent import LOGS_VARIABLE
from cluster.host.process_setup import raise_file_limit, start_logging
from cluster.host.processes import kill_trees, reap_children, with_descendants
from cluster.ray_runtime.bootstrap import NO_TPU, OBJECT_STORE_BYTES, isolate
from cluster.ray_runtime.fork_server import start_fork_server
from cluster.ray_runtime.presence import PORT_LABEL, connection_error, is_refused
from cluster.ray_runtime.ray_logs import PRUNING_S, folder_for_ray, prune_ray_logs
from cluster.supervisor.launch_input import LaunchInput
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.protocol.address import Address

log = logging.getLogger("cluster.ray_runtime.joined_node")

_JOIN_S = 60
_REJOIN_S = 600


class _Left(Exception):
    """The cluster has ended, or the command that joined it has."""


class JoinSettings(msgspec.Struct, frozen=True):
    head: Address
    host: str
    token: str
    resources: dict[str, float]


def _start_node(
    folder: StateFolder, state: State, settings: JoinSettings, gpus: Sequence[Gpu]
) -> "subprocess.Popen[bytes]":
    start_fork_server(state.ray_folder, gpus)
    options = {
        "num-cpus": 2,
        "num-gpus": len(gpus),
        "resources": json.dumps(settings.resources | NO_TPU),
        "object-store-memory": OBJECT_STORE_BYTES,
        "temp-dir": folder_for_ray(state.ray_folder),
        "min-worker-port": 0,  # Workers take any free port, as on the head.
        "max-worker-port": 0,
    }
    command = [sys.executable, "-P", "-u", "-m", "cluster.ray_runtime.start_node"]
    command += [str(settings.head), settings.host]
    with (folder.logs / "ray.log").open("wb") as output:
        return subprocess.Popen(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


class _JoinedNode:
    """A method that returns a string returns what went wrong, if anything did."""

    def __init__(
        self, folder: StateFolder, state: State, settings: JoinSettings, launch_input: LaunchInput
    ) -> None:
        self._folder, self._state, self._settings = folder, state, settings
        self._input, self._gpus = launch_input, find_gpus().usable
        self._presence: Address | None = None  # Somebody else's Ray has none.

    def run(self) -> str:
        isolate(self._folder.path, self._settings.token, self._gpus)
        os.environ[LOGS_VARIABLE] = self._state.ray_folder
        if error := self._join():
            return error
        while True:
            is_lost = self._stay()
            if not self._presence:
                cause = "this host's Ray node has ended, as it does when cut off for a minute"
                return f"{cause}. Join again" if is_lost else ""
            if error := self._join_again():
                return error

    def _join(self) -> str:
        head, state, started = self._settings.head, self._state, time.monotonic()
        self._node = _start_node(self._folder, state, self._settings, self._gpus)
        while True:
            self._pause(0.1)
            self._require_cluster()
            said = (self._folder.logs / "ray.log").read_text(errors="replace")
            if re.search("unauthenticated|AuthenticationError", said, re.IGNORECASE):
                return f"the Ray at {head} refuses this token"
            if self._node.poll() is not None or time.monotonic() - started > _JOIN_S:
                last = said.strip().splitlines()[-1:] or ["it said nothing"]
                return f"Ray could not join {head}: {last[0]}. See `cluster logs {state.name}`"
            if "Ray runtime started" in said:
                port = re.search(rf"{PORT_LABEL}=(\d+)", said)
                self._presence = Address(head.host, int(port[1])) if port else None
                state.phase = "ready"
                self._folder.write(state)  # The launcher waits for this, so it has to succeed.
                return ""

    def _stay(self) -> bool:
        """Returns True if this host's node has ended, or False if the head has."""
        for seconds in itertools.count(1):
            self._pause(1)
            if is_refused(self._settings.head):
                return False
            if self._node.poll() is not None:
                break
            if seconds % PRUNING_S == 0:
                prune_ray_logs(self._state.ray_folder)
        return True

    def _join_again(self) -> str:
        """The workers stay until a head answers, so that they can finish their requests."""
        head, deadline = self._settings.head, time.monotonic() + _REJOIN_S
        self._state.phase, error = "starting", "nothing answers there"
        while time.monotonic() < deadline:
            self._require_cluster()
            if not connection_error(head):
                log.info("joining %s again", head)
                kill_trees(with_descendants(self._state.processes))
                reap_children()
                shutil.rmtree(folder_for_ray(self._state.ray_folder), ignore_errors=True)
                if not (error := self._join()):
                    return ""
                log.error("%s", error)
            self._pause(0.25)
        return f"this host has been unable to join {head} again for {_REJOIN_S} s: {error}"

    def _require_cluster(self) -> None:
        if self._presence and is_refused(self._presence):
            raise _Left

    def _pause(self, duration_s: float) -> None:
        time.sleep(duration_s)
        if self._input.is_abandoned:
            raise _Left
        self._state.processes = with_descendants(self._state.processes)
        with contextlib.suppress(ClusterError):  # A full disk must not end the host's workers.
            self._folder.write(self._state)


def main() -> None:
    """Runs in its own state folder."""
    launch_input = LaunchInput(folder := StateFolder(Path.cwd()))
    start_logging(folder.logs / "supervisor.log")
    raise_file_limit()
    settings, state = launch_input.take(JoinSettings), folder.read()
    assert state is not None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt, _Left):
            state.error = _JoinedNode(folder, state, settings, launch_input).run()
        if state.error:
            log.error("%s", state.error)
            state.phase = "failed"
            folder.write(state)
    finally:
        kill_trees(with_descendants(state.processes))
        shutil.rmtree(state.ray_folder, ignore_errors=True)
    os._exit(1 if state.error else 0)


if __name__ == "__main__":
    main()
