"""Serves the routers' sessions in the dispatcher's process: their requests, and their calls."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict, deque

import msgspec

from engine.protocol.address import Address
from engine.protocol.messages import Message
from router.adapter_table import AdapterTable
from router.config import ClusterView, DispatcherView, RouterSettings
from router.dispatch.actions import Action
from router.errors import ApiError
from router.monitor.live import LiveView
from router.monitor.metrics import Metrics
from router.response_store import ResponseStores
from router.session import queries
from router.session.listener import Listener
from router.session.messages import Error, Hello, Status
from router.session.queries import AdapterChanges, Call, Reply, SaveResponse, Sync, Synced
from router.session.table import SessionTable
from router.workers.client import WorkerClient

_STATUS_S = 0.1
_SAMPLE_S = 1.0
_SYNC_TIMEOUT_S = 1.0  # A router that owes an answer for longer is frozen, and is not waited for.


class SessionService:
    def __init__(self, settings: RouterSettings, address: Address) -> None:
        self.listener = Listener(address, settings.secret, self._take, self._lose)
        self.workers = WorkerClient(settings, self._deliver)
        self._table = SessionTable(self.workers.dispatcher, self.listener.send)
        self._metrics = Metrics(settings, self.workers)
        self._live = LiveView(self.workers, self._metrics)
        config = settings.config
        self._stores = ResponseStores(config.response_store_size, config.response_store_ttl_s)
        self._adapters = AdapterTable(settings)
        self._epoch = secrets.token_hex(8)
        self._status: Status | None = None  # There is none until the supervisor has called.
        # Each peer has its unanswered syncs in order, and each of those has its deadline.
        self._syncs: defaultdict[bytes, deque[tuple[asyncio.Event, float]]] = defaultdict(deque)

    def reconfigure(self, settings: RouterSettings) -> None:
        config, stores, self._metrics.settings = settings.config, self._stores, settings
        stores.size_bytes, stores.ttl_s = config.response_store_size, config.response_store_ttl_s
        self._adapters.settings = settings
        self.workers.reconfigure(settings)
        self.workers.act()

    def update(self, cluster: ClusterView) -> DispatcherView:
        self._metrics.cluster = cluster
        view = self.workers.update(cluster)
        self._publish_status()
        return view

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for loop in (self.workers.run, self.listener.run, self._open, self._keep_sampling):
                    self._tasks.create_task(loop())
                while True:
                    await asyncio.sleep(_STATUS_S)
                    if self._status:
                        self._publish_status()
        finally:
            self.listener.close()

    async def _open(self) -> None:
        await self.workers.open()
        self._publish_status()

    def _publish_status(self) -> None:
        is_open = self.workers.is_open
        is_starting = not (is_open or self._metrics.cluster.dispatcher_restarts)
        reason, rooms = self.workers.unready_reason(), self._table.model_rooms()
        if (status := Status(self._epoch, is_open, is_starting, reason, rooms)) != self._status:
            self._status = status
            self._broadcast(status)

    def _broadcast(self, message: Message) -> None:
        for peer in self._table.sessions:
            self.listener.send(peer, message)

    def _deliver(self, actions: list[Action]) -> list[Action]:
        others = self._table.sort(actions)
        self._table.flush()
        return others

    def _take(self, peer: bytes, message: Message | None) -> None:
        if message is None:
            self._table.take_damaged(peer)
        elif session := self._table.take(peer, message, time.monotonic()):
            router = session.hello.router
            match message:
                case Hello():
                    if changes := self._adapters.changes:
                        self.listener.send(peer, AdapterChanges(changes))
                    if self._status:
                        self.listener.send(peer, self._status)
                case AdapterChanges(changes) if self._adapters.merge(changes):
                    self._broadcast(message)
                case Call():
                    self._tasks.create_task(self._answer(peer, message))
                case SaveResponse(tenant, response_id, response, earlier, own):
                    self._stores.of(tenant).save(response_id, response, earlier, own)
                case Synced(stats):
                    self._metrics.stats.add(stats)
                    self._metrics.certificate_expiries[router] = stats.certificate_expiry
                    self._live.add(router, stats.requests)
                    if syncs := self._syncs.get(peer):
                        syncs.popleft()[0].set()
        self.workers.act()
        self._table.flush()

    def _lose(self, peer: bytes) -> None:
        self._table.end(peer, "its connection closed")
        self.workers.act()

    async def _keep_sampling(self) -> None:
        """Its syncs also find the routers that have gone."""
        while True:
            await asyncio.gather(asyncio.sleep(_SAMPLE_S), self._sync())
            sessions = self._table.sessions
            for peer in self._syncs.keys() - sessions.keys():
                del self._syncs[peer]
            routers = {session.hello.router for session in sessions.values()}
            for router in self._metrics.certificate_expiries.keys() - routers:
                del self._metrics.certificate_expiries[router]
            self._live.sample(routers)
            self._stores.drop_old()

    async def _sync(self) -> None:
        """Returns once all that the routers have counted or saved so far has arrived."""
        deadline, awaited = time.monotonic() + _SYNC_TIMEOUT_S, []
        for peer in self._table.sessions:
            syncs = self._syncs[peer]
            syncs.append((answered := asyncio.Event(), deadline))
            if self.listener.send(peer, Sync()):
                awaited.append((answered, syncs[0][1]))
        for answered, until in awaited:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), until - time.monotonic())

    async def _answer(self, peer: bytes, call: Call) -> None:
        try:
            found = await self._look_up(call.query)
        except ApiError as error:
            reply = Reply(call.number, error=Error.of(error))
        else:
            reply = (
                Reply(call.number, found)
                if isinstance(found, bytes)
                else Reply(call.number, entries=found)
            )
        self.listener.send(peer, reply)

    async def _look_up(self, query: queries.Query) -> bytes | dict[str, bytes]:
        match query:
            case queries.CheckLimits(tenant, is_new):
                now = time.monotonic() if is_new else None
                self.workers.dispatcher.require_capacity(tenant, now)
                return b""
            case queries.ReadMetrics():
                await self._sync()
                return self._metrics.render()
            case queries.ReadDashboard(after, key_holder):
                await self._sync()
                return msgspec.json.encode(self._live.snapshot(after, key_holder))
            case queries.ChangeAdapter(name, adapter, may_replace, call_id):
                change = self._adapters.change(name, adapter, may_replace, call_id, time.time_ns())
                self._broadcast(AdapterChanges([change]))
                await self._sync()
                return b""
        try:
            return await self._use_store(query)
        except ApiError:
            await self._sync()  # The response may still be on its way from another router.
            return await self._use_store(query)

    async def _use_store(self, query: queries.StoreQuery) -> bytes | dict[str, bytes]:
        store = self._stores.of(query.tenant)
        match query:
            case queries.ReadResponse(_, response_id):
                return store.response(response_id)
            case queries.ReadConversation(_, response_id):
                return store.conversation(response_id)
            case queries.ReadItems(_, item_ids, most_bytes):
                return store.items(item_ids, most_bytes)
            case queries.DeleteResponse(_, response_id):
                store.delete(response_id)
                self._broadcast(queries.ForgetResponse(response_id))
                await self._sync()  # No copy may be left for the next dispatcher.
                return b""
