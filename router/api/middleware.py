"""The middleware that every request passes: the access log, CORS and the API key.

All of it is pure ASGI, since Starlette's BaseHTTPMiddleware would hide hang-ups from the routes.
"""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api.access_log import AccessRecord
from router.api.small_replies import refusal
from router.config import RouterConfig
from router.errors import ApiError
from router.tenants import TenantTable


def with_middleware(
    app: ASGIApp, config: RouterConfig, tenants: TenantTable, open_paths: Collection[str]
) -> ASGIApp:
    app = _with_tenant(app, tenants, open_paths)
    # CORS comes before the key, since a preflight has no key and a page must be able to read a 401.
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            expose_headers=("X-Request-Id", "Retry-After"),
        )
    return _WithAccessLog(app)


class _WithAccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: AccessRecord = scope["access_record"]
        # The wrappers of `send` look only at a response's start, so a stream's body skips them.
        # The scope is copied, since the server's own would form a cycle with its `send`.
        scope = {**scope, "send_body": send}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], record.header]
                record.status = message["status"]
            record.sent_bytes += len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            record.write()


def _with_tenant(app: ASGIApp, tenants: TenantTable, open_paths: Collection[str]) -> ASGIApp:
    """Gives the scope its `tenant`. That is None only on an open path, without a valid key."""

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        tenant = scope["tenant"] = tenants.identify(key.encode("latin-1") for key in keys)
        if tenant and tenants.has_tenants:
            scope["access_record"].tenant = tenant
        if tenant or scope["path"] in open_paths:
            return await app(scope, receive, send)
        error = ApiError(401, "The API key is missing or wrong.", None, "invalid_api_key")
        await refusal(error, scope)(scope, receive, send)

    return check
