"""The process in which a client's grammar is tried, and what it says to the router.

A long chain of `$ref`s overflows llguidance's stack, and a short pattern can keep it busy for
minutes. So this process only loads the tokenizer, and forks for each trial. A fork has limits of
its own, shares the tokenizer's memory, and can be killed without the cost of loading that again.

The router passes a new socket for each trial, with the trial's `Limits`. On that socket it writes
the grammar and reads a `Verdict`, each as a line of JSON. Closing the socket sooner ends the trial.
"""

import contextlib
import os
import random
import resource
import select
import signal
import socket
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import msgspec
import psutil

from engine.child_process import join_parent
from engine.config import TokenizerSource
from engine.sampling.grammar import GrammarError, Grammars

_STACK_BYTES = 1 << 20  # This is at most half of what a worker's threads have.
_SAMPLED_TOKENS = 32


class Limits(msgspec.Struct, frozen=True):
    cpu_s: float
    memory_mib: int
    niceness: int


class Verdict(msgspec.Struct, frozen=True):
    fault: str = ""  # A valid grammar has none.
    is_over_limit: bool = False  # Then the grammar may still pass under higher limits.


class _Trial(NamedTuple):
    pid: int
    limits: Limits
    router: socket.socket


def _sample(grammars: Grammars, text: str) -> None:
    """Follows the grammar at random for a few tokens, since its masks are made only on demand."""
    matcher, chance, token_id = grammars.matcher(text), random.Random(0), 0
    for position in range(_SAMPLED_TOKENS):
        try:
            mask = int.from_bytes(matcher.mask(position, token_id), "little")
        except GrammarError as error:
            if error.is_dead_end:
                return  # A model may well avoid it.
            raise
        if matcher.is_complete:
            return
        # Short tokens have low ids, and they are the ones that close a string or an object.
        first = int(mask.bit_length() ** chance.random()) - 1
        later = mask >> first
        token_id = first + (later & -later).bit_length() - 1


def _set_limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower.
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _run_trial(grammars: Grammars, limits: Limits, router: socket.socket) -> NoReturn:
    """Runs in a fork. Its exit code is 0 if it has sent the verdict."""
    try:
        os.nice(limits.niceness)
        text = msgspec.json.decode(router.makefile("rb").readline(), type=str)
        # Rust prints a message as it aborts, and a client must not be able to fill the log.
        log = os.dup(sys.stderr.fileno())
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        size_bytes = psutil.Process().memory_info().vms
        _set_limit(resource.RLIMIT_AS, size_bytes + (limits.memory_mib << 20))
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)
        verdict = Verdict()
        try:
            _sample(grammars, text)
        except GrammarError as error:
            verdict = Verdict(str(error) or "llguidance gave no reason")
        except MemoryError:
            os.abort()
        except Exception:
            os.write(log, traceback.format_exc().encode())
            raise
        _send(router, verdict)
        os._exit(0)
    finally:
        os._exit(1)


def _send(router: socket.socket, verdict: Verdict) -> None:
    with contextlib.suppress(OSError):  # The router has hung up.
        router.sendall(msgspec.json.encode(verdict) + b"\n")


def _finish(trial: _Trial) -> None:
    """Waits for a fork to end. If one of its limits ended it, that is the verdict."""
    cpu_s, memory_mib = trial.limits.cpu_s, trial.limits.memory_mib
    verdicts = {
        signal.SIGPROF: Verdict(f"it needs more than {cpu_s:g} s of CPU time to compile", True),
        signal.SIGABRT: Verdict(f"it needs more than {memory_mib} MiB of memory to compile", True),
        signal.SIGSEGV: Verdict("it is nested too deeply"),
        signal.SIGBUS: Verdict("it is nested too deeply"),
    }
    _, status = os.waitpid(trial.pid, 0)
    if os.WIFSIGNALED(status) and (verdict := verdicts.get(signal.Signals(os.WTERMSIG(status)))):
        _send(trial.router, verdict)
    trial.router.close()


def _serve(source: TokenizerSource, connection: Connection) -> None:
    grammars = Grammars(source)
    with contextlib.suppress(GrammarError):  # Each trial then reports it.
        _ = grammars.tokenizer
    connection.send_bytes(b"ready")
    control = socket.socket(fileno=os.dup(connection.fileno()))
    poller = select.poll()
    poller.register(control, select.POLLIN)
    # Each trial is here twice: under its socket, and under a pipe that closes when its fork ends.
    trials: dict[int, tuple[_Trial, int]] = {}
    while True:
        descriptor, _ = poller.poll()[-1]
        if descriptor in trials:
            trial, pipe = trials[descriptor]
            for watched in (pipe, trial.router.fileno()):
                poller.unregister(watched)
                del trials[watched]
            os.close(pipe)
            os.kill(trial.pid, signal.SIGKILL)  # This changes nothing if it is ending already.
            _finish(trial)
            continue
        # A read ends where passed descriptors do, so it never holds two trials' limits.
        data, passed, _, _ = socket.recv_fds(control, 1024, 1)
        if not passed:
            return
        limits, router = msgspec.json.decode(data, type=Limits), socket.socket(fileno=passed[0])
        pipe, held = os.pipe()
        if (pid := os.fork()) == 0:
            for trial, _ in trials.values():
                trial.router.close()
            _run_trial(grammars, limits, router)
        os.close(held)
        for watched in (pipe, router.fileno()):
            poller.register(watched, select.POLLHUP)
            trials[watched] = _Trial(pid, limits, router), pipe


if __name__ == "__main__":
    _set_limit(resource.RLIMIT_CORE, 0)
    threading.stack_size(_STACK_BYTES)  # A fork runs on the stack of the thread that made it.
    # Python warns of a fork beside other threads, but the main thread only waits.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    server = threading.Thread(target=_serve, args=join_parent(TokenizerSource))
    server.start()
    server.join()
