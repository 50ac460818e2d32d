"""The dispatcher's output: messages for the workers, and events for a request's reader."""

from typing import Literal

import msgspec

from engine.protocol.messages import Message, Token
from router.errors import ApiError

# A cause says why an attempt ended before its request did.
Cause = Literal[
    "worker_lost",
    "worker_stopped",
    "handoff_failed",
    "preempted",
    "gap_limit",
    "fair_share",
    "priority",
    "slow_client",
    "dispatcher_lost",
]


class Send(msgspec.Struct, frozen=True):
    engine_id: str
    message: Message


class Placed(msgspec.Struct, frozen=True, tag=True):
    """The request has left the queue."""

    request_id: str
    workers: tuple[str, ...]  # A request that is handed off has two workers.


class Landed(msgspec.Struct, frozen=True, tag=True):
    """The request's KV cache has reached the decode worker."""

    request_id: str


class Interrupted(msgspec.Struct, frozen=True, tag=True):
    """The request has left its workers, and waits to be resumed."""

    request_id: str
    cause: Cause


class Failed(msgspec.Struct, frozen=True):
    request_id: str
    error: ApiError


Progress = Placed | Landed | Interrupted
Event = Token | Progress | Failed
Action = Send | Event


def request_id_of(event: Event) -> str:
    return (event.key if isinstance(event, Token) else event).request_id
