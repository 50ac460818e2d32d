"""Limits what a connection can cost before its request reaches a route.

uvicorn neither limits nor times a request's head, and keeps any number of silent connections. This
extends its HTTP protocol class, which is why pyproject.toml caps uvicorn.
"""

import asyncio
import math
import time
from typing import Any, Literal, Protocol

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from router.api.access_log import AccessRecord
from router.api.chunk_writer import ChunkWriter, WriteBatch
from router.api.openai.errors import error_body
from router.errors import ApiError, over_limit

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
HEAD_TIMEOUT_S = 30
MAX_BUFFERED_BYTES = 32 << 20  # This is for all connections' input that no route has taken yet.
_SLICE_BYTES = 8 << 10
_TURN_S = 0.001  # A connection parses for this long, and then lets the others have their turn.
_SWEEP_S = 1.0
_LINGER_S = 2  # Closing on unread input resets the connection, and the client may miss its reply.
_PIPELINED_REQUEST_BYTES = 2 << 10  # This is about what uvicorn's objects take for one.


class Connection(Protocol):
    def close(self, error: ApiError) -> None: ...


class ConnectionTable:
    """Decides which connections are closed: the overdue ones, and idle ones to make room."""

    def __init__(self, max_connections: int) -> None:
        self.max_connections = max_connections
        self._open: set[Connection] = set()
        # These wait for their clients. The one that has waited longest comes first.
        self._deadlines: dict[Connection, float] = {}
        self._buffered: dict[Connection, int] = {}
        self._buffered_bytes = 0
        self.writes = WriteBatch()  # All of the connections share it.

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            message = f"The request's head did not arrive within {HEAD_TIMEOUT_S} s."
            for connection in [each for each, at in self._deadlines.items() if at <= now]:
                connection.close(over_limit(408, message, "head_time"))

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        self.begin_wait(connection, HEAD_TIMEOUT_S)
        if len(self._open) > self.max_connections:  # If all others are busy, the new one goes.
            limit = f"its limit of {self.max_connections:,} (`router.max_connections`)"
            message = f"The router's connections have reached {limit}. Try again shortly."
            next(iter(self._deadlines)).close(over_limit(429, message, "connections"))

    def remove(self, connection: Connection) -> None:
        self._open.discard(connection)
        self.end_wait(connection)
        self.set_buffered(connection, 0)

    def begin_wait(self, connection: Connection, timeout_s: float) -> None:
        self.end_wait(connection)
        if connection in self._open:
            self._deadlines[connection] = time.monotonic() + timeout_s

    def end_wait(self, connection: Connection) -> None:
        self._deadlines.pop(connection, None)

    def set_buffered(self, connection: Connection, size_bytes: int) -> None:
        self._buffered_bytes -= self._buffered.pop(connection, 0)
        if size_bytes and connection in self._open:
            self._buffered[connection] = size_bytes
            self._buffered_bytes += size_bytes
            while self._buffered_bytes > MAX_BUFFERED_BYTES:
                message = f"Unfinished heads fill their {MAX_BUFFERED_BYTES >> 20} MiB."
                next(iter(self._buffered)).close(over_limit(429, message, "head_memory"))


