"""A thread with a bounded queue, which keeps one kind of slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from router.errors import ApiError

T = TypeVar("T")


class BoundedExecutor:
    def __init__(self, name: str, max_waiting: int) -> None:
        """`name` says, in the plural, what waits. A client may see it in an error."""
        self._name, self._max_waiting = name, max_waiting
        self._thread = ThreadPoolExecutor(1, name)
        self._waiting = 0

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._waiting >= self._max_waiting:
            raise ApiError(429, f"Too many {self._name} wait to be read. Try again shortly.")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        finally:
            self._waiting -= 1
