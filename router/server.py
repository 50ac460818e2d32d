"""The router's process: it owns the listening socket and the event loop, from start to drain."""

import asyncio
import functools
import gc
import logging
import resource
import socket
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import uvicorn
import uvloop

from engine.errors import ConfigError
from router.api.app import build_app
from router.api.connections import ConnectionTable, HttpConnection
from router.api.tls_connection import TlsConnection
from router.config import ClusterView, DispatcherView, LinkTime, RouterSettings, WorkerEntry
from router.executor import SizedExecutor
from router.frontend.generation import Services
from router.frontend.input_processor import InputProcessor
from router.memory import MemoryBudget
from router.monitor.live import LiveView
from router.monitor.metrics import Metrics
from router.monitor.traces import Traces
from router.tenants import TenantTable
from router.tls import ServerTls
from router.workers.client import EngineClient
from router.workers.link_timing import time_links

log = logging.getLogger(__name__)

# One step of a thousand streams makes thousands of objects that the next step frees. At Python's
# threshold of 700, they alone set off full collections, which stall every stream. The thresholds
# of the older generations are lowered, so that real garbage waits about as long as by default.
_GC_THRESHOLDS = (10_000, 2, 2)
# The system hangs up on a client that has taken none of its waiting bytes for this long.
_STALLED_CLIENT_MS = 300_000
# While a thread prepares a request, the event loop waits this long for the GIL at each system call.
_GIL_SWITCH_S = 0.0005
# The router keeps this many file descriptors for its own use, and four more for each worker.
_OTHER_FILES = 256


class Router:
    def __init__(self, settings: RouterSettings, workers: Iterable[WorkerEntry] = ()) -> None:
        self._settings, config = settings, settings.config
        tls = ServerTls(config.ssl_certfile, config.ssl_keyfile) if config.ssl_certfile else None
        self.tenants = TenantTable(config, settings.secret)
        self._client = EngineClient(settings, self.tenants, workers)
        self._input_processor = InputProcessor(
            settings.model, self._client, config.max_queued_requests
        )
        address = settings.address
        address_family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (address.host, address.port), family=address_family, backlog=2048
            )
        except OSError as error:
            raise ConfigError(
                f"router.port: cannot listen on {address} ({error.strerror})"
            ) from error
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Accepted connections inherit the option.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
        metrics = Metrics(
            settings, self._client.dispatcher, lambda: not self._client.unready_reason()
        )
        self._live = LiveView(settings, self._client, metrics)
        self._traces = _traces(settings, metrics)
        memory = MemoryBudget(settings.config.request_memory)
        services = Services(
            self._input_processor,
            self._client,
            metrics,
            memory,
            SizedExecutor(),
            settings.config.sse_keep_alive_interval,
            self._traces,
        )
        self._connections = ConnectionTable(_max_connections(settings))
        protocol: Any = functools.partial(HttpConnection, self._connections)
        if tls:
            protocol = functools.partial(TlsConnection, self._connections, tls)
            metrics.add(
                "kvbaton_tls_certificate_expiry_timestamp_seconds",
                "The Unix time at which the certificate in use expires.",
                lambda: tls.certificate().valid_until.timestamp(),
            )
        self._config = uvicorn.Config(
            build_app(settings, self.tenants, services, self._live),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=settings.config.keep_alive_s,
            timeout_graceful_shutdown=2,
        )
        self.ready = threading.Event()
        self._stopping: Future[None] = Future()  # Another thread sets the result.
        self._loop: Future[asyncio.AbstractEventLoop] = Future()

    def serve(self) -> None:
        """Returns after `stop`, once the running requests have ended."""
        gc.set_threshold(*_GC_THRESHOLDS)
        sys.setswitchinterval(_GIL_SWITCH_S)
        try:
            uvloop.run(self._serve())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors
        finally:
            self._input_processor.close()
            self._traces.close()

    def stop(self) -> None:
        """Begins the drain. Any thread may call this."""
        if not self._stopping.done():
            self._stopping.set_result(None)

    def update(self, cluster: ClusterView) -> DispatcherView:
        """Takes the list of workers from any thread. An answer shows that the event loop runs."""

        async def on_the_loop() -> DispatcherView:
            return self._client.update(cluster)

        return asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop.result()).result()

    def time_links(self) -> list[LinkTime]:
        """Times a transfer over each link. Any thread may call this."""
        timing = time_links(self._client, self._settings.model.max_model_len)
        return asyncio.run_coroutine_threadsafe(timing, self._loop.result()).result()

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        server = uvicorn.Server(self._config)
        async with asyncio.TaskGroup() as tasks:
            loops = (self._client.run(), self._live.run(), self._connections.run())
            background = [tasks.create_task(each) for each in loops]
            http = tasks.create_task(server.serve([self._socket]))
            opening = tasks.create_task(self._open())
            await asyncio.wrap_future(self._stopping)
            opening.cancel()
            await self._client.drain(self._settings.config.drain_timeout_s)
            server.should_exit = True
            await http
            for task in background:
                task.cancel()

    async def _open(self) -> None:
        await self._client.open()
        scheme = "https" if self._settings.config.ssl_certfile else "http"
        log.info("ready on %s://%s", scheme, self._settings.address)
        self.ready.set()


def _traces(settings: RouterSettings, metrics: Metrics) -> Traces:
    if not settings.collector:
        return Traces()
    from router.monitor.otlp import OtlpTraces  # It needs an extra.

    traces = OtlpTraces(settings.collector, settings.model.names[0], settings.cluster_name)
    metrics.add(
        "kvbaton_trace_export_failures_total",
        "Batches of spans that the collector did not take.",
        lambda: traces.exporter.failures,
    )
    return traces


def _max_connections(settings: RouterSettings) -> int:
    """Beyond the limit on open files, a client would be dropped without a reply."""
    wanted, (files, _) = settings.config.max_connections, resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(files - _OTHER_FILES, files // 2)
    if files == resource.RLIM_INFINITY or wanted <= room:
        return wanted
    log.warning("a limit of %d open files leaves room for only %d connections", files, room)
    return room
