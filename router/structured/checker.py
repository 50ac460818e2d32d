"""Compiles each new grammar in a process of its own, before any worker sees it.

A client writes the grammar. A long chain of `$ref`s overflows llguidance's stack, and a short
pattern can keep it busy for minutes. Here either costs only this process.
"""

import contextlib
import hashlib
import math
import resource
import signal
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.connection import Connection

from engine.child_process import ChildProcess, join_parent, start_child
from engine.config import TokenizerSource
from engine.sampling.grammar import GrammarError, Grammars
from router.errors import ApiError
from router.executor import BoundedExecutor
from router.structured.lark import Grammar

_MAX_CPU_S = 3
_MAX_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # This is at most half of what a worker's threads have.
_TIMEOUT_S = 60
_CACHED_GRAMMARS = 1024
_FAULT_BY_EXIT_CODE = {
    -signal.SIGXCPU: f"it takes more than {_MAX_CPU_S} s to compile",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGBUS: "it is nested too deeply",
    -signal.SIGABRT: "it is too large to compile",
}


class GrammarChecker:
    def __init__(self, source: Callable[[], TokenizerSource], max_waiting: int) -> None:
        self._source = source
        self._thread = BoundedExecutor("grammars", max_waiting)
        self._child: ChildProcess | None = None
        self._faults: OrderedDict[bytes, str] = OrderedDict()  # A valid grammar has no fault.

    async def require_valid(self, grammar: Grammar) -> None:
        name = hashlib.sha256(text := grammar.text.encode()).digest()
        if (fault := self._faults.get(name)) is None:
            fault = self._faults[name] = await self._thread.run(self._find_fault, text)
            if len(self._faults) > _CACHED_GRAMMARS:
                self._faults.popitem(last=False)
        if fault:
            message = f"`{grammar.field}` cannot be enforced: {fault}."
            raise ApiError(400, message, grammar.field, "invalid_grammar")

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def _find_fault(self, text: bytes) -> str:
        if self._child and self._child.process.poll() is not None:
            self.close()
        child = self._child = self._child or start_child(
            __name__, self._source(), stall_timeout_s=_TIMEOUT_S
        )
        with contextlib.suppress(EOFError, OSError):
            child.connection.send_bytes(text)
            return child.receive(_TIMEOUT_S).decode()
        self.close()
        if fault := _FAULT_BY_EXIT_CODE.get(child.process.returncode):
            return fault
        raise ApiError(503, "The grammar could not be checked. Try again shortly.")


def _limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # The system's own limit is lower.
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _serve(source: TokenizerSource, connection: Connection) -> None:
    """Runs in the child, and answers each grammar with its fault."""
    with contextlib.suppress(EOFError, OSError):
        grammars = Grammars(source)
        with contextlib.suppress(GrammarError):
            _ = grammars.tokenizer  # Loading it must not count against the first grammar.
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
    threading.Thread(target=_serve, args=join_parent(TokenizerSource)).start()
