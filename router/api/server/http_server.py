"""A router's listening socket and its HTTP server. The routers of a host share one port."""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.errors import ConfigError
from engine.protocol.address import Address
from router.api.server.connections import ConnectionTable, HttpConnection
from router.api.server.tls_connection import TlsConnection
from router.config import RouterConfig
from router.tls import ServerTls

log = logging.getLogger(__name__)

# The system hangs up on a client that has taken none of its waiting bytes for this long.
_STALLED_CLIENT_MS = 300_000
_OTHER_FILES = 256  # The router keeps this many file descriptors for its own use.
# A router that leaves closes its idle connections only after this long without a request. A client
# that sends one just as its connection closes would see an error.
_QUIET_S = 1.0


class HttpServer:
    def __init__(self, address: Address, app: ASGIApp) -> None:
        """It takes the port at once, but gets no connection until `serve`."""
        self._app, self._socket = app, _bind(address)
        self._connections = ConnectionTable(0)
        self.tls: ServerTls | None = None
        self._is_leaving, self._requests, self._active_at = False, 0, 0.0
        protocol: Any = self._new_connection
        config = uvicorn.Config(
            self._call_app,
            http=protocol,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

    @property
    def is_listening(self) -> bool:
        return self._server.started

    def reconfigure(self, config: RouterConfig, tls: ServerTls | None) -> None:
        """A connection that is open keeps its certificate and its keep-alive time."""
        self._connections.max_connections = _max_connections(config.max_connections)
        self._server.config.timeout_keep_alive, self.tls = config.keep_alive_s, tls

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            sweeping = tasks.create_task(self._connections.run())
            await self._server.serve([self._socket])
            sweeping.cancel()

    def stop(self) -> None:
        """Makes `serve` return within a moment."""
        self._server.should_exit = True

    def close(self) -> None:
        self._socket.close()

    async def leave(self) -> None:
        """Leaves new connections to the other routers, and returns once every request has ended."""
        self._is_leaving, self._active_at = True, time.monotonic()
        if self.is_listening:
            await self._stop_listening()
        while self._requests or time.monotonic() < self._active_at + _QUIET_S:
            await asyncio.sleep(0.05)

    async def _stop_listening(self) -> None:
        """The system would reset the connections that wait in this socket's own queue."""
        server, loop, waiting = self._server, asyncio.get_running_loop(), []
        with self._socket.dup() as listener, contextlib.suppress(BlockingIOError):
            server.servers[0].close()
            listener.setblocking(False)
            while True:
                waiting.append(listener.accept()[0])
        options = {"config": server.config, "server_state": server.server_state, "app_state": {}}
        for connection in waiting:
            await loop.connect_accepted_socket(lambda: self._new_connection(**options), connection)

    def _new_connection(self, **options: Any) -> asyncio.Protocol:
        if self.tls:
            return TlsConnection(self._connections, self.tls, **options)
        return HttpConnection(self._connections, **options)

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        self._requests += 1
        try:
            await self._app(scope, receive, send_and_close if self._is_leaving else send)
        finally:
            self._requests, self._active_at = self._requests - 1, time.monotonic()


def _bind(address: Address) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if address.is_ipv6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Accepted connections inherit the option.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_MS)
    try:
        listener.bind((address.host, address.port))
    except OSError as error:
        listener.close()
        raise ConfigError(f"router.port: cannot listen on {address} ({error.strerror})") from error
    return listener


def _max_connections(wanted: int) -> int:
    """Beyond the limit on open files, a client would be dropped without a reply."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(files - _OTHER_FILES, files // 2)
    if files == resource.RLIM_INFINITY or wanted <= room:
        return wanted
    log.warning("a limit of %d open files leaves room for only %d connections", files, room)
    return room
