"""The process behind `cluster join`: it owns this host's Ray node, and ends with the cluster."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from cluster.host.gpu_probe import find_gpus
from cluster.host.node_agent import LOGS_VARIABLE
from cluster.host.process_setup import raise_file_limit, start_logging
from cluster.host.processes import kill_trees, with_descendants
from cluster.ray_runtime.bootstrap import NO_TPU, OBJECT_STORE_BYTES, isolate
from cluster.ray_runtime.fork_server import start_fork_server
from cluster.ray_runtime.ray_logs import PRUNING_S, folder_for_ray, prune_ray_logs
from cluster.supervisor.launch_input import LaunchInput
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.protocol.address import Address

log = logging.getLogger("cluster.ray_runtime.joined_node")

_JOIN_S = 60


class JoinSettings(msgspec.Struct, frozen=True):
    head: Address
    host: str
    token: str
    resources: dict[str, float]


def _start_node(
    folder: StateFolder, state: State, settings: JoinSettings
) -> "subprocess.Popen[bytes]":
    gpus = find_gpus().usable
    isolate(folder.path, settings.token, gpus)
    os.environ[LOGS_VARIABLE] = state.ray_folder
    start_fork_server(state.ray_folder, gpus)
    options = {
        "address": settings.head,
        "num-cpus": 2,
        "num-gpus": len(gpus),
        "resources": json.dumps(settings.resources | NO_TPU),
        "object-store-memory": OBJECT_STORE_BYTES,
        "temp-dir": folder_for_ray(state.ray_folder),
        "min-worker-port": 0,  # Workers take any free port, as on the head.
        "max-worker-port": 0,
    }
    command = [sys.executable, "-P", "-u", "-m", "cluster.ray_runtime.start_node", settings.host]
    with (folder.logs / "ray.log").open("wb") as output:
        return subprocess.Popen(
            [*command, *(f"--{name}={value}" for name, value in options.items())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _head_has_gone(head: Address) -> bool:
    """Silence is not enough: the link may come back before Ray gives this host up."""
    try:
        socket.create_connection((head.host, head.port), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _follow(
    folder: StateFolder, state: State, settings: JoinSettings, launch_input: LaunchInput
) -> str:
    """Returns what went wrong, if anything did."""
    node, started = _start_node(folder, state, settings), time.monotonic()
    pruned_at = started
    while not launch_input.is_abandoned:
        time.sleep(0.1 if state.phase == "starting" else 1)
        if state.phase == "starting":
            said = (folder.logs / "ray.log").read_text(errors="replace")
            if re.search("unauthenticated|AuthenticationError", said, re.IGNORECASE):
                return f"the Ray at {settings.head} refuses this token"
            if node.poll() is not None or time.monotonic() - started > _JOIN_S:
                last = said.strip().splitlines()[-1:] or ["it said nothing"]
                see = f"See `cluster logs {state.name}`"
                return f"Ray could not join {settings.head}: {last[0]}. {see}"
            if "Ray runtime started" in said:
                state.phase = "ready"
                folder.write(state)  # The launcher waits for this, so it has to succeed.
        elif _head_has_gone(settings.head):
            break
        elif node.poll() is not None:
            return (
                "this host's Ray node has ended, as it does when cut off for a minute. Join again"
            )
        state.processes = with_descendants(state.processes)
        with contextlib.suppress(ClusterError):  # A full disk must not end the host's workers.
            folder.write(state)
        if time.monotonic() - pruned_at > PRUNING_S:
            pruned_at = time.monotonic()
            prune_ray_logs(state.ray_folder)
    return ""


def main() -> None:
    """Runs in its own state folder."""
    folder, launch_input = StateFolder(Path.cwd()), LaunchInput()
    start_logging(folder.logs / "supervisor.log")
    raise_file_limit()
    settings, state = launch_input.take(JoinSettings), folder.read()
    assert state is not None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            state.error = _follow(folder, state, settings, launch_input)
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
