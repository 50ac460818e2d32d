"""Has each new grammar tried in the sandbox, before any worker sees it.

A grammar's cost cannot be told from its text. So it is first tried under low limits, and moves to
the next lane only if it overruns them. Each lane runs one trial at a time, in order of arrival.
A small grammar therefore never waits for a slow one to finish, and a slow one does not starve.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import psutil

from engine.child_process import ChildProcess, start_child
from engine.config import TokenizerSource
from router.errors import ApiError
from router.structured import sandbox
from router.structured.lark import Grammar, grammar_refused
from router.structured.sandbox import Limits, Verdict

_LANES = (
    Limits(cpu_s=0.05, memory_mib=16, niceness=0),
    Limits(cpu_s=0.5, memory_mib=48, niceness=5),
    Limits(cpu_s=3, memory_mib=96, niceness=10),
)
_QUICK_BYTES = 32 << 10  # A longer grammar skips the first lane.
_MAX_WAITING_MIB = 16  # The grammars in each lane may have this size in all.
_TIMEOUT_S = 60
_CACHED_VERDICTS = 1024  # A verdict has a few hundred characters at most.


class _Lane:
    def __init__(self, limits: Limits, max_waiting: int) -> None:
        self.limits, self._max_waiting = limits, max_waiting
        self._lock = asyncio.Lock()
        self._waiting = self._waiting_bytes = 0

    @contextlib.asynccontextmanager
    async def turn(self, size_bytes: int) -> AsyncIterator[None]:
        if self._waiting >= self._max_waiting or self._waiting_bytes >= _MAX_WAITING_MIB << 20:
            limit = f"The limit is {self._max_waiting} grammars or {_MAX_WAITING_MIB} MiB."
            raise ApiError(429, f"Too many grammars wait to be checked. {limit} Try again shortly.")
        self._waiting += 1
        self._waiting_bytes += size_bytes
        try:
            async with self._lock:
                yield
        finally:
            self._waiting -= 1
            self._waiting_bytes -= size_bytes


class GrammarChecker:
    def __init__(self, source: Callable[[], TokenizerSource], max_waiting: int) -> None:
        self._source = source
        self._lanes = [_Lane(limits, max_waiting) for limits in _LANES]
        # The sandbox dies with the thread that started it, so that thread has to last.
        self._starter = ThreadPoolExecutor(1, "grammars")
        self._sandbox: Future[ChildProcess] | None = None
        # Each grammar's hash leads to its fault, and to whether it is slow.
        self._known: OrderedDict[bytes, tuple[str, bool]] = OrderedDict()

    async def require_valid(self, grammar: Grammar) -> bool:
        """Returns whether the grammar is slow to compile. Cancelling the call ends its trial."""
        text = msgspec.json.encode(grammar.text) + b"\n"
        fault, is_slow = await self._check(hashlib.sha256(text).digest(), text)
        if fault:
            raise grammar_refused(grammar.field, fault)
        return is_slow

    def close(self) -> None:
        started, self._sandbox = self._sandbox, None
        if started:
            started.add_done_callback(_kill)

    async def _check(self, name: bytes, text: bytes) -> tuple[str, bool]:
        for lane in self._lanes if len(text) <= _QUICK_BYTES else self._lanes[1:]:
            if name in self._known:
                break
            async with lane.turn(len(text)):
                if name in self._known:  # Another client has sent the same grammar.
                    break
                verdict = await self._try(text, lane.limits)
                if not verdict.is_over_limit or lane is self._lanes[-1]:
                    self._known[name] = verdict.fault, lane is not self._lanes[0]
                    break
        self._known.move_to_end(name)
        if len(self._known) > _CACHED_VERDICTS:
            self._known.popitem(last=False)
        return self._known[name]

    async def _try(self, text: bytes, limits: Limits) -> Verdict:
        if self._sandbox and _has_ended(self._sandbox):
            self.close()
        started = self._sandbox = self._sandbox or self._starter.submit(self._start)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                child = await asyncio.shield(asyncio.wrap_future(started))
                return await _ask(child, text, limits)
        except (EOFError, OSError) as error:
            if self._sandbox is started and isinstance(error, TimeoutError | BlockingIOError):
                self.close()  # It is frozen.
            raise ApiError(503, "The grammar could not be checked. Try again shortly.") from error

    def _start(self) -> ChildProcess:
        # With more arenas, malloc would reserve memory in advance, which no trial's limit counts.
        environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
        child = start_child(
            sandbox.__name__, self._source(), stall_timeout_s=_TIMEOUT_S, environment=environment
        )
        try:
            child.receive(_TIMEOUT_S)
        except (EOFError, OSError):
            child.kill()
            raise
        os.set_blocking(child.connection.fileno(), False)
        return child


async def _ask(child: ChildProcess, text: bytes, limits: Limits) -> Verdict:
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    with ours:
        with theirs, socket.socket(fileno=os.dup(child.connection.fileno())) as control:
            socket.send_fds(control, [msgspec.json.encode(limits)], [theirs.fileno()])
        ours.setblocking(False)
        await loop.sock_sendall(ours, text)
        line = b""
        while not line.endswith(b"\n"):
            if not (piece := await loop.sock_recv(ours, 4096)):
                raise EOFError("the trial ended without a verdict")
            line += piece
    return msgspec.json.decode(line, type=Verdict)


def _has_ended(started: Future[ChildProcess]) -> bool:
    if not started.done():
        return False
    return started.exception() is not None or started.result().process.poll() is not None


def _kill(started: Future[ChildProcess]) -> None:
    if started.exception():
        return
    child = started.result()
    if child.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for fork in psutil.Process(child.process.pid).children():
                fork.kill()
    child.kill()
