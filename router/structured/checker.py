"""Trying each new grammar in a process of its own, before any worker sees it.

A client writes the grammar. A long chain of `$ref`s overflows llguidance's stack, and a short
pattern can keep it busy for minutes. Here either costs only this process.
"""

import contextlib
import hashlib
import math
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.connection import Connection

import msgspec

from engine.config import TokenizerSource
from engine.sampling.grammar import GrammarError, Grammars
from router.errors import ApiError
from router.frontend.executor import BoundedExecutor
from router.structured.grammar import Grammar

_MAX_CPU_S = 3
_MAX_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # At most half of what a worker's threads have.
_PATIENCE_S = 60
_REMEMBERED = 1024
_DEATHS = {
    -signal.SIGXCPU: f"it takes more than {_MAX_CPU_S} s to compile",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGBUS: "it is nested too deeply",
    -signal.SIGABRT: "it is too large to compile",
}


class GrammarChecker:
    def __init__(self, source: Callable[[], TokenizerSource], most_waiting: int) -> None:
        self._source = source
        self._thread = BoundedExecutor("grammars", most_waiting)
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._faults: OrderedDict[bytes, str] = OrderedDict()  # Empty for a good grammar.

    async def require_valid(self, grammar: Grammar) -> None:
        name = hashlib.sha256(text := grammar.text.encode()).digest()
        if (fault := self._faults.get(name)) is None:
            fault = self._faults[name] = await self._thread.run(self._try, text)
            if len(self._faults) > _REMEMBERED:
                self._faults.popitem(last=False)
        if fault:
            message = f"`{grammar.field}` cannot be enforced: {fault}."
            raise ApiError(400, message, grammar.field, "invalid_grammar")

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].wait()
            child[1].close()

    def _try(self, text: bytes) -> str:
        if self._child and self._child[0].poll() is not None:
            self.close()
        is_new = self._child is None
        process, connection = self._child = self._child or _start()
        with contextlib.suppress(EOFError, OSError, subprocess.TimeoutExpired):
            if is_new:
                connection.send_bytes(msgspec.msgpack.encode(self._source()))
            connection.send_bytes(text)
            if connection.poll(_PATIENCE_S):
                return connection.recv_bytes().decode()
        self.close()
        if fault := _DEATHS.get(process.returncode):
            return fault
        raise ApiError(503, "The grammar could not be checked. Try again shortly.")


def _start() -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=theirs.fileno())
    return process, Connection(ours.detach())


def _limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower.
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _serve() -> None:
    """The child. It ends with the router, which holds the other end of its input."""
    connection = Connection(sys.stdin.fileno())
    with contextlib.suppress(EOFError, OSError):
        grammars = Grammars(msgspec.msgpack.decode(connection.recv_bytes(), type=TokenizerSource))
        with contextlib.suppress(GrammarError):
            _ = grammars.tokenizer  # Not in the first grammar's time.
        while True:
            text, fault = connection.recv_bytes().decode(), ""
            _limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + _MAX_CPU_S)
            try:
                grammars.matcher(text)
            except GrammarError as error:
                fault = str(error) or "llguidance gave no reason"
            connection.send_bytes(fault.encode())


if __name__ == "__main__":
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_DATA, _MAX_MEMORY_BYTES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
