"""Writes replies to the connection, and notices when the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from router.api.dialect import ReplyEncoder
from router.api.openai.errors import error_body
from router.api.registry import DIALECTS
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta

_Deltas = AsyncGenerator[OutputDelta, None]

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError, path: str) -> Response:
    """The error is in the dialect of its path. Other paths use OpenAI's."""
    body = DIALECTS[path].error_body(error) if path in DIALECTS else error_body(error)
    response = json_response(body, error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


class ReplyWriter:
    def __init__(self, http: Request, send: Send) -> None:
        self._http, self._send = http, send

    @contextlib.asynccontextmanager
    async def until_hang_up(self) -> AsyncIterator[None]:
        """Cancels the block when the client hangs up. The body must have been read."""
        deadline = asyncio.timeout(None)

        async def listen() -> None:
            while (await self._http.receive())["type"] != "http.disconnect":
                pass
            deadline.reschedule(0)

        try:
            async with deadline:
                listening = asyncio.create_task(listen())
                try:
                    yield
                finally:
                    listening.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise

    async def write_whole(
        self, generation: Generation, deltas: _Deltas, encoder: ReplyEncoder
    ) -> None:
        collected = [delta async for delta in deltas]
        if generation.request.logprobs is None:
            reply = encoder.whole(collected)
        else:  # Log-probabilities may take long enough to stall the streams.
            reply = await asyncio.to_thread(encoder.whole, collected)
        await json_response(reply)(self._http.scope, self._http.receive, self._send)

    async def write_stream(
        self, generation: Generation, deltas: _Deltas, encoder: ReplyEncoder
    ) -> None:
        # The headers wait for the first token, so that an early failure gets a real status.
        delta = await anext(deltas)
        headers = list(_STREAM_HEADERS)
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        send_body = self._http.scope["send_body"]
        scores_prompts = generation.prepared.records[0].scores_prompt
        body = encoder.stream_start()
        try:
            while True:
                # A first token brings the log-probabilities of its whole prompt.
                if scores_prompts and delta.token.position == 0:
                    body += await asyncio.to_thread(encoder.stream_delta, delta)
                else:
                    body += encoder.stream_delta(delta)
                if generation.is_over:
                    break
                if body:
                    await send_body({"type": "http.response.body", "body": body, "more_body": True})
                body, delta = b"", await anext(deltas)
            body += encoder.stream_end(None)
        except ApiError as error:
            body = encoder.stream_end(error)
        await deltas.aclose()  # A slow reader must not keep the workers busy.
        await send_body({"type": "http.response.body", "body": body})
