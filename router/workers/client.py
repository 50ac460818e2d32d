"""The workers as one service: a resume record goes in, and its tokens come out in order.

This module runs the dispatcher on the event loop, with a connection to each worker.
"""

import asyncio
import contextlib
import functools
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import zmq

from engine.protocol.messages import Message, Report, ResumeRecord, Returned, Role, Token, Tokens
from router.config import ClusterView, DispatcherView, RouterSettings, WorkerEntry
from router.dispatch.actions import Event, Failed, Send, request_id_of
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError, no_decode_worker
from router.routing.registry import WorkerRegistry
from router.tenants import TenantTable
from router.workers.connection import WorkerConnection

_TICK_S = 0.25
# When this many events wait for a client, its request is taken off the workers.
MAX_BACKLOG = 1024
# A router that has a decode worker waits this long for the other workers before it opens.
_OPENING_S = 10
# Hashing and sending this many tokens of prompts takes a few milliseconds. The dispatcher then
# rests, so that the event loop can serve the streams.
DISPATCH_BUDGET_TOKENS = 1 << 15
_DISPATCH_REST_S = 0.002


class EventQueue:
    """A request's events, for its one reader. An asyncio.Queue costs several times as much."""

    __slots__ = (
        "_loop",
        "_next",
        "backlog",
        "max_backlog",
        "on_drained",
        "on_paused",
        "request_ids",
    )

    def __init__(self, request_ids: list[str]) -> None:
        self.request_ids = request_ids  # Each choice has its own id.
        # One step may bring a few events for each choice before the reader has its turn.
        self.max_backlog = MAX_BACKLOG + 4 * (len(request_ids) - 1)
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Event] | None = None
        self.backlog: deque[Event] = deque()
        self.on_drained: Callable[[], None] | None = None  # It is called once, and then unset.
        # It is called whenever the request is paused because its client does not read.
        self.on_paused: Callable[[], None] | None = None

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


class _Peer(NamedTuple):
    entry: WorkerEntry
    connection: WorkerConnection
    task: asyncio.Task[None]


