"""A request's events, on their way from the session to the task that writes its reply."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from engine.protocol.messages import Token
from router.dispatch.actions import Event
from router.session.messages import Admitted

# When this many events wait for a client, its request is taken off the workers.
MAX_BACKLOG = 1024

T = TypeVar("T")
Item = Event | Admitted


class EventQueue:
    """It has one reader. An asyncio.Queue costs several times as much."""

    __slots__ = ("_backlog", "_is_paused", "_max_backlog", "_result", "_take", "on_paused", "pause")

    def __init__(self, choices: int) -> None:
        # One step may bring a few events for each choice before the reader has its turn.
        self._max_backlog = MAX_BACKLOG + 4 * (choices - 1)
        self._take: Callable[[Item], object] | None = None  # It is set while the reader waits.
        self._result: asyncio.Future[Any]
        self._backlog: deque[Item] = deque()
        self._is_paused = False
        self.pause: Callable[[bool], None] | None = None  # It pauses the request, or resumes it.
        # It is called whenever the request is paused because its client does not read.
        self.on_paused: Callable[[], None] | None = None

    def put(self, event: Item) -> None:
        if not (take := self._take):
            self._backlog.append(event)
            if len(self._backlog) >= self._max_backlog and isinstance(event, Token):
                self._set_paused(True)
            return
        try:
            if (result := take(event)) is None:
                return
        except Exception as error:  # It is this request's failure, and must not end the session.
            if not self._result.done():
                self._result.set_exception(error)
        else:
            if not self._result.done():
                self._result.set_result(result)
        self._take = None

    async def read(self, take: Callable[[Item], T | None]) -> T:
        """Hands each event to `take`, until that returns something other than None, or raises.

        `take` runs as an event arrives, so the events that it settles never wake the reader's task.
        A reader that is cancelled here may miss an event, so it must not read on.
        """
        while self._backlog:
            if (result := take(self._backlog.popleft())) is not None:
                return result
        self._set_paused(False)
        self._take, self._result = take, asyncio.get_running_loop().create_future()
        try:
            return cast(T, await self._result)
        finally:
            self._take = None
            del self._result  # An error's traceback would form a cycle with it.

    async def get(self) -> Item:
        return await self.read(lambda event: event)

    def _set_paused(self, is_paused: bool) -> None:
        if self.pause and is_paused != self._is_paused:
            self._is_paused = is_paused
            self.pause(is_paused)
            if is_paused and self.on_paused:
                self.on_paused()
