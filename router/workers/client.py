"""Runs the dispatcher on the event loop, with a connection to each worker."""

import asyncio
import functools
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import zmq

from engine.protocol.messages import Message, Report, ResumeRecord, Returned, Token, Tokens
from router.config import ClusterView, DispatcherView, RouterSettings, WorkerEntry
from router.dispatch.actions import Action, Event, Failed, Send, request_id_of
from router.dispatch.dispatcher import Dispatcher
from router.errors import no_worker
from router.routing.registry import WorkerRegistry
from router.workers.connection import WorkerConnection

_TICK_S = 0.25
# A dispatcher that has a decode worker waits this long for the other workers before it opens.
_OPENING_S = 10
# Hashing and sending this many tokens of prompts takes a few milliseconds. The dispatcher then
# rests, so that the event loop can serve the streams.
DISPATCH_BUDGET_TOKENS = 1 << 15
_DISPATCH_REST_S = 0.002


class _Peer(NamedTuple):
    entry: WorkerEntry
    connection: WorkerConnection
    task: asyncio.Task[None]


class WorkerClient:
    def __init__(
        self, settings: RouterSettings, deliver: Callable[[list[Action]], Iterable[Action]]
    ) -> None:
        """`deliver` passes the clients' events on, and returns all other actions in order."""
        self._deliver = deliver
        self.registry = WorkerRegistry(())
        self.dispatcher = Dispatcher(self.registry, 0, budget_tokens=DISPATCH_BUDGET_TOKENS)
        self.link_health = self.dispatcher.link_health
        self.is_open = self._follows_another = False
        self._renewal: asyncio.TimerHandle | None = None
        self._peers: dict[str, _Peer] = {}
        self._pinned: dict[str, asyncio.Future[None]] = {}  # The keys are request ids.
        self._tasks: asyncio.TaskGroup | None = None
        self.reconfigure(settings)

    def reconfigure(self, settings: RouterSettings) -> None:
        self._settings, config = settings, settings.config
        identities = {model.version: model.identity for model in settings.models}
        self.registry.final_role = "prefill" if settings.model.pooling else "decode"
        self.dispatcher.tenants.replace(config)
        self.dispatcher.reconfigure(
            config.max_queued_requests, config.failover_timeout_s, settings.routing, identities
        )

    def unready_reason(self) -> str | None:
        """Says why a new request could not be served now."""
        if not self.is_open:
            return f"The {'dispatcher' if self._follows_another else 'cluster'} is still starting."
        return None if self.link_health.can_serve else str(no_worker(self.registry.final_role))

    async def run(self) -> None:
        with zmq.Context() as self._context:
            async with asyncio.TaskGroup() as self._tasks:
                self._connect_all()
                while True:
                    await asyncio.sleep(_TICK_S)
                    self.act()

    async def open(self) -> None:
        """Returns once every link has been checked, or the missing workers are overdue.

        Only a cluster's first dispatcher waits for a decode worker. A later one has requests to
        take over, which must wait or fail as they would have before.
        """
        while not (self.link_health.can_serve or self._follows_another):
            await asyncio.sleep(0.02)
        deadline = time.monotonic() + _OPENING_S
        while time.monotonic() < deadline and not all(
            map(self.link_health.is_checked, self._peers)
        ):
            await asyncio.sleep(0.02)
        self.is_open = True

    def update(self, cluster: ClusterView) -> DispatcherView:
        """Takes the supervisor's list of workers, and returns what the dispatcher sees of them."""
        self.registry.replace(cluster.workers)
        self._follows_another = cluster.dispatcher_restarts > 0
        self.dispatcher.closed = frozenset(cluster.closed)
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
            self.act()
        for name in lost:
            self._peers.pop(name).task.cancel()
        self._connect_all()
        self.dispatcher.review()
        self.act()
        return DispatcherView(
            is_open=self.is_open,
            alive=list(self.registry.alive),
            checked=list(filter(self.link_health.is_checked, self.registry.alive)),
            silent=[name for name, peer in self._peers.items() if peer.connection.is_silent],
            failures=self.link_health.failures(),
            switching=self.dispatcher.roles.switching,
            scaling=autoscaler.decision,
            busy=tuple(name for name, worker in self.registry.workers.items() if worker.requests),
        )

    async def run_pinned(self, record: ResumeRecord, workers: Sequence[str]) -> None:
        """Runs a request of the dispatcher's own to its end, on exactly these workers."""
        request_id = f"canary-{secrets.token_hex(4)}"
        ended = self._pinned[request_id] = asyncio.get_running_loop().create_future()
        self.dispatcher.submit_pinned(request_id, record, workers)
        try:
            self.act()
            await ended
        finally:
            del self._pinned[request_id]
            self.dispatcher.cancel(request_id)
            self.act()

    def act(self) -> None:
        """Carries out the dispatcher's actions. It must follow every call of the dispatcher."""
        now = time.monotonic()
        while True:
            if self.link_health.needs_review(now):
                self.dispatcher.review_links(now)
            if not (actions := self.dispatcher.poll(now)):
                break
            for action in self._deliver(actions):
                if isinstance(action, Send):
                    self._peers[action.engine_id].connection.send(action.message)
                else:
                    self._follow_own_request(action, now)
        if self.dispatcher.is_out_of_budget and not self._renewal:
            loop = asyncio.get_running_loop()
            self._renewal = loop.call_later(_DISPATCH_REST_S, self._renew_budget)

    def _follow_own_request(self, event: Event, now: float) -> None:
        if not (ended := self._pinned.get(request_id_of(event))) or ended.done():
            self.link_health.observe(event, now)
        elif isinstance(event, Failed):
            ended.set_exception(event.error)
        elif isinstance(event, Token) and event.finish_reason:
            ended.set_result(None)

    def _connect_all(self) -> None:
        for name, entry in self.registry.entries.items():
            if self._tasks and self.registry.is_serving(name) and name not in self._peers:
                self._peers[name] = self._connect(entry, self._tasks)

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
        self.act()

    def _on_loss(self, engine_id: str, reason: str) -> None:
        if engine_id in self.registry.alive:
            self.dispatcher.lose(engine_id, reason)
            self.act()
            # The lost worker's requests may be waiting for a sign of life from the other workers.
            for name in self.registry.alive:
                self._peers[name].connection.poll()

    def _renew_budget(self) -> None:
        self._renewal = None
        self.dispatcher.renew_budget()
        self.act()