class HttpConnection(HttpToolsProtocol):
    """A request's scope gets `access_record`, `chunks`, and `abort`, which drops the connection."""

    def __init__(self, table: ConnectionTable, **options: Any) -> None:
        super().__init__(**options)
        self._table = table
        self._running: RequestResponseCycle | None = None  # With pipelining, it is not `cycle`.
        self._reading: Literal["nothing", "head", "body", "refused"] = "nothing"
        self._unparsed = memoryview(b"")
        # This counts all since the last byte of a body, so it also limits trailers and blank lines.
        self._head_bytes = 0

    def close(self, error: ApiError) -> None:
        self._table.remove(self)
        self._refuse(error)
        self.transport.abort()

    # asyncio calls these methods.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._chunks = ChunkWriter(transport, self._table.writes)
        self._table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._reading == "head":
            self._new_record().write()
        self._table.remove(self)
        self._stop_reading()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._chunks.is_paused = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self._chunks.is_paused = False

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._unparsed:  # A route has asked for more input, and so has undone our pause.
            self._unparsed = memoryview(bytes(self._unparsed) + data)
            self.transport.pause_reading()
            self._count_buffered()
        elif self._reading != "refused":
            self._unparsed = memoryview(data)
            self._parse()

    # The parser calls these methods.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._reading = "head"
        if not self._is_answering():
            self._table.begin_wait(self, HEAD_TIMEOUT_S)

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > MAX_HEADERS:
            raise over_limit(431, f"The request has more than {MAX_HEADERS} headers.", "headers")

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():
            return
        scope: Any = self.scope
        scope["access_record"], scope["abort"] = self._new_record(), self.transport.abort
        scope["chunks"] = self._chunks
        super().on_headers_complete()
        self._reading, self._head_bytes = "body", 0
        if not self.pipeline:
            self._table.begin_wait(self, math.inf)  # The route times the body.

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        super().on_message_complete()
        self._reading, self._head_bytes = "nothing", 0
        if self._is_answering():
            self._table.end_wait(self)
        else:
            self._table.begin_wait(self, self.timeout_keep_alive)

    # uvicorn calls these methods.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._reading == "nothing" and not self._is_answering():
            self._table.begin_wait(self, self.timeout_keep_alive)
        elif not self._is_answering():  # The rest of a refused body is read and dropped.
            self._table.begin_wait(self, HEAD_TIMEOUT_S)
        if not self.pipeline:
            self.loop.call_soon(self._parse)

    def _parse(self) -> None:
        """Parses for one turn. What follows a pipelined request waits until that request runs."""
        turn_end = time.monotonic() + _TURN_S
        while self._unparsed and not self.pipeline and time.monotonic() < turn_end:
            size = min(len(self._unparsed), _SLICE_BYTES, MAX_HEAD_BYTES - self._head_bytes)
            piece, self._unparsed = self._unparsed[:size], self._unparsed[size:]
            self._head_bytes += size
            if error := self._feed(piece):
                self._refuse(error)
                self._table.begin_wait(self, _LINGER_S)
        self._count_buffered()
        if self.transport.is_closing():
            return
        if not self._unparsed:
            self._unparsed = memoryview(b"")  # An empty slice would keep its whole buffer.
            if not self.flow.read_paused:
                self.transport.resume_reading()
            return
        self.transport.pause_reading()
        if not self.pipeline:
            self.loop.call_soon(self._parse)

    def _feed(self, piece: memoryview) -> ApiError | None:
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade():
                return self._decline_upgrade(piece[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ApiError):
                return error.__context__
            return ApiError(400, "The request is not valid HTTP.", code="invalid_http")
        if self._head_bytes < MAX_HEAD_BYTES:
            return None
        message = f"The request's line and headers are longer than {MAX_HEAD_BYTES >> 10} KiB."
        return over_limit(431, message, "head_size")

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _decline_upgrade(self, rest: memoryview) -> ApiError | None:
        """Parses the head again without its offer, because httptools would drop the body.

        Java's client offers HTTP/2 with every request.
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % each for each in self.headers if each[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
        self._unparsed = memoryview(bytes(rest) + self._unparsed)
        self._head_bytes = 0
        return self._feed(memoryview(b"\r\n".join([*lines, b"", b""])))

    def _count_buffered(self) -> None:
        size_bytes = self._head_bytes
        if self.pipeline:
            size_bytes += len(self._unparsed) + len(self.pipeline) * _PIPELINED_REQUEST_BYTES
        self._table.set_buffered(self, size_bytes)

    def _refuse(self, error: ApiError) -> None:
        """Sends the error, unless no request has begun, or another reply is due first."""
        running, is_answering = self._running, self._is_answering()
        if self._reading == "refused" or self.transport.is_closing():
            pass
        elif not is_answering and self._reading != "body":
            is_idle = self._reading == "nothing" and (running or error.status == 408)
            if not is_idle:
                record = self._new_record()
                self._send_error(error, record)
                record.write()
        elif (
            running and self._reading == "body" and not (running.response_started or self.pipeline)
        ):
            scope: Any = running.scope
            self._send_error(error, scope["access_record"])
        self._stop_reading()
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.transport.can_write_eof():  # TLS cannot close only one direction.
                self.transport.write_eof()

    def _send_error(self, error: ApiError, record: AccessRecord) -> None:
        body = msgspec.json.encode(error_body(error))
        record.status, record.error_code, record.sent_bytes = error.status, error.code, len(body)
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"connection", b"close"),
            *([(b"retry-after", b"1")] if error.status == 429 else []),
            record.header,
        ]
        head = STATUS_LINE[error.status] + b"".join(b"%s: %s\r\n" % each for each in headers)
        self.transport.write(head + b"\r\n" + body)

    def _stop_reading(self) -> None:
        """The request that is running sees a hang-up."""
        self._reading, self._unparsed, self._head_bytes = "refused", memoryview(b""), 0
        self._chunks.close()
        self.pipeline.clear()
        if self._running and self._is_answering():
            self._running.disconnected = True
            self._running.message_event.set()

    def _is_answering(self) -> bool:
        return self._running is not None and not self._running.response_complete

    def _new_record(self) -> AccessRecord:
        if self._reading != "head":
            return AccessRecord(self.client, "-", b"-", ())
        method = self.parser.get_method().decode() if self.url else "-"
        return AccessRecord(self.client, method, self.url.partition(b"?")[0] or b"-", self.headers)
