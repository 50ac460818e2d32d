"""Puts TLS around an HTTP connection, and the handshake within the limits on connections.

With uvicorn's own TLS, a connection appears only after its handshake, so any number could wait.
"""

import asyncio
from typing import Any

from uvloop.loop import SSLProtocol  # type: ignore[attr-defined]

from router.api.server.connections import ConnectionTable, HttpConnection
from router.errors import ApiError
from router.tls import ServerTls

_GOODBYE_S = 2  # A client has this long to answer the end of the session.


class TlsConnection(SSLProtocol):  # type: ignore[misc]
    def __init__(self, table: ConnectionTable, tls: ServerTls, **options: Any) -> None:
        self._table, http = table, _DecryptedConnection(self, table, **options)
        loop, context = asyncio.get_running_loop(), tls.context()
        super().__init__(
            loop, http, context, None, server_side=True, ssl_shutdown_timeout=_GOODBYE_S
        )

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._socket = transport
        super().connection_made(transport)
        self._table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self)
        super().connection_lost(exc)

    def close(self, error: ApiError) -> None:
        """There is no way to send the error before the handshake has ended."""
        self._table.remove(self)
        self._socket.abort()


class _DecryptedConnection(HttpConnection):
    def __init__(self, handshake: TlsConnection, table: ConnectionTable, **options: Any) -> None:
        super().__init__(table, **options)
        self._handshake = handshake

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._table.remove(self._handshake)
        super().connection_made(transport)
