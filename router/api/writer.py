"""Writing replies to the connection, and noticing when the client hangs up."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.api.replies import Reply
from router.errors import ApiError
from router.frontend.output_processor import OutputDelta

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body(), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


class AnswerResponse(Response):
    """Races the answer against the client's hang-up, whether it is streamed or not."""

    def __init__(self, pieces: AsyncGenerator[OutputDelta, None], reply: Reply) -> None:
        super().__init__()
        self._pieces = pieces
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            writing.cancel()

        async with asyncio.TaskGroup() as tasks:
            writing = tasks.create_task(self._write(scope, receive, send))
            listening = tasks.create_task(cancel_on_hang_up())
            writing.add_done_callback(lambda _: listening.cancel())

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._pieces) as pieces:
            try:
                # No headers before the first token, so that an early failure gets a real status.
                first = await anext(pieces)
                if self._reply.answer.body.stream:
                    return await self._write_stream(first, send, scope["send_body"])
                response = await self._whole([first] + [piece async for piece in pieces])
            except ApiError as error:
                response = error_response(self._reply.explain(error))
        await response(scope, receive, send)

    async def _whole(self, pieces: list[OutputDelta]) -> Response:
        if self._reply.answer.body.alternatives is None:
            return json_response(self._reply.whole(pieces))
        # With log-probabilities, it may take long enough to stall the streams.
        return json_response(await asyncio.to_thread(self._reply.whole, pieces))

    async def _write_stream(self, piece: OutputDelta, send: Send, send_body: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        pieces, reply, answer = self._pieces, self._reply, self._reply.answer
        scores_prompts = answer.job.records[0].scores_prompt
        body = reply.opening()
        try:
            while True:
                if scores_prompts and piece.token.position == 0:  # It has all of a prompt's.
                    body += await asyncio.to_thread(reply.events, piece)
                else:
                    body += reply.events(piece)
                if answer.is_over:
                    break
                if body:
                    await send_body({"type": "http.response.body", "body": body, "more_body": True})
                body, piece = b"", await anext(pieces)
            body += reply.ending(None)
        except ApiError as error:
            body = reply.ending(reply.explain(error))
        await pieces.aclose()  # A slow reader must not keep the workers busy.
        await send_body({"type": "http.response.body", "body": body})
