"""From a request's bytes to its typed body, refusing by name the fields that we cannot honour."""

import asyncio
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from router.client_json import Json, parse_object
from router.errors import ApiError, unsupported
from router.executor import BoundedExecutor

T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=msgspec.Struct)
# Ignoring one of these fields would give a wrong answer. Each has the values that ask for nothing.
Refused = Mapping[str, tuple[Any, ...]]

_MAX_BODY_BYTES = 16 << 20
_SMALL_BODY_BYTES = 256 << 10  # Parsing a larger body on the event loop would stall the streams.
_MAX_LARGE_BODIES = 1024
_BODY_TIMEOUT_S = 120


class BodyReader:
    def __init__(self) -> None:
        self._large_bodies = BoundedExecutor("large bodies", _MAX_LARGE_BODIES)

    async def read(self, request: Request, parse: Callable[[bytes], T]) -> T:
        data = await _receive(request)
        if len(data) <= _SMALL_BODY_BYTES:
            return parse(data)
        return await self._large_bodies.run(parse, data)


def parse_body(data: bytes, body_type: type[BodyT], refused: Refused) -> BodyT:
    return convert(parse_object(data), body_type, refused)


def convert(fields: Json, body_type: type[BodyT], refused: Refused) -> BodyT:
    """A null counts as absent. A body that has a refused name as its own field honours it."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & refused.keys() - set(body_type.__struct_fields__)):
        # The type counts too: `logprobs: 0` asks for something, and `logprobs: false` does not.
        value = fields[name]
        if not any(type(value) is type(idle) and value == idle for idle in refused[name]):
            raise unsupported(f"`{name}`", name)
    try:
        return msgspec.convert(fields, body_type)
    except msgspec.ValidationError as error:
        text = str(error)
        named = re.findall(r"(?:at|in) `\$\.(\w+)", text) or re.findall(r"field `(\w+)`", text)
        text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
        raise ApiError(400, text.replace("`$.", "`"), named[-1] if named else None) from error


async def _receive(request: Request) -> bytes:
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
