"""The dispatcher's live requests, and the one table of transitions between their states.

Each choice of a client's request is a request here, and the client's request is their parent.
"""

from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from engine.protocol.messages import AttemptId, ResumeRecord

State = Literal[
    "following",  # It waits until the leader of its choice group has cached the prompt.
    "queued",  # It waits for workers, or for its client to read on.
    "handing_off",  # A prefill worker and a decode worker both hold it.
    "running",  # One worker holds it.
    "quarantined",  # It seems to kill workers, and fails unless one of them answers again.
    "ended",
]
Trigger = Literal["release", "place", "place_pair", "land", "retry", "quarantine", "end"]

TRANSITIONS: Mapping[State, Mapping[Trigger, State]] = {
    "following": {"release": "queued", "end": "ended"},
    "queued": {"place": "running", "place_pair": "handing_off", "end": "ended"},
    "handing_off": {
        "land": "running",
        "retry": "queued",
        "quarantine": "quarantined",
        "end": "ended",
    },
    "running": {"retry": "queued", "quarantine": "quarantined", "end": "ended"},
    "quarantined": {"release": "queued", "end": "ended"},
    "ended": {},
}


class History(msgspec.Struct, frozen=True):
    """What had become of a client's request before its router submitted it again."""

    submission: int = 0  # It counts the earlier submissions.
    is_admitted: bool = False  # One of those was admitted, so no limit may refuse it now.
    outputs: dict[str, list[int]] = {}  # The keys are the ids of choices.
    ended: tuple[str, ...] = ()
    is_paused: bool = False


@dataclass(eq=False, slots=True)
class ParentRequest:
    """A client's request, with the choices of all of its prompts."""

    parent_id: str  # It is the id of the first choice.
    tenant: str = ""  # The dispatcher's own requests belong to no tenant.
    priority: int = 0
    is_bulk: bool = False  # It has so many choices that it gives way to other requests.
    model_version: int = 0
    is_paused: bool = False  # Its client is not reading.
    awaits_slot: bool = False  # It stays parked until `SlotWaits` clears this.
    arrival: int = 0  # The queue numbers the parents.
    live: int = 0  # So many choices have not ended.
    queued: "OrderedDict[Request, None]" = field(default_factory=OrderedDict)
    placed: dict["Request", None] = field(default_factory=dict)

    @property
    def next_choice(self) -> "Request":
        return next(iter(self.queued))

    def outranks(self, other: "ParentRequest") -> bool:
        return self.tenant == other.tenant and self.priority < other.priority


@dataclass(eq=False, slots=True)
class ChoiceGroup:
    """The choices of one prompt. A leader goes first, and the others follow it to its cache."""

    leader: "Request | None" = None
    followers: dict["Request", None] = field(default_factory=dict)  # These are still waiting.
    # The leader was placed on these workers.
    prefill: str | None = None
    decode: str | None = None
    block_keys: dict[int, list[int]] = field(default_factory=dict)  # See RoutingRequest.


@dataclass(eq=False, slots=True)
class Request:
    key: AttemptId
    record: ResumeRecord  # The record stays as it was submitted, and new tokens go into `output`.
    parent: ParentRequest
    state: State = "queued"  # Only `RequestTable.move` changes the state.
    group: ChoiceGroup | None = None
    pinned_to: tuple[str, ...] = ()  # A request that tests a link names its own workers.
    output: "array[int]" = field(default_factory=lambda: array("q"))
    # These workers hold blocks for the current attempt.
    prefill: str | None = None
    decode: str | None = None
    held_output: int = 0  # Up to this length, `output` needs no further block on either worker.
    uneventful_output: int = 0  # Up to this length, a token only has to be kept and passed on.
    resumed_at: int = 0  # `output` had this length when the current attempt began.
    failed_handoffs: int = 0  # The count starts again once an attempt makes progress.
    was_given_back: bool = False  # A decode worker has had no room for its offloaded prompt.
    overtaken_tokens: int = 0  # So many have passed it at the head of the queue.
    # Its tenant has been charged so many tokens for it, and for this much of `output`.
    charged_tokens: int = 0
    charged_output: int = 0
    expected_tokens: int = 0  # This is its part of its tenant's `expected_tokens`.

    @property
    def tokens(self) -> int:
        return len(self.record.prompt_ids) + len(self.output)

    @property
    def is_placed(self) -> bool:
        return self.state in ("handing_off", "running")

    @property
    def is_leader(self) -> bool:
        return self.group is not None and self.group.leader is self
