"""The rest of the cluster as a router sees it: a resume record goes in, and its tokens come out."""

import asyncio
import contextlib
import functools
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable

import zmq

from engine.protocol.address import Address
from engine.protocol.messages import Message, ResumeRecord
from router.adapter_table import AdapterTable
from router.config import RouterSettings
from router.dispatch.actions import Failed
from router.errors import ApiError
from router.monitor.stats import RequestStats
from router.session.event_queue import EventQueue
from router.session.messages import Events, Expired, Hello, ModelRoom, Status, Submit
from router.session.queries import (
    AdapterChanges,
    Call,
    CheckLimits,
    ForgetResponse,
    Query,
    Reply,
    SaveResponse,
    Sync,
    Synced,
)
from router.session.response_backup import ResponseBackup
from router.session.submissions import Submissions
from router.sockets import Connection

log = logging.getLogger(__name__)

_TICK_S = 0.25
_REDIAL_S = 0.02
_CALL_TIMEOUT_S = 30  # This covers a frozen dispatcher's replacement.
_GOODBYE_S = 1
_NO_DISPATCHER = "The dispatcher does not answer. See `cluster status`."


class DispatcherClient:
    def __init__(self, settings: RouterSettings, stats: RequestStats) -> None:
        self._settings, self._stats = settings, stats
        self._submissions = Submissions(self._send)
        self.responses = ResponseBackup(settings.config, self._send)
        self.adapters = AdapterTable(settings)
        self.rooms: dict[int, ModelRoom] = {}  # The keys are model versions. Threads may read it.
        self.connected = asyncio.Event()
        self._address: Address | None = None
        self._connection: Connection | None = None  # It is None as soon as its session has ended.
        self._status: Status | None = None
        self._session_ended = asyncio.Event()
        self._closed_because: str | None = "The cluster is still starting."
        self._is_draining = False
        self._calls: dict[int, asyncio.Future[Reply | None]] = {}
        self._numbers = itertools.count()
        self._refused_tenants: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._submissions.is_open and not self._closed_because

    # The frontend calls these methods.

    def unready_reason(self) -> str | None:
        """Says why a new request could not be served now."""
        if self._closed_because:
            return self._closed_because
        return self._status.unready_reason if self._status else _NO_DISPATCHER

    async def require_room(self, tenant: str, is_new: bool = True) -> None:
        """Refuses a request that the cluster cannot take now, before any work is spent on it.

        Asking costs a round trip, so only a tenant whose last request was refused pays for it.
        """
        self._require_open()
        if tenant in self._refused_tenants and self._submissions.is_open:
            await self.call(CheckLimits(tenant, is_new))

    @contextlib.asynccontextmanager
    async def submit(
        self,
        prompts: Iterable[tuple[list[str], ResumeRecord]],
        model_version: int = 0,
        is_new: bool = True,
    ) -> AsyncIterator[EventQueue]:
        """Takes each prompt with the ids of its choices. Leaving the block cancels them all.

        It raises the refusal of a request that is not admitted.
        """
        self._require_open()
        message = Submit(list(prompts), model_version, is_new)
        tenant = message.prompts[0][1].tenant
        events = EventQueue(sum(len(request_ids) for request_ids, _ in message.prompts))
        submission = self._submissions.submit(message, events.put, time.monotonic())
        events.pause = functools.partial(self._submissions.pause, submission)
        try:
            await self._await_admission(events, submission.parent_id, tenant)
            yield events
        finally:
            events.pause = None  # The cycle would keep the request until a full collection.
            self.cancel(list(submission.choices))

    def cancel(self, request_ids: Iterable[str]) -> None:
        self._submissions.cancel(request_ids)

    async def call(self, query: Query, timeout_s: float = _CALL_TIMEOUT_S) -> Reply:
        """Asks again if a session ends meanwhile."""
        number, reply = next(self._numbers), None
        try:
            async with asyncio.timeout(timeout_s):
                while not reply:
                    await self.connected.wait()
                    if self._status:
                        self._calls[number] = asyncio.get_running_loop().create_future()
                        self._send(Call(number, query))
                        reply = await self._calls[number]
        except TimeoutError:
            raise ApiError(503, _NO_DISPATCHER) from None
        finally:
            self._calls.pop(number, None)
        if reply.error:
            raise reply.error.exception()
        return reply

    # The server calls these methods.

    def reconfigure(self, settings: RouterSettings) -> None:
        self._settings, self.responses.config = settings, settings.config
        self.adapters.settings = settings

    def move(self, address: Address | None) -> None:
        """Takes the dispatcher's address, if the supervisor knows one."""
        if address and address != self._address:
            self._address = address
            self._end_session("it has moved")

    async def run(self) -> None:
        self.loop = asyncio.get_running_loop()
        with zmq.Context() as context:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_sessions(context))
                while True:
                    await asyncio.sleep(_TICK_S)
                    now = time.monotonic()
                    self._submissions.expire(now, self._settings.config.failover_timeout_s)
                    self.responses.drop_old(now)

    async def drain(self, timeout_s: float) -> None:
        self._is_draining, self._closed_because = True, "The cluster is shutting down."
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._submissions.live:
                    await asyncio.sleep(0.02)
        self._submissions.fail_all(ApiError(503, "The cluster shut down before the answer ended."))

    async def say_goodbye(self) -> None:
        """Returns once the dispatcher has the last counts. Closing discards what is unsent."""
        if self._status:
            self._send(Synced(self._stats.take()))
            with contextlib.suppress(ApiError):
                await self.call(CheckLimits("", is_new=False), _GOODBYE_S)

    async def _await_admission(self, events: EventQueue, request_id: str, tenant: str) -> None:
        try:
            first = await events.get()
        except asyncio.CancelledError:  # Its client has hung up, and workers may have begun it.
            self._stats.tenants[tenant].outcomes["abort"] += 1
            log.info("request %s ended: abort, before the dispatcher had answered", request_id)
            raise
        if isinstance(first, Failed):
            self._refused_tenants.add(tenant)
            raise first.error
        self._refused_tenants.discard(tenant)

    def _require_open(self) -> None:
        if self._closed_because:
            raise ApiError(503, self._closed_because)
        self._submissions.require_room(self._settings.config.max_queued_requests)

    async def _keep_sessions(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        """Each session has a new socket, so nothing that was queued for an old one is sent."""
        name = f"router-{secrets.token_hex(8)}"
        for serial in itertools.count():
            while not self._address:
                await asyncio.sleep(_REDIAL_S)
            self._session_ended.clear()
            self._connection = Connection(
                context,
                self._address,
                f"{name}/{serial}",
                Status | Events | Expired | Reply | Sync | ForgetResponse | AdapterChanges,
                self._settings.secret,
                self._take,
                self._end_session,
            )
            self._send(Hello(name, serial))
            if changes := self.adapters.changes:
                self._send(AdapterChanges(changes))
            await self._connection.run(self._session_ended.wait())
            await asyncio.sleep(_REDIAL_S)

    def _send(self, message: Message) -> None:
        if self._connection:
            self._connection.send(message, _file_bytes(message))

    def _take(self, message: Message) -> None:
        match message:
            case _ if not self._connection:
                pass
            case Events():
                self._submissions.take(message)
            case Status():
                self._take_status(message)
            case Reply(number) if (call := self._calls.get(number)) and not call.done():
                call.set_result(message)
            case Sync():
                self._send(Synced(self._stats.take()))
            case ForgetResponse(response_id):
                self.responses.forget(response_id)
            case AdapterChanges(changes):
                self.adapters.merge(changes)
            case Expired():
                self._end_session("it has ended the session")

    def _take_status(self, status: Status) -> None:
        if not self._status:
            self.responses.connect(status.epoch)
            self.connected.set()
        self._status = status
        if not (status.is_starting or self._is_draining):
            self._closed_because = None
        if status.is_open:
            self.rooms = status.models
            if not self._submissions.is_open:
                log.info("the dispatcher takes requests, and gets %d", len(self._submissions.live))
                self._submissions.open(status.epoch)

    def _end_session(self, reason: str) -> None:
        if self._status:
            log.warning("the dispatcher was lost: %s", reason)
        self._connection = self._status = None
        self.connected.clear()
        self._session_ended.set()
        self.responses.disconnect()
        self._submissions.lose(time.monotonic())
        for call in self._calls.values():
            if not call.done():
                call.set_result(None)


def _file_bytes(message: Message) -> int:
    """Returns the size of the parts that can hold images."""
    if isinstance(message, Submit):
        return sum(record.file_bytes for _, record in message.prompts)
    return sum(map(len, message.own.values())) if isinstance(message, SaveResponse) else 0
