"""One request's HTTP exchange: its body, its share of memory, its reply and a hang-up."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from router.api.access_log import AccessRecord
from router.api.chunk_writer import ChunkWriter
from router.api.json_pieces import PIECE_BYTES
from router.errors import ApiError, over_limit
from router.executor import Checkpoint
from router.frontend.generation import Services
from router.frontend.image_step import AfterImages
from router.images.loader import ImageLoader
from router.memory import Reservation
from router.monitor.traces import TRACE_HEADERS, Caller

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_VISION_BODY_BYTES = 64 << 20  # A router whose model sees images has this limit instead.
BODY_TIMEOUT_S = 120
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_REQUEST_BYTES = 16 << 10  # This is about what any request's tasks and objects take.
_LEAST_CHUNK_BYTES = 4 << 10


class _Body:
    """Keeps a body as it came, so that the event loop never copies all of it."""

    def __init__(self) -> None:
        self.size_bytes, self._chunks = 0, [b""]

    def add(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        if len(self._chunks[-1]) < _LEAST_CHUNK_BYTES:  # Each object costs more than a few bytes.
            chunk = self._chunks.pop() + chunk
        self._chunks.append(chunk)

    def join(self) -> bytes:
        self._chunks = [b"".join(self._chunks)]
        return self._chunks[0]

    def clear(self) -> None:
        self._chunks = [b""]


class Exchange:
    def __init__(self, http: Request, send: Send, services: Services) -> None:
        self._http, self._send, self._silence_s = http, send, services.sse_keep_alive_s
        self._memory, self._executor = services.memory, services.executor
        self._record: AccessRecord = http.scope["access_record"]
        self.chunks: ChunkWriter = http.scope["chunks"]  # It is for a stream that has begun.
        context = {name: http.headers[name] for name in TRACE_HEADERS if name in http.headers}
        self.request_id = self._record.request_id
        self.caller = Caller(self._record.caller_id, context)
        self.tenant: str = http.scope["tenant"]
        self._media_domains = services.media_domains
        has_vision = services.models.has_vision
        self._max_body_bytes = MAX_VISION_BODY_BYTES if has_vision else MAX_BODY_BYTES
        self._reservation = Reservation(self._end)
        self._deadline = asyncio.timeout(None)
        self._ending: ApiError | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._silent_since = time.monotonic()  # It is infinite during a write, and after the last.
        self._body = _Body()
        self.has_replied = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Cancels the block if the client hangs up, or if the request is evicted.

        An ApiError that is raised before the reply has begun becomes the reply.
        """
        try:
            async with self._deadline:
                try:
                    headers = self._http.scope["headers"]
                    self.hold(_REQUEST_BYTES + sum(len(n) + len(v) for n, v in headers))
                    yield
                finally:
                    self._flush_chunks()
                    self._memory.release(self._reservation)
                    self._body = _Body()
                    for task in self._tasks:
                        task.cancel()
        except ClientDisconnect:
            pass
        except TimeoutError:
            if not self._deadline.expired():
                raise
            if self._ending and not self.has_replied:
                raise self._ending from None
            if self._ending:
                self.log_error(self._ending)
                self._http.scope["abort"]()
                await asyncio.sleep(0)  # uvicorn must hear of that, or it reports a fault.

    def log_error(self, error: ApiError) -> None:
        """Puts a failure that came after the reply's status into the access line."""
        self._record.error_code = error.code or str(error.status)

    def hold(self, size_bytes: int) -> None:
        """Takes more of the router's memory, or raises an ApiError. A negative size frees some."""
        self._memory.resize(self._reservation, self._reservation.size_bytes + size_bytes)

    def hold_or_end(self, size_bytes: int) -> None:
        """Is `hold` for a caller outside the request's own task."""
        try:
            self.hold(size_bytes)
        except ApiError as error:
            self._end(error)

    async def read_body(self) -> None:
        """A body that says how long it is gets its memory, or a refusal, before it is read."""
        held_bytes = int(self._http.headers.get("content-length", 0))
        self._require_short(held_bytes)
        self.hold(held_bytes)
        self._memory.begin_wait(self._reservation)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in self._http.stream():
                    self._body.add(chunk)
                    self._require_short(size_bytes := self._body.size_bytes)
                    if size_bytes > held_bytes:
                        self.hold(size_bytes - held_bytes)
                        held_bytes = size_bytes
        except TimeoutError:
            message = f"The body did not arrive within {BODY_TIMEOUT_S} s."
            raise over_limit(408, message, "body_time") from None
        self._memory.end_wait(self._reservation)
        self._tasks.append(asyncio.create_task(self._listen()))

    async def work_on_body(
        self, job: Callable[[bytes, Checkpoint], T | AfterImages[T]], weight: int = 1
    ) -> T:
        """Runs a job off the event loop, and then frees the body.

        The job waits among those for bodies that are `weight` times as large.
        """
        body, self._body = self._body, _Body()
        size = body.size_bytes
        result = await self._executor.run(weight * size, lambda check: job(body.join(), check))
        if isinstance(result, AfterImages):
            body.clear()
            result = await self._finish_with_images(result, size, weight)
        self.hold(-size)
        return result

    def image_loader(self) -> ImageLoader:
        """The request holds the memory for what it loads."""
        return ImageLoader(self._executor, self._media_domains, self.tenant, self.hold)

    def keep_alive(self) -> None:
        """From now on, a silence begins the stream and adds a comment, or a proxy would hang up."""
        if self._silence_s:
            self._tasks.append(asyncio.create_task(self._comment_on_silences(self._silence_s)))

    async def begin_stream(self) -> None:
        if not self.has_replied:
            await self._begin_reply(_STREAM_HEADERS)

    async def _begin_reply(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.has_replied = True
        self._memory.begin_wait(self._reservation)
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})
        self._memory.end_wait(self._reservation)

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """Waits while the client is behind with its reading."""
        self._flush_chunks()
        self._record.sent_bytes += len(data)
        self._memory.begin_wait(self._reservation)
        message = {"type": "http.response.body", "body": data, "more_body": not is_last}
        self._silent_since = math.inf
        await self._http.scope["send_body"](message)
        self._silent_since = math.inf if is_last else time.monotonic()
        self._memory.end_wait(self._reservation)

    async def write_pieces(self, pieces: Iterable[bytes], is_last: bool = False) -> None:
        """Writes a little at a time, so that neither the event loop nor a buffer has it all."""
        buffer = bytearray()
        for piece in pieces:
            for start in range(0, len(piece), PIECE_BYTES):
                buffer += piece[start : start + PIECE_BYTES]
                if len(buffer) >= PIECE_BYTES:
                    await self.write(bytes(buffer))
                    buffer.clear()
                    await asyncio.sleep(0)
        await self.write(bytes(buffer), is_last)

    async def write_json(self, pieces: list[bytes]) -> None:
        length = b"%d" % sum(map(len, pieces))
        await self._begin_reply(
            [(b"content-length", length), (b"content-type", b"application/json")]
        )
        await self.write_pieces(pieces, is_last=True)

    async def _finish_with_images(self, rest: AfterImages[T], body_bytes: int, weight: int) -> T:
        """The caller must hold the memory for any files that the result keeps."""
        source_bytes = sum(len(image.source) for image in rest.wanted.images)
        self.hold(stored_bytes := max(source_bytes - body_bytes, 0))  # A stored response has these.
        images = await (loader := self.image_loader()).load(rest.wanted)
        text_bytes = max(body_bytes - source_bytes, 0) + sum(len(i.layout.text) for i in images)
        result = await self._executor.run(
            weight * text_bytes, functools.partial(rest.finish, images)
        )
        self.hold(-stored_bytes - loader.held_bytes)
        return result

    def _require_short(self, size_bytes: int) -> None:
        if size_bytes > (most := self._max_body_bytes):
            raise over_limit(413, f"The body is larger than {most >> 20} MiB.", "body_size")

    def _flush_chunks(self) -> None:
        self.chunks.flush(time.monotonic())
        self._record.sent_bytes += self.chunks.sent_bytes
        self.chunks.sent_bytes = 0

    def _silent_s(self) -> float:
        return time.monotonic() - max(self._silent_since, self.chunks.written_at)

    async def _comment_on_silences(self, silence_s: float) -> None:
        while True:
            await asyncio.sleep(min(silence_s - self._silent_s(), silence_s))
            if self._silent_s() >= silence_s:
                await self.begin_stream()
                await self.write(b": keep-alive\n\n")

    async def _listen(self) -> None:
        while (await self._http.receive())["type"] != "http.disconnect":
            pass
        self._end(None)

    def _end(self, error: ApiError | None) -> None:
        if self._deadline.when() is None:
            self._ending = error
            self._deadline.reschedule(0)
