"""The dispatcher's live requests, and the one table of transitions between their states.

Each choice of a client's request is a request here.
"""

from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from engine.protocol.messages import AttemptId, ResumeRecord

State = Literal[
    "following",  # It waits until the leader of its choice group has cached the prompt.
    "queued",  # It waits for workers.
    "handing_off",  # A prefill worker and a decode worker both hold it.
    "running",  # One worker holds it.
    "paused",  # Its client is not reading.
    "quarantined",  # It seems to kill workers, and fails unless one of them answers again.
    "ended",
]
Trigger = Literal[
    "release", "place", "place_pair", "land", "retry", "pause", "resume", "quarantine", "end"
]

TRANSITIONS: Mapping[State, Mapping[Trigger, State]] = {
    "following": {"release": "queued", "end": "ended"},
    "queued": {"place": "running", "place_pair": "handing_off", "end": "ended"},
    "handing_off": {
        "land": "running",
        "retry": "queued",
        "pause": "paused",
        "quarantine": "quarantined",
        "end": "ended",
    },
    "running": {"retry": "queued", "pause": "paused", "quarantine": "quarantined", "end": "ended"},
    "paused": {"resume": "queued", "end": "ended"},
    "quarantined": {"release": "queued", "end": "ended"},
    "ended": {},
}


@dataclass(eq=False, slots=True)
class ChoiceGroup:
    """The choices of one prompt. A leader goes first, and the others follow it to its cache."""

    leader: "Request | None" = None
    followers: dict["Request", None] = field(default_factory=dict)  # These are still waiting.
    # The leader was placed on these workers.
    prefill: str | None = None
    decode: str | None = None


@dataclass(eq=False, slots=True)
class Request:
    key: AttemptId
    record: ResumeRecord  # The record stays as it was submitted, and new tokens go into `output`.
    state: State = "queued"  # Only `RequestTable.move` changes the state.
    group: ChoiceGroup | None = None
    pinned_to: tuple[str, ...] = ()  # A request that tests a link names its own workers.
    output: "array[int]" = field(default_factory=lambda: array("q"))
    # These workers hold blocks for the current attempt.
    prefill: str | None = None
    decode: str | None = None
    held_output: int = 0  # Up to this length, `output` needs no further block on either worker.
    resumed_at: int = 0  # `output` had this length when the current attempt began.
    failed_handoffs: int = 0  # The count starts again once an attempt makes progress.

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)

    @property
    def is_placed(self) -> bool:
        return self.state in ("handing_off", "running")

    @property
    def is_leader(self) -> bool:
        return self.group is not None and self.group.leader is self


class RequestTable:
    """Owns the live requests, and keeps the queues in step with their states."""

    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}
        self.queue: deque[Request] = deque()
        self.pinned_queue: deque[Request] = deque()
        self.placed = 0

    def add(self, request: Request) -> None:
        self.by_id[request.key.request_id] = request
        if request.state == "queued":
            self._queue_of(request).append(request)
        elif request.group:
            request.group.followers[request] = None

    def move(self, request: Request, trigger: Trigger) -> None:
        state = TRANSITIONS[request.state].get(trigger)
        if state is None:
            raise RuntimeError(f"{request.key} is {request.state}, so it cannot {trigger}")

        if request.state == "queued":
            self._queue_of(request).remove(request)
        elif request.state == "following" and request.group:
            del request.group.followers[request]
        elif request.is_placed:
            self.placed -= 1

        request.state = state
        if state == "queued" and trigger == "resume":
            self._queue_of(request).append(request)  # Its own client held it up.
        elif state == "queued":
            self._queue_of(request).appendleft(request)  # It has already had its wait.
        elif state == "ended":
            del self.by_id[request.key.request_id]
        elif request.is_placed:
            self.placed += 1

    def _queue_of(self, request: Request) -> deque[Request]:
        return self.pinned_queue if request.pinned_to else self.queue
