"""The table of routes, and the handlers of those that generate nothing."""

import functools
import importlib.metadata
import time

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from router.api.adapters import adapter_routes
from router.api.anthropic.body import CountTokensBody
from router.api.anthropic.dialect import TokenCount, count_tokens
from router.api.handler import GenerateHandler
from router.api.middleware import with_middleware
from router.api.openai.schemas import Model, ModelList
from router.api.openapi import ApiRoute, describe
from router.api.pooling.routes import pooling_routes
from router.api.registry import dialects
from router.api.responses.dialect import Deleted, Responses
from router.api.responses.encoder import Response as StoredResponse
from router.api.small_replies import json_response, refusal
from router.api.tokenize import (
    DetokenizeBody,
    Detokenized,
    TokenizeBody,
    Tokenized,
    TokenizerRoute,
    detokenize,
    tokenize,
)
from router.config import RouterSettings
from router.errors import ApiError
from router.frontend.generation import Services
from router.monitor.live import Snapshot
from router.monitor.page import dashboard_page
from router.session.queries import ReadDashboard, ReadMetrics
from router.tenants import TenantTable

_MONITORING_TIMEOUT_S = 4  # A scrape usually gives up after five seconds or more.


class Status(msgspec.Struct):
    status: str


class Version(msgspec.Struct):
    version: str


def build_app(settings: RouterSettings, tenants: TenantTable, services: Services) -> ASGIApp:
    api = _Api(settings, tenants, services)
    routes = [Route(e.path, e.handler, methods=[e.method]) for e in api.endpoints]
    routes.append(Route("/", api.health))  # Claude Code asks for it, to see that a server is there.
    handled = dict.fromkeys((ApiError, HTTPException, Exception), _explain)
    open_paths = {endpoint.path for endpoint in api.endpoints if endpoint.is_open} | {"/"}
    app = Starlette(routes=routes, exception_handlers=handled)
    return with_middleware(app, settings.config, tenants, open_paths)


class _Api:
    def __init__(self, settings: RouterSettings, tenants: TenantTable, services: Services) -> None:
        self._tenants, self._services = tenants, services
        self._version = Version(importlib.metadata.version("kvbaton"))
        self._created = int(time.time())
        responses = Responses(settings.config, services.dispatcher)
        self.endpoints = [
            ApiRoute(
                path,
                GenerateHandler(dialect, services),
                dialect.summary,
                dialect.reply_type,
                dialect.body_type,
                dialect.example,
                operation_id=dialect.operation_id,
            )
            for path, dialect in dialects(responses).items()
        ]
        open_route = functools.partial(ApiRoute, is_open=True)
        self.endpoints += [
            *pooling_routes(services),
            ApiRoute(
                "/tokenize",
                TokenizerRoute(tokenize, services),
                "Text to ids.",
                Tokenized,
                TokenizeBody,
                {"prompt": "Hi"},
                operation_id="tokenize",
            ),
            ApiRoute(
                "/detokenize",
                TokenizerRoute(detokenize, services),
                "Ids to text.",
                Detokenized,
                DetokenizeBody,
                operation_id="detokenize",
            ),
            ApiRoute(
                "/v1/messages/count_tokens",
                TokenizerRoute(count_tokens, services),
                "The tokens of a message's prompt.",
                TokenCount,
                CountTokensBody,
                {"messages": [{"role": "user", "content": "Hi"}]},
                operation_id="count_tokens",
            ),
            ApiRoute(
                "/v1/responses/{name}", responses.get_response, "A stored response.", StoredResponse
            ),
            ApiRoute(
                "/v1/responses/{name}",
                responses.delete_response,
                "Delete it.",
                Deleted,
                deletes=True,
            ),
            *adapter_routes(settings, services),
            ApiRoute("/version", self.version, "kvbaton's version.", Version),
            ApiRoute("/v1/models", self.models, "The model's names, and its adapters.", ModelList),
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
        self._description = functools.cache(functools.partial(describe, self.endpoints))

    async def models(self, request: Request) -> Response:
        return json_response(ModelList("list", list(self._models().values())))

    async def model(self, request: Request) -> Response:
        self._services.models.choose(name := request.path_params["name"])
        return json_response(self._models()[name]) if name else await self.models(request)

    def _models(self) -> dict[str, Model]:
        models, listed = self._services.models, {}
        for name, each in (models.by_name | models.by_adapter).items():
            parent = None if name in models.by_name else each.served.names[0]
            listed[name] = Model(
                name, "model", self._created, "kvbaton", each.max_model_len, parent
            )
        return listed

    async def version(self, request: Request) -> Response:
        return json_response(self._version)

    async def openapi(self, request: Request) -> Response:
        return json_response(self._description(self._tenants.needs_key))

    async def health(self, request: Request) -> Response:
        return json_response(Status("alive"))

    async def ready(self, request: Request) -> Response:
        if reason := self._services.dispatcher.unready_reason():
            raise ApiError(503, reason)
        return json_response(Status("ready"))

    async def metrics(self, request: Request) -> Response:
        reply = await self._services.dispatcher.call(ReadMetrics(), _MONITORING_TIMEOUT_S)
        return Response(reply.data, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def dashboard(self, request: Request) -> Response:
        html, headers = dashboard_page()
        return Response(html, headers=headers, media_type="text/html")

    async def dashboard_data(self, request: Request) -> Response:
        try:
            after = float(request.query_params.get("after", 0))
        except ValueError:
            raise ApiError(400, "`after` must be a number.", "after") from None
        query = ReadDashboard(after, request.scope["tenant"])
        reply = await self._services.dispatcher.call(query, _MONITORING_TIMEOUT_S)
        headers = {"Cache-Control": "no-store"}
        return Response(reply.data, headers=headers, media_type="application/json")


async def _explain(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message, headers = (
            f"{error.detail}: {request.method} {request.url.path[:200]}",
            error.headers,
        )
        error = ApiError(error.status_code, message)
    if not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. See `cluster logs --worker router`.")
    response = refusal(error, request.scope)
    response.headers.update(headers or {})
    return response
