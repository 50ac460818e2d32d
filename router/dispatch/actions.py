"""What the dispatcher wants done, or has to tell of a request."""

from typing import Literal

import msgspec

from engine.protocol.messages import Message, Token
from router.errors import ApiError

# Why a request went back to the queue.
Cause = Literal["worker_lost", "worker_stopped", "handoff_failed", "preempted", "slow_client"]


class Send(msgspec.Struct, frozen=True):
    engine_id: str
    message: Message


class Placed(msgspec.Struct, frozen=True):
    """The request has left the queue."""

    request_id: str
    workers: tuple[str, ...]  # Two if it is handed off.


class Landed(msgspec.Struct, frozen=True):
    """Its KV cache has reached the decode worker."""

    request_id: str


class Interrupted(msgspec.Struct, frozen=True):
    """It is back in the queue, to be resumed."""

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
