"""/openapi.json, made from the types that the routes parse and return."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from router.api.schemas import Error, Json

_EXAMPLES: dict[str, Json] = {
    "/v1/completions": {"prompt": "A relay race is", "max_tokens": 16},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/tokenize": {"prompt": "Hi"},
}


@dataclass(frozen=True)
class Endpoint:
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    reply: Any  # A type, or the media type of a reply that is not JSON.
    body: Any = None  # With one, the method is POST.
    is_open: bool = False  # It needs no API key.

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


def describe(endpoints: Sequence[Endpoint], has_key: bool) -> Json:
    kinds = [kind for e in endpoints for kind in (e.body, e.reply) if isinstance(kind, type)]
    references, schemas = msgspec.json.schema_components(
        [Error, *kinds], ref_template="#/components/schemas/{name}"
    )
    json_of = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip([Error, *kinds], references, strict=True)
    }

    def operation(endpoint: Endpoint) -> Json:
        content = json_of.get(endpoint.reply) or {endpoint.reply: {}}
        if "stream" in getattr(endpoint.body, "__struct_fields__", ()):
            content = content | {"text/event-stream": {}}
        described: Json = {
            "operationId": endpoint.handler.__name__,
            "summary": endpoint.summary,
            "responses": {
                "200": {"description": "Done.", "content": content},
                "default": {"description": "An error.", "content": json_of[Error]},
            },
        }
        if endpoint.body:
            [(media_type, media)] = json_of[endpoint.body].items()
            example = {"example": _EXAMPLES[endpoint.path]} if endpoint.path in _EXAMPLES else {}
            described["requestBody"] = {"required": True, "content": {media_type: media | example}}
        if "{name" in endpoint.path:
            name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            described["parameters"] = [name]
        if has_key and not endpoint.is_open:
            described["security"] = [{"api_key": []}]
        return described

    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kvbaton",
            "version": version("kvbaton"),
            "description": "OpenAI's API. In a body, a null counts as absent.",
        },
        "paths": {e.path.replace(":path", ""): {e.method.lower(): operation(e)} for e in endpoints},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
    }
