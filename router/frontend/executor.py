"""Slow work of one kind, kept off the event loop so that it does not hold up the streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from router.errors import ApiError

T = TypeVar("T")


class BoundedExecutor:
    def __init__(self, name: str, most_waiting: int) -> None:
        """`name` is a plural: what waits."""
        self._name, self._most_waiting = name, most_waiting
        self._thread = ThreadPoolExecutor(1, name)
        self._waiting = 0

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._waiting >= self._most_waiting:
            raise ApiError(429, f"Too many {self._name} wait to be read. Try again shortly.")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        finally:
            self._waiting -= 1
