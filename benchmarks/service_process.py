"""Runs a router or the dispatcher in a process of its own, as a cluster does but without Ray."""

import contextlib
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from cluster.ray_runtime.actors import ServiceActor

_TIMEOUT_S = 60


class ServiceProcess:
    def __init__(self, pid: int, pipe: Connection) -> None:
        self._process, self._pipe = psutil.Process(pid), pipe

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls one of the service's methods, or reads one of its attributes."""
        self._pipe.send((name, arguments))
        if not self._pipe.poll(_TIMEOUT_S):
            raise TimeoutError(f"the service's process does not answer `{name}`")
        return self._pipe.recv()

    def cpu_s(self) -> float:
        """Returns the user and system time of all its threads so far."""
        return float(self.call("cpu_s"))

    def resident_mb(self) -> float:
        return self._process.memory_info().rss / 1e6

    def clients(self, port: int) -> int:
        return sum(
            each.laddr[1:] == (port,) and each.status == psutil.CONN_ESTABLISHED
            for each in self._process.net_connections("tcp")
        )


@contextlib.contextmanager
def service_process(kind: str, cpu: int, *settings: Any) -> Iterator[ServiceProcess]:
    pipe, services_pipe = multiprocessing.Pipe()
    with tempfile.NamedTemporaryFile("r") as log:
        process = multiprocessing.get_context("spawn").Process(
            target=_host, args=(kind, cpu, settings, log.name, services_pipe), daemon=True
        )
        process.start()
        services_pipe.close()  # The process's death then ends a call at once.
        assert process.pid
        try:
            yield ServiceProcess(process.pid, pipe)
            pipe.send(None)
            process.join(10)
        except Exception as error:
            error.add_note(f"The {kind}'s log ends:\n" + "".join(log.readlines()[-30:]))
            raise
        finally:
            process.kill()


def _host(kind: str, cpu: int, settings: tuple[Any, ...], log_path: str, pipe: Connection) -> None:
    os.sched_setaffinity(0, [cpu])
    host = ServiceActor(kind, log_path, {})
    host.load(*settings)
    serving = threading.Thread(target=host.call, args=["serve"], daemon=True)
    serving.start()
    while call := pipe.recv():
        name, arguments = call
        pipe.send(time.process_time() if name == "cpu_s" else host.call(name, *arguments))
    host.call("stop")
    serving.join()
