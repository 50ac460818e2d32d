"""What a router and the dispatcher say to each other about requests.

A session is one connection, which begins with `Hello`. If a message may have been lost, the router
begins a new session. The dispatcher then cancels all requests of the old one, and the router
submits them again with the tokens that it has. So both ends agree without acknowledgements, and a
new dispatcher needs nothing from the one before.
"""

from typing import Self

import msgspec

from engine.protocol.messages import Message, ResumeRecord, Token
from router.dispatch.actions import Interrupted, Landed, Placed
from router.dispatch.request import History
from router.errors import ApiError, TenantLimitError


class Hello(Message, frozen=True):
    router: str  # A router takes a random name at each start.
    serial: int  # It counts that router's sessions.


class Submit(Message, frozen=True):
    prompts: list[tuple[list[str], ResumeRecord]]  # Each comes with the ids of its choices.
    model_version: int = 0
    # A tenant's limits refuse only a new request, and never one that goes on after a tool.
    is_new: bool = True
    history: History = History()


class Withdraw(Message, frozen=True):
    request_ids: list[str]


class Pause(Message, frozen=True):
    """A request's client has stopped reading, or reads again."""

    parent_id: str
    is_paused: bool


class ModelRoom(msgspec.Struct, frozen=True):
    """What the workers of one model version can take."""

    final_workers: int = 0  # So many of the role that ends requests get new ones.
    # These are the longest sequences that a worker of each role can hold.
    prefill_tokens: int | None = None
    decode_tokens: int | None = None


class Status(Message, frozen=True):
    """It answers `Hello`, and comes again with every change."""

    epoch: str  # The dispatcher takes a random one at each start.
    is_open: bool  # It takes requests. Once that is so, it stays so.
    is_starting: bool = False  # The cluster has never been open, so requests do not wait for it.
    unready_reason: str | None = None
    models: dict[int, ModelRoom] = msgspec.field(default_factory=dict)  # By model version.


class Error(msgspec.Struct, frozen=True):
    status: int
    message: str
    param: str | None
    code: str | None
    retry_after_s: int
    is_tenant_limit: bool

    @classmethod
    def of(cls, error: ApiError) -> Self:
        is_limit = isinstance(error, TenantLimitError)
        return cls(error.status, str(error), error.param, error.code, error.retry_after_s, is_limit)

    def exception(self) -> ApiError:
        if self.is_tenant_limit and self.code:
            limit = self.code.removesuffix("_limit")
            return TenantLimitError(self.message, limit, self.retry_after_s)
        return ApiError(self.status, self.message, self.param, self.code)


class Admitted(msgspec.Struct, frozen=True, tag=True):
    request_id: str  # It is the id of the request's first choice.


class Refused(msgspec.Struct, frozen=True, tag=True):
    request_id: str  # It is the id of the request's first choice.
    error: Error


class Ended(msgspec.Struct, frozen=True, tag=True):
    """A choice has failed."""

    request_id: str
    error: Error


# Tokens that follow each other are one list, which spares each of them a tag.
EventItem = list[Token] | Admitted | Refused | Placed | Landed | Interrupted | Ended


class Events(Message, frozen=True):
    items: list[EventItem]


class Expired(Message, frozen=True):
    """The dispatcher does not have the session in which a message came."""
