"""What the dashboard and the traces show of one request. `RequestTimer` fills it in."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Stage = Literal["queue", "prefill", "transfer", "decode"]


class StageStart(NamedTuple):
    stage: Stage
    at: float
    workers: tuple[str, ...] = ()  # With `prefill`, an attempt begins on these.
    cause: str = ""  # With `queue`, this is why an attempt has ended.


@dataclass(slots=True)
class RequestTimeline:
    """Times are monotonic, and 0 until the event. The stages follow the first choice."""

    request_id: str
    stages: list[StageStart]
    tenant: str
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
