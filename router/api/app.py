"""The routes, and what every request passes first: its id and the API key."""

import asyncio
import hmac
import secrets
import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.answer import Answerer
from router.api.intake import require_model
from router.api.replies import ReplyFormat
from router.api.responses import AnswerResponse, error_response, json_response
from router.api.schema import ChatBody, CompletionBody, parse_body
from router.errors import ApiError
from router.fleet import Fleet
from router.metrics import Metrics
from router.settings import RouterSettings

_MAX_BODY_BYTES = 16 << 20
_BODY_TIMEOUT_S = 120
_OPEN_PATHS = ("/health", "/ready", "/metrics")


def build_app(
    settings: RouterSettings, answerer: Answerer, fleet: Fleet, metrics: Metrics
) -> ASGIApp:
    card = {"object": "model", "created": int(time.time()), "owned_by": "kvbaton"}
    cards = {
        n: {"id": n, **card, "max_model_len": settings.max_model_len} for n in settings.model_names
    }

    def generate(request: Request, body: ChatBody | CompletionBody) -> Response:
        request_id = request.scope["request_id"]
        reply = ReplyFormat(request_id, settings.model_names[0], body)
        return AnswerResponse(answerer.answer(request_id, body), reply, body.stream)

    async def completions(request: Request) -> Response:
        return generate(request, parse_body(await _read_body(request), CompletionBody))

    async def chat(request: Request) -> Response:
        return generate(request, parse_body(await _read_body(request), ChatBody))

    async def models(request: Request) -> Response:
        name = request.path_params.get("name", "")
        require_model(name, settings)
        return json_response(cards[name] if name else {"object": "list", "data": [*cards.values()]})

    async def health(request: Request) -> Response:
        return json_response({"status": "alive"})

    async def ready(request: Request) -> Response:
        fleet.require_ready()
        return json_response({"status": "ready"})

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
        Route("/ready", ready),
        Route("/metrics", scrape),
    ]
    handled = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _explain)
    return _Gate(Starlette(routes=routes, exception_handlers=handled), settings.api_key)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {_MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {_BODY_TIMEOUT_S} s.") from None
    return bytes(body)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. See `cluster logs --worker router`.")
    return error_response(error)


class _Gate:
    """Pure ASGI: Starlette's BaseHTTPMiddleware would hide hang-ups from the routes."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = secrets.token_hex(16)
        # Four wrappers of `send` look only at a response's start, so a stream's body skips them.
        # In a copy: the server's own scope would form a reference cycle with its `send`.
        scope = {**scope, "request_id": request_id, "send_body": send}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        app = self._app
        if not self._may_pass(scope):
            app = error_response(
                ApiError(401, "The API key is missing or wrong.", None, "invalid_api_key")
            )
        await app(scope, receive, send_with_id)

    def _may_pass(self, scope: Scope) -> bool:
        if self._api_key is None or scope["path"] in _OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        return scheme.lower() == "bearer" and matches
