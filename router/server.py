"""A router's process, from its start to its drain. Any thread may call its methods."""

import asyncio
import logging
import threading
from collections.abc import Callable

from engine.protocol.address import Address
from router.api.app import build_app
from router.api.revisions import Revision, Revisions
from router.api.server.http_server import HttpServer
from router.config import RouterSettings, RouterStatus
from router.executor import SizedExecutor
from router.frontend.generation import Services
from router.frontend.input_processor import InputProcessor
from router.frontend.models import Models
from router.images.loader import import_fetcher
from router.memory import MemoryBudget
from router.monitor.stats import RequestStats
from router.monitor.traces import Traces
from router.process import EventLoop
from router.session.client import DispatcherClient
from router.tenants import TenantTable
from router.tls import ServerTls

log = logging.getLogger(__name__)


class Router:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings, self._loop = settings, EventLoop()
        self._tenants = TenantTable(settings.config, settings.secret)
        self._stats, self._traces = RequestStats(), _traces(settings)
        self._stats.read_certificate_expiry = self._certificate_expiry
        self._dispatcher = DispatcherClient(settings, self._stats)
        self._memory, self._executor = MemoryBudget(0), SizedExecutor()
        self._revisions = Revisions()
        take_effect = self._load(settings)
        self._http = HttpServer(settings.address, self._revisions)
        take_effect()
        self._stopping, self._leaving = threading.Event(), threading.Event()

    def serve(self) -> None:
        """Returns after `stop` or `leave`, once the running requests have ended."""
        try:
            self._loop.run(self._serve())
        finally:
            self._http.close()
            self._revisions.close()
            self._traces.close()

    def stop(self) -> None:
        """Begins the drain, which fails the requests that outlast `drain_timeout_s`."""
        self._stopping.set()

    def leave(self) -> None:
        """Leaves the port to the other routers. Every running request may end in its own time."""
        self._leaving.set()

    def update(self, dispatcher: Address | None) -> RouterStatus:
        """Takes the dispatcher's address. An answer shows that the event loop runs."""

        def on_the_loop() -> RouterStatus:
            self._dispatcher.move(dispatcher)
            is_open = self._dispatcher.is_open and self._http.is_listening
            return RouterStatus(is_open, self._revisions.model_versions)

        return self._loop.call(on_the_loop)

    def reconfigure(self, settings: RouterSettings) -> None:
        """New requests get these settings, except for the address. An error changes nothing."""
        self._loop.call(self._load(settings))

    def _load(self, settings: RouterSettings) -> Callable[[], None]:
        """Does all that is slow or may fail, and returns what puts the settings into effect."""
        config, old_traces = settings.config, self._traces
        tls = ServerTls(config.ssl_certfile, config.ssl_keyfile) if config.ssl_certfile else None
        processors = [
            self._revisions.find(model) or InputProcessor(model, config.max_queued_requests)
            for model in settings.models
        ]
        traces = old_traces if settings.collector == self._settings.collector else _traces(settings)
        services = Services(
            Models(processors, lambda: self._dispatcher.rooms, self._dispatcher.adapters),
            self._dispatcher,
            self._stats,
            self._memory,
            self._executor,
            config.sse_keep_alive_interval,
            traces,
            frozenset(config.allowed_media_domains),
        )
        if services.media_domains:
            import_fetcher()
        revision = Revision(build_app(settings, self._tenants, services), processors)

        def take_effect() -> None:
            self._settings, self._traces, traces.model = settings, traces, settings.model.names[0]
            self._stats.take_trace_failures = traces.take_failures
            self._tenants.replace(config)
            self._memory.set_total(config.request_memory)
            self._dispatcher.reconfigure(settings)
            self._http.reconfigure(config, tls)
            self._revisions.add(revision)
            if traces is not old_traces:
                threading.Thread(target=old_traces.close, daemon=True).start()

        return take_effect

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            sessions = tasks.create_task(self._dispatcher.run())
            http = tasks.create_task(self._serve_http())
            leaving = None
            while not (self._stopping.is_set() or (leaving and leaving.done())):
                await asyncio.sleep(0.1)
                if self._leaving.is_set() and not leaving:
                    leaving = tasks.create_task(self._http.leave())
            await self._dispatcher.drain(self._settings.config.drain_timeout_s)
            self._http.stop()
            if self._http.is_listening:
                await http
            await self._dispatcher.say_goodbye()
            for task in filter(None, (sessions, http, leaving)):
                task.cancel()

    async def _serve_http(self) -> None:
        """Until it has heard from the dispatcher, the other routers get every connection."""
        await self._dispatcher.connected.wait()
        log.info(
            "listens on %s://%s", "https" if self._http.tls else "http", self._settings.address
        )
        await self._http.serve()

    def _certificate_expiry(self) -> float | None:
        return self._http.tls.certificate().valid_until.timestamp() if self._http.tls else None


def _traces(settings: RouterSettings) -> Traces:
    if not settings.collector:
        return Traces()
    from router.monitor.otlp import OtlpTraces  # It needs an extra.

    return OtlpTraces(settings.collector, settings.model.names[0], settings.cluster_name)
