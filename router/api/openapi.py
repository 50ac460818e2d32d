"""Builds /openapi.json from the types that the routes parse and return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec

from router.api.registry import error_at
from router.client_json import Json
from router.errors import ApiError


@dataclass(frozen=True)
class ApiRoute:
    path: str
    handler: Callable[..., Any]  # Starlette takes a function of a request, or an ASGI application.
    summary: str
    reply: Any  # This is a type, or the media type of a reply that is not JSON.
    body: Any = None  # With a body, the method is POST.
    example: Json | None = None
    is_open: bool = False  # An open route needs no API key.
    operation_id: str = ""  # The default is the handler's name.
    deletes: bool = False

    @property
    def method(self) -> str:
        return "POST" if self.body else "DELETE" if self.deletes else "GET"

    @property
    def error(self) -> type:
        return type(error_at(self.path, ApiError(400, "")))


def describe(routes: Sequence[ApiRoute], has_key: bool) -> Json:
    kinds = [kind for e in routes for kind in (e.error, e.body, e.reply) if isinstance(kind, type)]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    json_of = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }

    def operation(route: ApiRoute) -> Json:
        content = json_of.get(route.reply) or {route.reply: {}}
        if "stream" in getattr(route.body, "__struct_fields__", ()):
            content = content | {"text/event-stream": {}}
        described: Json = {
            "operationId": route.operation_id or route.handler.__name__,
            "summary": route.summary,
            "responses": {
                "200": {"description": "Done.", "content": content},
                "default": {"description": "An error.", "content": json_of[route.error]},
            },
        }
        if route.body:
            [(media_type, media)] = json_of[route.body].items()
            example = {"example": route.example} if route.example else {}
            described["requestBody"] = {"required": True, "content": {media_type: media | example}}
        if "{name" in route.path:
            name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            described["parameters"] = [name]
        if has_key and not route.is_open:
            described["security"] = [{"api_key": []}]
        return described

    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path.replace(":path", ""), {})[route.method.lower()] = operation(
            route
        )
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kvbaton",
            "version": version("kvbaton"),
            "description": "OpenAI's and Anthropic's APIs. In a body, a null counts as absent.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
    }
