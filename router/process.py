"""What the routers' processes and the dispatcher's have in common: one event loop."""

import asyncio
import gc
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

# One step of a thousand streams makes thousands of objects that the next step frees. At Python's
# threshold of 700, they alone set off full collections, which stall every stream. The thresholds
# of the older generations are lowered, so that real garbage waits about as long as by default.
_GC_THRESHOLDS = (10_000, 2, 2)
# While another thread works, the event loop waits this long for the GIL at each system call.
_GIL_SWITCH_S = 0.0005


class EventLoop:
    """One thread runs it. The supervisor's calls come on other threads."""

    def __init__(self) -> None:
        self._loop: Future[asyncio.AbstractEventLoop] = Future()

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        async def serve() -> None:
            self._loop.set_result(asyncio.get_running_loop())
            await main

        gc.set_threshold(*_GC_THRESHOLDS)
        sys.setswitchinterval(_GIL_SWITCH_S)
        try:
            uvloop.run(serve())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """It also waits until the loop runs."""
        return asyncio.run_coroutine_threadsafe(work, self._loop.result()).result()

    def call(self, function: Callable[[], T]) -> T:
        async def on_the_loop() -> T:
            return function()

        return self.wait_for(on_the_loop())
