"""A host's fork server, which imports Ray and torch once and is forked for each worker on a CPU.

The imports are most of a worker's start, and the forks share the memory that they take. The
cluster does not depend on the server: without it, Ray starts each worker as a new process.
"""

import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cluster.host.gpu_probe import Gpu
from cluster.host.process_setup import return_home
from cluster.ray_runtime import setup_worker
from cluster.ray_runtime.actors import import_roles

_REQUEST_S = 5


class _Request(msgspec.Struct, frozen=True):
    command: list[str]
    environment: dict[str, str]


def start_fork_server(ray_folder: str, gpus: Sequence[Gpu]) -> None:
    """Call it before this host's Ray node starts. The server outlives this process."""
    os.environ.pop(setup_worker.SOCKET_VARIABLE, None)
    # Neither macOS's libraries nor a GPU's can be relied on after a fork.
    if sys.platform != "linux" or gpus:
        return
    (path := _socket_path(ray_folder)).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])
    find_fork_server(ray_folder)
    # No rank would use the processes that Ray starts ahead.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")


def find_fork_server(ray_folder: str) -> None:
    """Lets this process's actors ask for a fork, if the host was given a fork server."""
    if (path := _socket_path(ray_folder)).exists():
        os.environ[setup_worker.SOCKET_VARIABLE] = str(path)


def _socket_path(ray_folder: str) -> Path:
    return Path(ray_folder, "fork")  # Only this user can enter the folder.


def use_own_setup_script() -> None:
    """Call it in the process that starts the Ray node."""
    from ray._private import ray_constants

    if setup_worker.SOCKET_VARIABLE in os.environ:
        ray_constants.SETUP_WORKER_FILENAME = setup_worker.__file__


def _import_ahead() -> None:
    gc.disable()  # Imports make long-lived objects by the million, and no garbage to speak of.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Ray does the same before an actor imports.
    importlib.import_module("ray._private.workers.default_worker")
    return_home()
    import_roles()


def _import_requested(connection: socket.socket) -> None:
    connection.settimeout(_REQUEST_S)
    with connection.makefile() as lines:
        modules = lines.readline().split()
    connection.settimeout(None)
    for module in modules:
        importlib.import_module(module)


def _fork_for_each_connection(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with that fork's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the forks.
    with listener:
        while True:
            connection, _ = listener.accept()
            with contextlib.suppress(OSError):  # The setup script then leaves the start to Ray's.
                _import_requested(connection)
                if os.fork() == 0:
                    break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    gc.freeze()  # A collection would write to the server's objects, and so copy their pages.
    gc.enable()
    return connection


def _become_worker(connection: socket.socket) -> None:
    try:
        connection.sendall(b"!")
        with connection.makefile("rb") as lines:
            request = msgspec.json.decode(lines.readline(), type=_Request)
    except (OSError, msgspec.DecodeError):  # The setup script has stopped waiting.
        return
    os.setpgid(0, 0)  # Ray ends a worker's whole process group with it.
    os.environ.update(request.environment)
    sys.argv = request.command
    runpy.run_path(request.command[0], run_name="__main__")


def main() -> None:
    """The argument is the descriptor of the listening socket."""
    _import_ahead()
    with _fork_for_each_connection(socket.socket(fileno=int(sys.argv[1]))) as connection:
        _become_worker(connection)


if __name__ == "__main__":
    main()
