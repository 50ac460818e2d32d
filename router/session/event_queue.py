"""A request's events, on their way from the session to the task that writes its reply."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from engine.protocol.messages import Token
from router.dispatch.actions import Event
from router.session.messages import Admitted

# When this many events wait for a client, its request is taken off the workers.
MAX_BACKLOG = 1024


class EventQueue:
    """It has one reader. An asyncio.Queue costs several times as much."""

    __slots__ = ("_backlog", "_is_paused", "_loop", "_max_backlog", "_next", "on_paused", "pause")

    def __init__(self, choices: int) -> None:
        # One step may bring a few events for each choice before the reader has its turn.
        self._max_backlog = MAX_BACKLOG + 4 * (choices - 1)
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Event | Admitted] | None = None
        self._backlog: deque[Event | Admitted] = deque()
        self._is_paused = False
        self.pause: Callable[[bool], None] | None = None  # It pauses the request, or resumes it.
        # It is called whenever the request is paused because its client does not read.
        self.on_paused: Callable[[], None] | None = None

    def put(self, event: Event | Admitted) -> None:
        if self._next is not None and not self._next.done():
            return self._next.set_result(event)
        self._backlog.append(event)
        if len(self._backlog) >= self._max_backlog and isinstance(event, Token):
            self._set_paused(True)

    def get(self) -> Awaitable[Event | Admitted]:
        """A reader that is cancelled here may miss an event, so it must not read on."""
        self._next = self._loop.create_future()
        if self._backlog:
            self._next.set_result(self._backlog.popleft())
        elif self._is_paused:
            self._set_paused(False)
        return self._next

    def _set_paused(self, is_paused: bool) -> None:
        if self.pause and is_paused != self._is_paused:
            self._is_paused = is_paused
            self.pause(is_paused)
            if is_paused and self.on_paused:
                self.on_paused()
