"""The routes."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from router.api import responses, schemas
from router.api.chat import ChatReply
from router.api.completions import CompletionReply
from router.api.middleware import guarded
from router.api.openapi import Endpoint, describe
from router.api.parsing import convert, parse_object
from router.api.replies import Reply
from router.api.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from router.api.responses_body import REFUSED_IN_RESPONSES, ResponsesBody
from router.api.writer import AnswerResponse, error_response, json_response
from router.config import RouterSettings
from router.errors import ApiError
from router.executor import BoundedExecutor
from router.frontend.generation import Generation, Services
from router.monitor.live import LiveView, Snapshot
from router.monitor.page import dashboard_page

T = TypeVar("T")

_MAX_BODY_BYTES = 16 << 20
_SMALL_BODY_BYTES = 256 << 10  # Parsing a larger one on the event loop would stall the streams.
_MOST_LARGE_BODIES = 1024
_BODY_TIMEOUT_S = 120


def build_app(settings: RouterSettings, services: Services, live: LiveView) -> ASGIApp:
    api = _Api(settings, services, live)
    routes = [Route(e.path, e.handler, methods=[e.method]) for e in api.endpoints]
    routes.append(
        Route("/v1/responses/{rest:path}", _refuse_stored, methods=["GET", "POST", "DELETE"])
    )
    handled = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _explain)
    open_paths = {endpoint.path for endpoint in api.endpoints if endpoint.is_open}
    return guarded(Starlette(routes=routes, exception_handlers=handled), settings, open_paths)


class _Api:
    def __init__(self, settings: RouterSettings, services: Services, live: LiveView) -> None:
        self._settings, self._services, self._live = settings, services, live
        self._input_processor, self._model = services.input_processor, settings.model_names[0]
        self._large_bodies = BoundedExecutor("large bodies", _MOST_LARGE_BODIES)
        self._gpus = {
            name: schemas.Model(name, "model", int(time.time()), "kvbaton", settings.max_model_len)
            for name in settings.model_names
        }
        is_open = functools.partial(Endpoint, is_open=True)
        self.endpoints = [
            Endpoint(
                "/v1/completions",
                self.complete,
                "Continue prompts.",
                schemas.Completion,
                CompletionBody,
            ),
            Endpoint(
                "/v1/chat/completions",
                self.chat,
                "Answer a chat.",
                schemas.ChatCompletion,
                ChatBody,
            ),
            Endpoint(
                "/v1/responses",
                self.respond,
                "Answer, and store nothing.",
                responses.Response,
                ResponsesBody,
            ),
            Endpoint("/tokenize", self.tokenize, "Text to ids.", schemas.Tokenized, TokenizeBody),
            Endpoint(
                "/detokenize", self.detokenize, "Ids to text.", schemas.Detokenized, DetokenizeBody
            ),
            Endpoint("/v1/models", self.models, "The model's names.", schemas.ModelList),
            Endpoint("/v1/models/{name:path}", self.model, "One of them.", schemas.Model),
            Endpoint("/openapi.json", self.openapi, "This document.", "application/json"),
            is_open("/health", self.health, "200 while the router runs.", schemas.Status),
            is_open("/ready", self.ready, "200 while requests can be served.", schemas.Status),
            is_open("/metrics", self.metrics, "The whole cluster, for Prometheus.", "text/plain"),
            is_open("/dashboard", self.dashboard, "A live page.", "text/html"),
            is_open("/dashboard/data", self.dashboard_data, "Internal to that page.", Snapshot),
        ]

    async def complete(self, request: Request) -> Response:
        with self._services.metrics.counting_refusals():
            body = await self._parse(request, lambda fields: convert(fields, CompletionBody))
        return self._answer(
            CompletionReply(Generation(request.scope["request_id"], body), self._model)
        )

    async def chat(self, request: Request) -> Response:
        with self._services.metrics.counting_refusals():
            body = await self._parse(request, lambda fields: convert(fields, ChatBody))
        return self._answer(ChatReply(Generation(request.scope["request_id"], body), self._model))

    async def respond(self, request: Request) -> Response:
        with self._services.metrics.counting_refusals():
            body, chat = await self._parse(request, _with_chat)
        answer = Generation(request.scope["request_id"], chat)
        return self._answer(responses.ResponsesReply(answer, self._model, body))

    async def tokenize(self, request: Request) -> Response:
        body, prompt = await self._parse(request, _with_prompt)
        self._input_processor.require_model(body.model)
        adds = body.add_special_tokens
        ids = await self._input_processor.tokenize(
            prompt, isinstance(prompt, str) if adds is None else adds
        )
        names = await self._input_processor.names(ids) if body.return_token_strs else None
        return json_response(schemas.Tokenized(len(ids), self._settings.max_model_len, ids, names))

    async def detokenize(self, request: Request) -> Response:
        body = await self._parse(request, lambda fields: convert(fields, DetokenizeBody, {}))
        self._input_processor.require_model(body.model)
        return json_response(
            schemas.Detokenized(await self._input_processor.detokenize(body.tokens))
        )

    async def models(self, request: Request) -> Response:
        return json_response(schemas.ModelList("list", list(self._gpus.values())))

    async def model(self, request: Request) -> Response:
        self._input_processor.require_model(name := request.path_params["name"])
        return json_response(self._gpus[name]) if name else await self.models(request)

    async def openapi(self, request: Request) -> Response:
        return json_response(self._description)

    async def health(self, request: Request) -> Response:
        return json_response(schemas.Status("alive"))

    async def ready(self, request: Request) -> Response:
        if trouble := self._services.fleet.trouble():
            raise ApiError(503, trouble)
        return json_response(schemas.Status("ready"))

    async def metrics(self, request: Request) -> Response:
        return Response(self._services.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def dashboard(self, request: Request) -> Response:
        html, headers = dashboard_page()
        return Response(html, headers=headers, media_type="text/html")

    async def dashboard_data(self, request: Request) -> Response:
        try:
            after = float(request.query_params.get("after", 0))
        except ValueError:
            raise ApiError(400, "`after` must be a number.", "after") from None
        response = json_response(self._live.snapshot(after))
        response.headers["Cache-Control"] = "no-store"
        return response

    @functools.cached_property
    def _description(self) -> schemas.Json:
        return describe(self.endpoints, self._settings.api_key is not None)

    def _answer(self, reply: Reply) -> Response:
        return AnswerResponse(reply.answer.pieces(self._services), reply)

    async def _parse(self, request: Request, typed: Callable[[schemas.Json], T]) -> T:
        data = await _read(request)
        if len(data) <= _SMALL_BODY_BYTES:
            return typed(parse_object(data))
        return await self._large_bodies.run(lambda: typed(parse_object(data)))


def _with_chat(fields: schemas.Json) -> tuple[ResponsesBody, ChatBody]:
    body = convert(fields, ResponsesBody, REFUSED_IN_RESPONSES)
    return body, body.as_chat()


def _with_prompt(fields: schemas.Json) -> tuple[TokenizeBody, str | ChatBody]:
    body = convert(fields, TokenizeBody, {})
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "Give either `prompt` or `messages`.", "prompt")
    return body, convert(fields, ChatBody) if body.prompt is None else body.prompt


async def _read(request: Request) -> bytes:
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


async def _refuse_stored(request: Request) -> Response:
    message = "Stored responses are not supported. Send the whole conversation as `input`."
    raise ApiError(404, message, code="unsupported_route")


async def _explain(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message, headers = f"{error.detail}: {request.method} {request.url.path}", error.headers
        error = ApiError(error.status_code, message)
    if not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. See `cluster logs --worker router`.")
    response = error_response(error)
    response.headers.update(headers or {})
    return response