class EngineClient:
    def __init__(
        self,
        settings: RouterSettings,
        tenants: TenantTable | None = None,
        workers: Iterable[WorkerEntry] = (),
    ) -> None:
        self._settings = settings
        self.registry = WorkerRegistry(workers)
        self.dispatcher = Dispatcher(
            self.registry,
            settings.config.max_queued_requests,
            settings.config.failover_timeout_s,
            settings.routing,
            budget_tokens=DISPATCH_BUDGET_TOKENS,
            tenants=tenants,
        )
        self._renewal: asyncio.TimerHandle | None = None
        self.link_health = self.dispatcher.link_health
        self._peers: dict[str, _Peer] = {}
        self._readers: dict[str, EventQueue] = {}  # The keys are request ids.
        self._closed_because: str | None = "The cluster is still starting."
        self._tasks: asyncio.TaskGroup | None = None

    # The frontend calls these methods.

    def unready_reason(self) -> str | None:
        """Says why a new request could not be served now."""
        if self._closed_because:
            return self._closed_because
        return None if self.link_health.has_decode else str(no_decode_worker())

    def require_open(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)

    def require_capacity(self, tenant: str, is_new: bool) -> None:
        """A tenant's limits refuse only a new request, and never one that goes on after a tool."""
        self.dispatcher.require_capacity(tenant, time.monotonic() if is_new else None)

    def block_pool_tokens(self, role: Role) -> int | None:
        return self.registry.block_pool_tokens(role)

    @contextlib.contextmanager
    def generate(
        self, prompts: Iterable[tuple[Sequence[str], ResumeRecord]]
    ) -> Iterator[EventQueue]:
        """Takes each prompt with the ids of its choices. Leaving the block cancels them all."""
        prompts = list(prompts)
        self.dispatcher.submit_prompts(prompts)
        request_ids = [request_id for choice_ids, _ in prompts for request_id in choice_ids]
        with self._reading(request_ids) as events:
            yield events

    def cancel(self, request_id: str) -> None:
        """Ends one choice."""
        self.dispatcher.cancel(request_id)
        self._act()

    # The server calls these methods.

    async def run(self) -> None:
        with zmq.Context() as self._context:
            async with asyncio.TaskGroup() as self._tasks:
                self.update(ClusterView(list(self.registry.entries.values())))
                while True:
                    await asyncio.sleep(_TICK_S)
                    self._act()

    async def open(self) -> None:
        """Admits requests once every link has been checked, or the missing workers are overdue."""
        while not self.link_health.has_decode:
            await asyncio.sleep(0.02)
        deadline = time.monotonic() + _OPENING_S
        while time.monotonic() < deadline and not all(
            map(self.link_health.is_checked, self._peers)
        ):
            await asyncio.sleep(0.02)
        self._closed_because = None

    def update(self, cluster: ClusterView) -> DispatcherView:
        """Takes the supervisor's list of workers, and returns what the router sees of them."""
        self.registry.replace(cluster.workers)
        self.dispatcher.roles.limits = cluster.role_limits
        self.registry.role_switches = cluster.role_switches
        autoscaler = self.dispatcher.autoscaler
        autoscaler.limits, autoscaler.progress = cluster.scaling_limits, cluster.scaling_progress
        entries = self.registry.entries
        lost = [name for name, peer in self._peers.items() if entries.get(name) != peer.entry]
        for name in lost:
            # The supervisor may know of a death before the connection does.
            has_died = name in entries and not entries[name].is_leaving
            self.dispatcher.lose(name, "the supervisor has stopped it", has_died)
        # Any sooner, this would take a dead replica's later groups for stopped ones.
        if lost:
            self._act()
        for name in lost:
            self._peers.pop(name).task.cancel()
        for name, entry in entries.items():
            if self._tasks and self.registry.is_serving(name) and name not in self._peers:
                self._peers[name] = self._connect(entry, self._tasks)
        self.dispatcher.review()
        self._act()
        return DispatcherView(
            is_open=self._closed_because is None,
            alive=list(self.registry.alive),
            checked=list(filter(self.link_health.is_checked, self.registry.alive)),
            silent=[name for name, peer in self._peers.items() if peer.connection.is_silent],
            failures=self.link_health.failures(),
            switching=self.dispatcher.roles.switching,
            scaling=autoscaler.decision,
        )

    async def run_pinned(self, record: ResumeRecord, workers: Sequence[str]) -> None:
        """Runs a request of the router's own to its end, on exactly these workers."""
        request_id = f"canary-{secrets.token_hex(4)}"
        self.dispatcher.submit_pinned(request_id, record, workers)
        with self._reading([request_id]) as events:
            while not (isinstance(event := await events.get(), Token) and event.finish_reason):
                if isinstance(event, Failed):
                    raise event.error

    async def drain(self, timeout_s: float) -> None:
        self._closed_because = "The cluster is shutting down."
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._readers:
                    await asyncio.sleep(0.02)
        self.dispatcher.fail_all(ApiError(503, "The cluster shut down before the answer ended."))
        self._act()

    def _connect(self, entry: WorkerEntry, tasks: asyncio.TaskGroup) -> _Peer:
        connection = WorkerConnection(
            self._context,
            entry.address,
            functools.partial(self._on_message, entry.engine_id),
            functools.partial(self._on_loss, entry.engine_id),
            self._settings.silence_timeout_s,
            self._settings.secret,
        )
        return _Peer(entry, connection, tasks.create_task(connection.run()))

    def _on_message(self, engine_id: str, message: Message) -> None:
        match message:
            case Tokens():
                self.dispatcher.tokens(engine_id, message)
            case Returned():
                self.dispatcher.returned(engine_id, message)
            case Report():
                self.dispatcher.report(engine_id, message)
        self._act()

    def _on_loss(self, engine_id: str, reason: str) -> None:
        if engine_id in self.registry.alive:
            self.dispatcher.lose(engine_id, reason)
            self._act()
            # The lost worker's requests may be waiting for a sign of life from the other workers.
            for name in self.registry.alive:
                self._peers[name].connection.poll()

    @contextlib.contextmanager
    def _reading(self, request_ids: list[str]) -> Iterator[EventQueue]:
        events = EventQueue(request_ids)
        self._readers |= dict.fromkeys(request_ids, events)
        try:
            self._act()
            yield events
        finally:
            # A group's leader is cancelled last, or another choice would take its place.
            for request_id in reversed(request_ids):
                del self._readers[request_id]
                self.dispatcher.cancel(request_id)
            self._act()

    def _pause(self, events: EventQueue) -> None:
        parent_id = events.request_ids[0]
        events.on_drained = functools.partial(self._resume, parent_id)
        self.dispatcher.pause(parent_id)
        if events.on_paused:
            events.on_paused()

    def _resume(self, parent_id: str) -> None:
        self.dispatcher.resume(parent_id)
        self._act()

    def _renew_budget(self) -> None:
        self._renewal = None
        self.dispatcher.renew_budget()
        self._act()

    def _act(self) -> None:
        """Carries out the dispatcher's actions until it has none left."""
        now = time.monotonic()
        while True:
            if self.link_health.needs_review(now):
                self.dispatcher.review_links(now)
            if not (actions := self.dispatcher.poll(now)):
                break
            for action in actions:
                if isinstance(action, Send):
                    self._peers[action.engine_id].connection.send(action.message)
                elif events := self._readers.get(request_id_of(action)):
                    events.put(action)
                    is_behind = len(events.backlog) >= events.max_backlog
                    if is_behind and isinstance(action, Token) and not events.on_drained:
                        self._pause(events)
                else:
                    self.link_health.observe(action, now)
        if self.dispatcher.is_out_of_budget and not self._renewal:
            loop = asyncio.get_running_loop()
            self._renewal = loop.call_later(_DISPATCH_REST_S, self._renew_budget)
