"""The workers as one service: a resume record goes in, and its tokens come out in order."""

import asyncio
import contextlib
import functools
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

import zmq

from engine.protocol.messages import Message, Report, ResumeRecord, Returned, Role, Token, Tokens
from router.config import RouterSettings, RouterView, WorkerEntry
from router.dispatch.actions import Event, Failed, Send, request_id_of
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError, no_decode_worker
from router.workers.connection import WorkerLink
from router.workers.link_check import LinkChecker
from router.workers.registry import WorkerRegistry

_TICK_S = 0.25
# Tokens that wait for a client before its request is taken off the workers.
MAX_BACKLOG = 1024
# How long a router that has a decode worker waits for the others before it opens.
_OPENING_S = 10


class Events:
    """A request's events, for its one reader. An asyncio.Queue costs several times as much."""

    __slots__ = ("_loop", "_next", "backlog", "most_waiting", "on_drained", "request_ids")

    def __init__(self, request_ids: list[str]) -> None:
        self.request_ids = request_ids  # One for each choice.
        # One step may bring a few events for each choice before the reader has its turn.
        self.most_waiting = MAX_BACKLOG + 4 * (len(request_ids) - 1)
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Event] | None = None
        self.backlog: deque[Event] = deque()
        self.on_drained: Callable[[], None] | None = None  # Called once.

    def put(self, event: Event) -> None:
        if self._next is None or self._next.done():
            self.backlog.append(event)
        else:
            self._next.set_result(event)

    def get(self) -> Awaitable[Event]:
        """A reader that is cancelled here may miss an event, so it must not read on."""
        self._next = self._loop.create_future()
        if self.backlog:
            self._next.set_result(self.backlog.popleft())
        elif self.on_drained:
            on_drained, self.on_drained = self.on_drained, None
            on_drained()
        return self._next


class EngineClient:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.registry = WorkerRegistry(settings.workers)
        self.dispatcher = Dispatcher(
            self.registry,
            settings.max_queued_requests,
            settings.failover_timeout_s,
            settings.routing,
        )
        self._link_checker = LinkChecker(self.dispatcher)
        self._links: dict[str, tuple[WorkerEntry, WorkerLink, asyncio.Task[None]]] = {}
        self._events: dict[str, Events] = {}
        self._closed_because: str | None = "The cluster is still starting."
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self) -> None:
        with zmq.Context() as self._context:
            async with asyncio.TaskGroup() as self._tasks:
                self.update(self.registry.entries.values())
                while True:
                    await asyncio.sleep(_TICK_S)
                    self._act()

    def update(self, entries: Iterable[WorkerEntry]) -> RouterView:
        """Takes the supervisor's list of workers, and says what the router sees of them."""
        self.registry.replace(entries)
        serving = {
            n: entry for n, entry in self.registry.entries.items() if entry.state == "serving"
        }
        for name, (entry, _, task) in list(self._links.items()):
            if serving.get(name) != entry:
                # The supervisor may know of a death before the link does.
                is_planned = (
                    name not in self.registry.entries or self.registry.entries[name].is_leaving
                )
                self.dispatcher.lose(name, "the supervisor has stopped it", has_died=not is_planned)
                self._act()
                del self._links[name]
                task.cancel()
        for name in serving.keys() - self._links.keys() if self._tasks else ():
            take, lose = functools.partial(self._take, name), functools.partial(self._lose, name)
            link = WorkerLink(
                self._context,
                serving[name].address,
                take,
                lose,
                self._settings.silence_timeout_s,
                self._settings.secret,
            )
            assert self._tasks is not None
            self._links[name] = serving[name], link, self._tasks.create_task(link.run())
        self.dispatcher.review()
        self._act()
        return RouterView(
            is_open=self._closed_because is None,
            alive=list(self.registry.alive),
            checked=[name for name in self.registry.alive if self._link_checker.has_verdicts(name)],
            silent=[name for name, (_, link, _) in self._links.items() if link.is_silent],
            failures=self._link_checker.failures(),
        )

    def require_capacity(self) -> None:
        self.dispatcher.require_room()

    def block_pool_tokens(self, role: Role) -> int | None:
        return self.registry.pool_tokens(role)

    def trouble(self) -> str | None:
        return self.unready_reason()

    def unready_reason(self) -> str | None:
        """Why a new request could not be served now."""
        return self._closed_because or (
            None if self.registry.has_decode else str(no_decode_worker())
        )

    def require_open(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)

    @contextlib.contextmanager
    def generate(self, prompts: Iterable[tuple[Sequence[str], ResumeRecord]]) -> Iterator[Events]:
        """Takes each prompt with its choices' ids. When the block is left, they end everywhere."""
        request_ids: list[str] = []
        for choice_ids, record in prompts:
            self.dispatcher.add_choices(choice_ids, record)
            request_ids += choice_ids
        with self._following(request_ids) as events:
            yield events

    def cancel(self, request_id: str) -> None:
        """Ends one choice."""
        self.dispatcher.cancel(request_id)
        self._act()

    async def complete(self, record: ResumeRecord, only: Iterable[str]) -> None:
        """Runs a request of the router's own to its end."""
        self.dispatcher.submit(request_id := f"trial-{secrets.token_hex(4)}", record, only)
        with self._following([request_id]) as events:
            while not (isinstance(event := await events.get(), Token) and event.finish_reason):
                if isinstance(event, Failed):
                    raise event.error

    async def open(self) -> None:
        """Admits requests once each link has had its trial, or a missing worker its time."""
        while not self.registry.has_decode:
            await asyncio.sleep(0.02)
        deadline = time.monotonic() + _OPENING_S
        while time.monotonic() < deadline and not all(
            map(self._link_checker.has_verdicts, self._links)
        ):
            await asyncio.sleep(0.02)
        self._closed_because = None

    async def drain(self, timeout_s: float) -> None:
        self._closed_because = "The cluster is shutting down."
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._events:
                    await asyncio.sleep(0.02)
        self.dispatcher.fail_all(ApiError(503, "The cluster shut down before the answer ended."))
        self._act()

    def _take(self, engine_id: str, message: Message) -> None:
        match message:
            case Tokens():
                self.dispatcher.tokens(engine_id, message)
            case Returned():
                self.dispatcher.returned(engine_id, message)
            case Report():
                self.dispatcher.report(engine_id, message)
        self._act()

    def _lose(self, engine_id: str, reason: str) -> None:
        if engine_id in self.registry.alive:
            self.dispatcher.lose(engine_id, reason)
            self._act()
            for name in self.registry.alive:  # Its requests may wait for a sign of life from these.
                self._links[name][1].poll()

    @contextlib.contextmanager
    def _following(self, request_ids: list[str]) -> Iterator[Events]:
        events = Events(request_ids)
        self._events |= dict.fromkeys(request_ids, events)
        try:
            self._act()
            yield events
        finally:
            for request_id in reversed(request_ids):  # A scout last, or another would succeed it.
                del self._events[request_id]
                self.dispatcher.cancel(request_id)
            self._act()

    def _resume(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self.dispatcher.resume(request_id)
        self._act()

    def _act(self) -> None:
        now = time.monotonic()
        while actions := self._link_checker.poll(now):
            for action in actions:
                if isinstance(action, Send):
                    self._links[action.engine_id][1].send(action.message)
                elif events := self._events.get(request_id := request_id_of(action)):
                    events.put(action)
                    if len(events.backlog) >= events.most_waiting and isinstance(action, Token):
                        events.on_drained = functools.partial(self._resume, events.request_ids)
                        self.dispatcher.pause(request_id)
