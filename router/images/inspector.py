"""Has each new image decoded and laid out in a helper process, before any worker sees it.

The process starts with the first image. It takes one image at a time, in order of arrival.
"""

import asyncio
import logging
import os
import signal
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import msgspec

from engine.child_process import ChildProcess, start_child
from engine.errors import ImageError
from engine.models.spec.vision import VisionSpec
from engine.vision.inspection import INSPECTOR_MODULE, MAX_CPU_S, ImageLayout, Verdict
from router.errors import ApiError

log = logging.getLogger(__name__)

_TIMEOUT_S = 120  # The process limits its own CPU time, so this only finds a frozen one.
_NICENESS = 5  # On shared cores, the running streams go first.
_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 500  # This is about what an entry takes besides its text.
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGFPE)
_VERDICTS: msgspec.msgpack.Decoder[Verdict] = msgspec.msgpack.Decoder(Verdict)


class ImageInspector:
    def __init__(self, vision: VisionSpec) -> None:
        self._vision = vision
        # Only this thread talks to the process, which dies with the thread that started it.
        self._thread = ThreadPoolExecutor(1, "images")
        self._child: ChildProcess | None = None
        # A key has the tenant, so that no reply's speed tells what another tenant has sent.
        self._known: OrderedDict[tuple[str, bytes], Verdict] = OrderedDict()
        self._known_bytes = 0

    async def inspect(self, data: bytes, digest: bytes, tenant: str) -> ImageLayout:
        """Raises an ImageError if the image is at fault."""
        if (key := (tenant, digest)) not in self._known:
            loop = asyncio.get_running_loop()
            self._remember(key, await loop.run_in_executor(self._thread, self._ask, key, data))
        self._known.move_to_end(key)
        if isinstance(verdict := self._known[key], str):
            raise ImageError(verdict)
        return verdict

    def close(self) -> None:
        if child := self._child:
            child.process.kill()  # This frees the thread, if it waits for an answer.
        self._thread.submit(self._stop)

    def _remember(self, key: tuple[str, bytes], verdict: Verdict) -> None:
        if key in self._known:
            return
        self._known_bytes += _size_bytes(verdict)
        while self._known and self._known_bytes > _CACHE_BYTES:
            self._known_bytes -= _size_bytes(self._known.popitem(last=False)[1])
        self._known[key] = verdict

    def _ask(self, key: tuple[str, bytes], data: bytes) -> Verdict:
        if verdict := self._known.get(key):  # Another request has sent the same image meanwhile.
            return verdict
        if self._child and self._child.process.poll() is not None:
            self._stop()
        has_started = False
        try:
            child = self._child or self._start()
            has_started = True
            child.connection.send_bytes(data)
            return _VERDICTS.decode(child.receive(_TIMEOUT_S))
        except (EOFError, OSError) as error:
            code = self._stop()
            log.warning("the image inspector has ended with the code %s: %r", code, error)
        if code == -signal.SIGPROF:
            return f"it needs more than {MAX_CPU_S} s of CPU time to decode"
        if has_started and code in _CRASHES:
            return "its file crashes the decoder"
        raise ApiError(503, "The images could not be checked. Try again shortly.")

    def _start(self) -> ChildProcess:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        environment = os.environ | threads | {"CUDA_VISIBLE_DEVICES": ""}
        self._child = child = start_child(
            INSPECTOR_MODULE, self._vision, stall_timeout_s=_TIMEOUT_S, environment=environment
        )
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        os.setpriority(os.PRIO_PROCESS, child.process.pid, niceness)
        child.receive(_TIMEOUT_S)
        return child

    def _stop(self) -> int | None:
        """Returns the process's exit code."""
        child, self._child = self._child, None
        if not child:
            return None
        child.kill()
        return child.process.returncode


def _size_bytes(verdict: Verdict) -> int:
    return _ENTRY_BYTES + len(verdict if isinstance(verdict, str) else verdict.text)
