"""What the dashboard and the traces show of one request. `RequestTimer` fills it in."""

import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

Stage = Literal["queue", "prefill", "transfer", "decode"]


class StageStart(NamedTuple):
    stage: Stage
    at: float
    workers: tuple[str, ...] = ()  # With `prefill`, an attempt begins on these.
    cause: str = ""  # With `queue`, this is why an attempt has ended.


class ListedRequest(msgspec.Struct, frozen=True):
    """A request as the dashboard lists it. Its times are Unix times, by its router's clock."""

    id: str
    tenant: str
    outcome: str
    workers: tuple[str, ...]
    prompt_tokens: int
    output_tokens: int
    choices: int
    resumes: int
    stages: list[tuple[Stage, float]]
    first_token_at: float | None
    ended_at: float | None


@dataclass(slots=True)
class RequestTimeline:
    """Times are monotonic, and 0 until the event. The stages follow the first choice."""

    request_id: str
    stages: list[StageStart]
    tenant: str
    model: str = ""
    workers: tuple[str, ...] = ()
    outcome: str = "running"
    prompt_tokens: int = 0
    output_tokens: list[int] = field(default_factory=list)  # Each choice has its own count.
    resumes: int = 0
    cached_tokens: int = 0
    queue_s: float = 0.0  # It has waited so long in all, in the router and on workers.
    first_queue_s: float = 0.0  # This much of that came before the first token.
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    ended_at: float = 0.0

    def listed(self) -> ListedRequest:
        to_unix = time.time() - time.monotonic()
        return ListedRequest(
            id=self.request_id,
            tenant=self.tenant,
            outcome=self.outcome,
            workers=self.workers,
            prompt_tokens=self.prompt_tokens,
            output_tokens=sum(self.output_tokens),
            choices=len(self.output_tokens),
            resumes=self.resumes,
            stages=[(stage, at + to_unix) for stage, at, *_ in self.stages],
            first_token_at=self.first_token_at + to_unix if self.first_token_at else None,
            ended_at=self.ended_at + to_unix if self.ended_at else None,
        )
