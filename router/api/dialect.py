"""What an HTTP dialect provides: a way from its body to a GenerateRequest, and from deltas back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from router.api.parsing import BodyT, Refused, parse_body
from router.client_json import Json
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta
from router.frontend.request import GenerateRequest


class ReplyEncoder(ABC):
    """Writes the reply to one request, either with `add` and `whole` or as a stream.

    It is constructed off the event loop, and should keep only what it needs of the body.
    """

    held_bytes = 0  # It keeps about this much of the body.
    token_bytes = 8  # A token adds about this much to a whole reply.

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


@dataclass(frozen=True, kw_only=True)
class Dialect(Generic[BodyT]):
    body_type: type[BodyT]
    refused: Refused
    to_request: Callable[[BodyT], GenerateRequest]
    encoder: Callable[[BodyT, Generation], ReplyEncoder]
    # An error's body calls a GenerateRequest's fields by the names that the client knows.
    error_body: Callable[[ApiError], Any]

    # The remaining fields describe the route in /openapi.json.
    operation_id: str
    summary: str
    reply_type: type
    example: Json

    def parse(self, data: bytes) -> tuple[BodyT, GenerateRequest]:
        body = parse_body(data, self.body_type, self.refused)
        return body, self.to_request(body)
