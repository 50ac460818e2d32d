"""What an HTTP dialect provides: a way from its body to a GenerateRequest, and from deltas back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import msgspec

from engine.protocol.messages import DEFAULT_TENANT
from router.api.exchange import Exchange
from router.api.parsing import BodyT, Refused, parse_body
from router.client_json import Json
from router.errors import ApiError
from router.frontend.generation import Generation, Services
from router.frontend.output_processor import OutputDelta
from router.frontend.request import GenerateRequest


class ReplyEncoder(ABC):
    """Writes the reply to one request, either with `add` and `whole` or as a stream.

    It is constructed off the event loop, and should keep only what it needs of the body.
    """

    held_bytes = 0  # It keeps about this much of the body.
    token_bytes = 8  # A token adds about this much to a whole reply.
    keeps_streamed_reply = False  # Then a stream takes as much memory as a whole reply.

    def add_prompt(self, first: OutputDelta) -> Iterator[int]:
        """Sees each choice's first delta, and encodes what the reply repeats of its prompt.

        It works in short steps, and yields the bytes that each has taken.
        """
        yield from ()

    @abstractmethod
    def add(self, delta: OutputDelta) -> int:
        """Keeps what the whole reply needs of a delta, and returns the bytes that this takes."""

    @abstractmethod
    def whole(self) -> list[bytes]:
        """Returns the reply's JSON in pieces."""

    @abstractmethod
    def stream_start(self) -> bytes: ...

    @abstractmethod
    def stream_delta(self, delta: OutputDelta) -> list[bytes]: ...

    @abstractmethod
    def stream_end(self, error: ApiError | None) -> bytes: ...


class ToolLoop(Protocol):
    """Answers a request in several generations, between which the router calls tools."""

    async def serve(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Dialect(Generic[BodyT]):
    """Its functions run off the event loop."""

    body_type: type[BodyT]
    refused: Refused
    # It adds what a tenant's body only refers to. The functions below get its result instead.
    resolve: Callable[[BodyT, str], Any] = lambda body, tenant: body
    to_request: Callable[[Any], GenerateRequest]
    encoder: Callable[[Any, Generation], ReplyEncoder]
    tool_loop: Callable[[Any, Exchange, Services], ToolLoop | None] = lambda *given: None

    # The remaining fields describe the route in /openapi.json.
    operation_id: str
    summary: str
    reply_type: type
    example: Json

    def parse(self, data: bytes, tenant: str = DEFAULT_TENANT) -> Any:
        return self.resolve(parse_body(data, self.body_type, self.refused), tenant)


def named_event(kind: str, fields: Json) -> bytes:
    """Returns a server-sent event whose type is both its name and a field of its data."""
    return b"event: %s\ndata: %s\n\n" % (
        kind.encode(),
        msgspec.json.encode({"type": kind, **fields}),
    )
