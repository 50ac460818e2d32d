"""Runs each part in a process of its own, so that a GPU fault ends that process alone."""

import contextlib
import inspect
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

Result = dict[str, Any]
_EXIT_WAIT_S = 5


class Job(NamedTuple):
    name: str
    function: str
    limit_s: float
    arguments: dict[str, Any]


def run_at_once(jobs: Sequence[Job]) -> Generator[tuple[str, Result]]:
    """Yields each job's name and result as soon as it ends."""
    context = multiprocessing.get_context("forkserver")
    # These take seconds to import, and neither touches the GPU until it is used.
    context.set_forkserver_preload(["torch", "triton"])
    running: dict[Connection, tuple[Job, BaseProcess]] = {}
    try:
        for job in jobs:
            reader, writer = context.Pipe(duplex=False)
            with writer:
                started = context.Process(target=_run, args=(job, writer))
                started.start()
            running[reader] = job, started
        started_at = time.monotonic()
        while running:
            soonest = min(running, key=lambda each: running[each][0].limit_s)
            ready = wait([*running], started_at + running[soonest][0].limit_s - time.monotonic())
            ended = next((each for each in running if each in ready), soonest)
            job, process = running[ended]
            result = _read(ended, process) if ready else _failure("it ran out of time")
            _end(running.pop(ended)[1])
            yield job.name, result | {"elapsed_s": round(time.monotonic() - started_at, 1)}
    finally:
        for _, process in running.values():
            _end(process)


def _run(job: Job, results: Connection) -> None:
    os.setpgid(0, 0)  # Its own workers then end with it.
    try:
        from gpucheck import machine  # Only a part's process may import what uses the GPU.

        function, offered = pkgutil.resolve_name(job.function), machine.part_arguments()
        wanted = inspect.signature(function).parameters
        arguments = {k: v for k, v in (offered | job.arguments).items() if k in wanted}
        with machine.without_needless_warm_ups():
            results.send({"passed": True} | function(**arguments))
    except Exception as error:
        traceback.print_exc()
        results.send(_failure(f"{type(error).__name__}: {error}"))


def _read(results: Connection, process: BaseProcess) -> Result:
    try:
        return dict(results.recv())
    except EOFError:
        process.join(_EXIT_WAIT_S)
        return _failure(f"its process ended with status {process.exitcode}")


def _failure(reason: str) -> Result:
    return {"passed": False, "error": reason}


def _end(process: BaseProcess) -> None:
    assert process.pid
    process.kill()  # It may not have made its group yet.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
