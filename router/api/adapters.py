"""vLLM's routes that load and unload LoRA adapters while the cluster serves."""

import asyncio
import logging
import secrets
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from engine.errors import AdapterError
from engine.lora.files import find_adapter
from engine.protocol.messages import DEFAULT_TENANT, Adapter
from router.api.exchange import Exchange
from router.api.openapi import ApiRoute
from router.api.parsing import parse_body
from router.config import RouterSettings
from router.errors import ApiError
from router.frontend.generation import Services
from router.session.queries import ChangeAdapter

log = logging.getLogger(__name__)

_Name = Annotated[str, Meta(min_length=1, max_length=256)]


class LoadAdapterBody(Struct, frozen=True):
    lora_name: _Name
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False  # It may take the place of an adapter that has the name.


class UnloadAdapterBody(Struct, frozen=True):
    lora_name: _Name


_Body = LoadAdapterBody | UnloadAdapterBody


def adapter_routes(settings: RouterSettings, services: Services) -> list[ApiRoute]:
    return [
        ApiRoute(
            f"/v1/{name}",
            _AdapterRoute(body_type, settings, services),
            summary,
            "text/plain",
            body_type,
            operation_id=name,
        )
        for name, summary, body_type in (
            ("load_lora_adapter", "Serve an adapter, if the file allows it.", LoadAdapterBody),
            ("unload_lora_adapter", "Stop serving one.", UnloadAdapterBody),
        )
    ]


class _AdapterRoute:
    def __init__(
        self, body_type: type[_Body], settings: RouterSettings, services: Services
    ) -> None:
        self._body_type, self._settings, self._services = body_type, settings, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, reply = Exchange(Request(scope, receive), send, self._services), None
        self._require_allowed(exchange.tenant)
        async with exchange.open():
            await exchange.read_body()
            body = await exchange.work_on_body(
                lambda data, _: parse_body(data, self._body_type, {})
            )
            reply = PlainTextResponse(await self._change(body))
        if reply:  # Otherwise the client has hung up.
            await reply(scope, receive, send)

    def _require_allowed(self, tenant: str) -> None:
        if not self._settings.config.allow_runtime_lora_updating:
            message = "This route is off. `router.allow_runtime_lora_updating: true` turns it on."
            raise ApiError(404, message)
        if tenant != DEFAULT_TENANT:  # All tenants see the same adapters.
            raise ApiError(403, "Only `router.api_key` may load and unload adapters.")

    async def _change(self, body: _Body) -> str:
        name, adapter, may_replace = body.lora_name, None, False
        if not name.isprintable():
            raise ApiError(400, "`lora_name` must be printable.", "lora_name")
        if name in self._services.models.by_name:
            raise ApiError(400, f"`{name}` is the base model's name.", "lora_name")
        if isinstance(body, LoadAdapterBody):
            # A download can take minutes, so it stays off the threads that prepare requests.
            adapter, may_replace = await asyncio.to_thread(self._find, body), body.load_inplace
        call_id = secrets.token_hex(8)
        await self._services.dispatcher.call(ChangeAdapter(name, adapter, may_replace, call_id))
        outcome = "added" if adapter else "removed"
        log.info("the adapter %s is %s", name, outcome)
        return f"Success: LoRA adapter '{name}' {outcome} successfully."

    def _find(self, body: LoadAdapterBody) -> Adapter:
        path, targets = body.lora_path, self._settings.model.lora
        if not targets:
            raise ApiError(503, "The model's workers have no slots for adapters yet.")
        if not path.startswith("/") and (path.startswith((".", "~")) or path.count("/") != 1):
            message = "`lora_path` must be an absolute path, or a hub name (org/name)."
            raise ApiError(400, message, "lora_path")
        try:
            return find_adapter(body.lora_name, path, targets)
        except AdapterError as error:
            message = f"The adapter `{body.lora_name}` cannot be loaded: {error}."
            raise ApiError(400, message, "lora_path", "invalid_adapter") from None
