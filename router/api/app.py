"""The table of routes, and the handlers of those that generate nothing."""

import functools
import time

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from router.api.handler import GenerateHandler
from router.api.middleware import with_middleware
from router.api.openai.schemas import Model, ModelList
from router.api.openapi import ApiRoute, describe
from router.api.parsing import BodyReader
from router.api.registry import DIALECTS
from router.api.tokenize import (
    DetokenizeBody,
    Detokenized,
    TokenizeBody,
    Tokenized,
    parse_detokenize,
    parse_tokenize,
)
from router.api.writer import error_response, json_response
from router.client_json import Json
from router.config import RouterSettings
from router.errors import ApiError
from router.frontend.generation import Services
from router.monitor.live import LiveView, Snapshot
from router.monitor.page import dashboard_page


class Status(msgspec.Struct):
    status: str


def build_app(settings: RouterSettings, services: Services, live: LiveView) -> ASGIApp:
    api = _Api(settings, services, live)
    routes = [Route(e.path, e.handler, methods=[e.method]) for e in api.endpoints]
    routes.append(
        Route("/v1/responses/{rest:path}", _refuse_stored, methods=["GET", "POST", "DELETE"])
    )
    handled = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _explain)
    open_paths = {endpoint.path for endpoint in api.endpoints if endpoint.is_open}
    app = Starlette(routes=routes, exception_handlers=handled)
    return with_middleware(app, settings.config, open_paths)


class _Api:
    def __init__(self, settings: RouterSettings, services: Services, live: LiveView) -> None:
        self._settings, self._services, self._live = settings, services, live
        self._input_processor, self._bodies = services.input_processor, BodyReader()
        self._models = {
            name: Model(name, "model", int(time.time()), "kvbaton", settings.max_model_len)
            for name in settings.model_names
        }
        self.endpoints = [
            ApiRoute(
                path,
                GenerateHandler(dialect, services, self._bodies),
                dialect.summary,
                dialect.reply_type,
                dialect.body_type,
                dialect.example,
                operation_id=dialect.operation_id,
            )
            for path, dialect in DIALECTS.items()
        ]
        open_route = functools.partial(ApiRoute, is_open=True)
        self.endpoints += [
            ApiRoute(
                "/tokenize",
                self.tokenize,
                "Text to ids.",
                Tokenized,
                TokenizeBody,
                {"prompt": "Hi"},
            ),
            ApiRoute("/detokenize", self.detokenize, "Ids to text.", Detokenized, DetokenizeBody),
            ApiRoute("/v1/models", self.models, "The model's names.", ModelList),
            ApiRoute("/v1/models/{name:path}", self.model, "One of them.", Model),
            ApiRoute("/openapi.json", self.openapi, "This document.", "application/json"),
            open_route("/health", self.health, "200 while the router runs.", Status),
            open_route("/ready", self.ready, "200 while requests can be served.", Status),
            open_route(
                "/metrics", self.metrics, "The whole cluster, for Prometheus.", "text/plain"
            ),
            open_route("/dashboard", self.dashboard, "A live page.", "text/html"),
            open_route("/dashboard/data", self.dashboard_data, "Internal to that page.", Snapshot),
        ]

    async def tokenize(self, request: Request) -> Response:
        body, prompt = await self._bodies.read(request, parse_tokenize)
        self._input_processor.require_model(body.model)
        ids = await self._input_processor.tokenize(prompt, body.add_special_tokens)
        names = await self._input_processor.token_names(ids) if body.return_token_strs else None
        return json_response(Tokenized(len(ids), self._settings.max_model_len, ids, names))

    async def detokenize(self, request: Request) -> Response:
        body = await self._bodies.read(request, parse_detokenize)
        self._input_processor.require_model(body.model)
        return json_response(Detokenized(await self._input_processor.detokenize(body.tokens)))

    async def models(self, request: Request) -> Response:
        return json_response(ModelList("list", list(self._models.values())))

    async def model(self, request: Request) -> Response:
        self._input_processor.require_model(name := request.path_params["name"])
        return json_response(self._models[name]) if name else await self.models(request)

    async def openapi(self, request: Request) -> Response:
        return json_response(self._description)

    async def health(self, request: Request) -> Response:
        return json_response(Status("alive"))

    async def ready(self, request: Request) -> Response:
        if reason := self._services.engine.unready_reason():
            raise ApiError(503, reason)
        return json_response(Status("ready"))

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
    def _description(self) -> Json:
        return describe(self.endpoints, self._settings.config.api_key is not None)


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
    response = error_response(error, request.scope["path"])
    response.headers.update(headers or {})
    return response
